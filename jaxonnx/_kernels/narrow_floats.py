"""Rounding to the float types of eight bits or fewer."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxonnx._core import Tensor, namespace, on_host, rounded_to, working_type


def to_narrow_float(x: Tensor, dtype: np.dtype, saturates: bool, round_mode: str = "up") -> Tensor:
    x = x.astype(working_type(x.dtype))
    is_power = dtype == ml_dtypes.float8_e8m0fnu
    return _power_of_two(x, saturates, round_mode) if is_power else _small_float(x, dtype, saturates)


def _small_float(x: Tensor, dtype: np.dtype, saturates: bool) -> Tensor:
    xp, info = namespace(x), jnp.finfo(dtype)
    if saturates or info.bits < 8:
        x = xp.clip(x, -float(info.max), float(info.max))
    if info.bits != 6 or on_host(x):
        return rounded_to(x, dtype)
    fixed = jax.lax.stop_gradient(x)
    spacing = jnp.ldexp(jnp.ones_like(x), jnp.maximum(jnp.frexp(fixed)[1] - 1, info.minexp) - info.nmant)
    return (jnp.round(fixed / spacing) * spacing - (fixed - x)).astype(ml_dtypes.float8_e4m3fn)


def _power_of_two(x: Tensor, saturates: bool, round_mode: str) -> Tensor:
    """float8_e8m0fnu: the byte c stands for 2**(c - 127), and 255 for NaN."""
    xp = namespace(x)
    size = xp.abs(x if on_host(x) else jax.lax.stop_gradient(x))
    fraction, exponent = xp.frexp(size)
    carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": fraction < 0}[round_mode]
    below = xp.where(size == 0, -1, xp.where(xp.isinf(size), 255, exponent + 126))
    byte = xp.clip(below + carry.astype(below.dtype), 0, 254)
    invalid = xp.isnan(size) if saturates else xp.isnan(size) | (below < 0) | (size > 2.0**127)
    return xp.where(invalid, 255, byte).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)
