"""Changing the element type."""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxonnx._core.checks import flag, one_of, require
from jaxonnx._core.dtypes import canonical, converted, element_type, is_float, is_integer, working_type
from jaxonnx._core.errors import UnsupportedError
from jaxonnx._core.exact import opaque
from jaxonnx._core.registry import operator, plain
from jaxonnx._core.values import Array, Tensor, is_text, known, namespace, on_host


@operator("Cast", since=6, folds=True)
def cast(x: Tensor, *, to: Any, saturate: int = 1, round_mode: str = "up") -> Array:
    """Convert `x` to the type `to`, which is an ONNX type code or a NumPy type.

    Floats round to the nearest float, and towards zero to an integer. Integers wrap. With
    `saturate`, an 8-bit float type gives its extremes for what it cannot hold, instead of NaN or
    infinity. `round_mode` ("up", "down" or "nearest") is for float8_e8m0fnu. XLA cannot compute
    with 6-bit floats, so they come back in float8_e4m3fn, which holds each of them exactly.

    >>> cast(np.array([-1.7, 2.5], np.float32), to=np.int8).tolist()
    [-1, 2]
    """
    dtype, saturates = element_type(to), flag(saturate, "saturate")
    one_of(round_mode, "round_mode", ("up", "down", "nearest"))
    if dtype.kind in "OSU":
        return _to_text(known(x, "a tensor that is cast to strings"))
    if is_text(x):
        x = _from_text(x, dtype)
    if x.dtype == dtype:
        return converted(x, dtype)
    if bit_width(x.dtype) < 8 or (is_float(x.dtype) and x.dtype.itemsize == 1):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if is_float(dtype) and dtype.itemsize == 1:
        x = x.astype(working_type(x.dtype))
        if dtype == ml_dtypes.float8_e8m0fnu:
            return _power_of_two(x, saturates, round_mode)
        return _small_float(x, dtype, saturates)
    if is_integer(dtype) and bit_width(dtype) < 32:
        return _narrow_integer(x, dtype)
    # XLA turns a product with a cast mask into a selection, in which 0 times NaN is 0.
    return opaque(converted(x, dtype)) if x.dtype == np.bool_ else converted(x, dtype)


@operator("CastLike", since=15, metadata=("target_type",), folds=True)
def cast_like(x: Tensor, target_type: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Array:
    """`cast` to the element type of `target_type`."""
    return plain(cast)(x, to=target_type.dtype, saturate=saturate, round_mode=round_mode)


@operator("BitCast", since=26, folds=True, differentiable=False)
def bit_cast(x: Tensor, *, to: Any) -> Array:
    """Read the bits of `x` as the type `to`, which must have the same width."""
    dtype = element_type(to)
    require(not is_text(x) and dtype.kind not in "OSU", "strings", "numbers")
    if not on_host(x) and (canonical(dtype) != dtype or bit_width(dtype) == 6):
        advice = ". Load and run under `with jax.enable_x64():`" * (dtype.itemsize > 1)
        raise UnsupportedError(f"JAX cannot hold the bits of {dtype} here{advice}")
    width = bit_width(x.dtype)
    require(bit_width(dtype) == width, f"to={dtype}", f"a type of {width} bits, like {x.dtype}")
    if dtype == np.bool_:
        return x.view(np.uint8) != 0
    return x.view(dtype) if on_host(x) or width >= 8 else jax.lax.bitcast_convert_type(x, dtype)


def bit_width(dtype: Any) -> int:
    if is_float(dtype):
        return jnp.finfo(dtype).bits
    return jnp.iinfo(dtype).bits if is_integer(dtype) else 8 * np.dtype(dtype).itemsize


def _narrow_integer(x: Tensor, dtype: np.dtype) -> Tensor:
    """ONNX leaves floats out of range undefined. XLA would saturate them; this follows NumPy."""
    whole = x.astype(np.int32)
    if is_float(x.dtype) and bit_width(dtype) < 8:
        info = jnp.iinfo(dtype)
        whole = namespace(x).where((whole < int(info.min)) | (whole > int(info.max)), 0, whole)
    return whole.astype(dtype)


def _small_float(x: Tensor, dtype: np.dtype, saturates: bool) -> Tensor:
    xp, info = namespace(x), jnp.finfo(dtype)
    if saturates or info.bits < 8:
        x = xp.clip(x, -float(info.max), float(info.max))
    if info.bits != 6 or on_host(x):
        return x.astype(dtype)
    fixed = jax.lax.stop_gradient(x)
    spacing = jnp.ldexp(jnp.ones_like(x), jnp.maximum(jnp.frexp(fixed)[1] - 1, info.minexp) - info.nmant)
    return (jnp.round(fixed / spacing) * spacing - (fixed - x)).astype(ml_dtypes.float8_e4m3fn)


def _power_of_two(x: Tensor, saturates: bool, round_mode: str) -> Tensor:
    """float8_e8m0fnu: the code c stands for 2**(c - 127), and 255 for NaN."""
    xp = namespace(x)
    size = abs(x if on_host(x) else jax.lax.stop_gradient(x))
    fraction, exponent = xp.frexp(size)
    carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": fraction < 0}[round_mode]
    below = xp.where(size == 0, -1, xp.where(xp.isinf(size), 255, exponent + 126))
    code = xp.clip(below + carry.astype(below.dtype), 0, 254)
    invalid = xp.isnan(size) if saturates else xp.isnan(size) | (below < 0) | (size > 2.0**127)
    return xp.where(invalid, 255, code).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def _to_text(x: np.ndarray) -> Tensor:
    if is_text(x):
        return x
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    texts = (f"{float(v):.8g}" if is_float(x.dtype) else str(int(v)) for v in x.flat)
    return np.array([special.get(text, text) for text in texts], object).reshape(x.shape)


def _from_text(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not is_integer(dtype):
        return np.array([float(text) for text in x.flat], np.float64).reshape(x.shape)
    # Whole numbers must not pass through a float, which would round those past 2**53.
    whole = [int(text) if text.strip().lstrip("+-").isdigit() else int(float(text)) for text in x.flat]
    return np.array(whole, np.uint64 if dtype == np.uint64 else np.int64).reshape(x.shape)
