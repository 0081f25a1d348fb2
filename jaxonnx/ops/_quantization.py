"""Linear quantisation: a real value is `(q - zero_point) * scale`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core.checks import axis_of, require
from jaxonnx._core.dtypes import canonical, element_type, is_float, is_integer, working_type
from jaxonnx._core.exact import divided
from jaxonnx._core.registry import operator, plain
from jaxonnx._core.values import Array, Tensor
from jaxonnx.ops._casting import bit_width, cast


@operator("QuantizeLinear", since=23, differentiable=False)
def quantize_linear(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
    precision: Any = 0,
    saturate: int = 1,
) -> Array:
    """`saturate(round(x / y_scale) + y_zero_point)`, with ties to even.

    The scale and zero point are scalars, or have one value for each index along `axis`, or for each
    block of `block_size` indices. The result has the zero point's type, or `output_dtype`, or uint8.
    The division runs in the type `precision`, by default the scale's.

    >>> quantize_linear(np.array([-1.0, 0.25, 900.0]), 0.5, np.int8(1)).tolist()
    [-1, 1, 127]
    """
    dtype = _quantized_type(y_zero_point, output_dtype)
    scale, zero = spread(y_scale, y_zero_point, x.shape, axis, block_size)
    return saturated(lax.stop_gradient(_ratio(x, scale, precision)), zero, dtype, saturate)


@operator("DequantizeLinear", since=10)
def dequantize_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
) -> Array:
    """`(x - x_zero_point) * x_scale`, in the type `output_dtype`, by default the scale's.

    The scale and zero point are laid out as for `quantize_linear`.
    """
    dtype = _real_type(output_dtype, x_scale, "output_dtype")
    scale, zero = spread(x_scale, x_zero_point, x.shape, axis, block_size)
    wide = working_type(dtype)
    return (centred(x, zero, wide) * scale.astype(wide)).astype(dtype)


@operator("DynamicQuantizeLinear", since=11, outputs=3, differentiable=False)
def dynamic_quantize_linear(x: Tensor) -> tuple[Array, Array, Array]:
    """Quantise to uint8 over the range of `x`, widened to hold 0. Returns `(y, scale, zero_point)`."""
    x = lax.stop_gradient(x).astype(np.float32)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = jnp.where(low == high, np.float32(1), divided(high - low, np.float32(255)))
    scale = jnp.where(
        jnp.isnan(x).any(), np.nan, scale
    )  # no code stands for NaN, and XLA's `max` may drop it
    zero = saturated(divided(-low, scale), None, np.uint8)
    return saturated(divided(x, scale), zero, np.uint8), scale, zero


def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
    precision: Any = 0,
    saturate: int = 1,
) -> Array:
    """Quantise and dequantise, with derivatives that take the rounding for the identity.

    The slope in `x` is 1, or 0 where it saturates. The attributes are those of `quantize_linear`.
    """
    dtype = _quantized_type(zero_point, output_dtype)
    step, zero = spread(scale, zero_point, x.shape, axis, block_size)
    ratio = lax.stop_gradient(_ratio(x, step, precision))
    level, info = _level(ratio, zero, dtype), (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype)
    inside = (level >= float(info.min)) & (level <= float(info.max))
    x, step = x.astype(ratio.dtype), step.astype(ratio.dtype)
    y = centred(saturated(ratio, zero, dtype, saturate), zero, ratio.dtype) * step
    zero_with_slope = (
        x - lax.stop_gradient(x) - jnp.where(inside, ratio, 0) * (step - lax.stop_gradient(step))
    )
    return (y + jnp.where(inside, zero_with_slope, 0)).astype(_real_type(0, scale, "the scale"))


def centred(q: Tensor, zero_point: Tensor | None, dtype: Any = np.float32) -> Array:
    """`q - zero_point` as floats."""
    if zero_point is None:
        return q.astype(dtype)
    return q.astype(dtype) - zero_point.astype(dtype)


def saturated(ratio: Array, zero_point: Tensor | None, dtype: Any, saturate: int = 1) -> Array:
    """Round a value that is in units of the scale, and add the zero point."""
    level = _level(ratio, zero_point, dtype)
    if is_float(dtype):
        return plain(cast)(level, to=dtype, saturate=saturate)
    return jnp.clip(level, float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max)).astype(dtype)


def spread(
    scale: Tensor, zero_point: Tensor | None, shape: tuple[int, ...], axis: int, block_size: int
) -> tuple[Array, Array | None]:
    """Make a scale and a zero point broadcast against a tensor of `shape`."""
    require(block_size >= 0, f"block_size={block_size}", "0 or more")

    def lay_out(p: Array, name: str) -> Array:
        if p.size == 1 and (p.ndim <= 1 or not block_size):
            return p.reshape(())
        along = axis_of(axis, len(shape))
        if not block_size:
            require(p.shape == (shape[along],), f"a {name} of shape {p.shape}", f"() or ({shape[along]},)")
            return p.reshape(len(p), *[1] * (len(shape) - 1 - along))
        blocks = (*shape[:along], -(-shape[along] // block_size), *shape[along + 1 :])
        require(p.shape == blocks, f"a {name} of shape {p.shape}", f"{blocks} for blocks of {block_size}")
        repeated = jnp.repeat(p, min(block_size, shape[along]), along)
        return lax.slice_in_dim(repeated, 0, shape[along], axis=along)

    zero = None if zero_point is None else lay_out(zero_point.astype(np.float32), "zero point")
    return lay_out(scale, "scale"), zero


def _level(ratio: Array, zero_point: Tensor | None, dtype: Any) -> Array:
    level = jnp.round(ratio) if is_integer(dtype) else ratio
    return level if zero_point is None else level + zero_point.astype(level.dtype)


def _ratio(x: Array, scale: Array, precision: Any) -> Array:
    dtype = _real_type(precision, scale, "precision")
    return divided(x.astype(dtype), scale.astype(dtype)).astype(working_type(dtype))


def _is_given(code: Any) -> bool:
    return code is not None and not (isinstance(code, int) and code == 0)


def _real_type(code: Any, scale: Array, name: str) -> np.dtype:
    if not _is_given(code):
        return scale.dtype if is_float(scale.dtype) and scale.dtype.itemsize > 1 else np.dtype(np.float32)
    dtype = element_type(code)
    require(is_float(dtype) and dtype.itemsize > 1, f"{name}={dtype}", "a float type of 16 bits or more")
    return canonical(dtype)


def _quantized_type(zero_point: Tensor | None, output_dtype: Any) -> np.dtype:
    dtype = element_type(output_dtype if _is_given(output_dtype) else np.uint8)
    if zero_point is not None and not getattr(zero_point, "weak_type", False):
        agree = not _is_given(output_dtype) or dtype == zero_point.dtype
        require(agree, f"output_dtype={dtype}", f"the zero point's type, {zero_point.dtype}")
        dtype = zero_point.dtype
    fits = is_integer(dtype) or (is_float(dtype) and bit_width(dtype) <= 8)
    require(fits, f"the quantised type {dtype}", "an integer type, or a float type of at most 8 bits")
    return canonical(dtype)
