"""The arithmetic of linear quantisation: a real value is `(q - zero_point) * scale`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Tensor,
    axis_of,
    bit_width,
    canonical,
    divided,
    element_type,
    flag,
    is_float,
    is_integer,
    require,
    working_type,
)
from jaxonnx._kernels.narrow_floats import to_narrow_float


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
    dtype = quantized_type(zero_point, output_dtype)
    step, zero = spread(scale, zero_point, x.shape, axis, block_size)
    ratio = lax.stop_gradient(in_steps_of(x, step, precision))
    level, info = _level(ratio, zero, dtype), (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype)
    inside = (level >= float(info.min)) & (level <= float(info.max))
    x, step = x.astype(ratio.dtype), step.astype(ratio.dtype)
    y = centred(saturated(ratio, zero, dtype, saturate), zero, ratio.dtype) * step
    zero_with_slope = (
        x - lax.stop_gradient(x) - jnp.where(inside, ratio, 0) * (step - lax.stop_gradient(step))
    )
    return (y + jnp.where(inside, zero_with_slope, 0)).astype(real_type(0, scale, "the scale"))


def centred(q: Tensor, zero_point: Tensor | None, dtype: Any = np.float32) -> Array:
    """`q - zero_point` as floats."""
    if zero_point is None:
        return q.astype(dtype)
    return q.astype(dtype) - zero_point.astype(dtype)


def saturated(ratio: Array, zero_point: Tensor | None, dtype: Any, saturate: int = 1) -> Array:
    """Round a value that is in units of the scale, and add the zero point."""
    level = _level(ratio, zero_point, dtype)
    if is_float(dtype):
        return to_narrow_float(level, np.dtype(dtype), flag(saturate, "saturate"))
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


def in_steps_of(x: Array, scale: Array, precision: Any) -> Array:
    dtype = real_type(precision, scale, "precision")
    return divided(x.astype(dtype), scale.astype(dtype)).astype(working_type(dtype))


def _is_given(code: Any) -> bool:
    return code is not None and not (isinstance(code, int) and code == 0)


def real_type(code: Any, scale: Array, name: str) -> np.dtype:
    if not _is_given(code):
        return scale.dtype if is_float(scale.dtype) and scale.dtype.itemsize > 1 else np.dtype(np.float32)
    dtype = element_type(code)
    require(is_float(dtype) and dtype.itemsize > 1, f"{name}={dtype}", "a float type of 16 bits or more")
    return canonical(dtype)


def quantized_type(zero_point: Tensor | None, output_dtype: Any) -> np.dtype:
    dtype = element_type(output_dtype if _is_given(output_dtype) else np.uint8)
    if zero_point is not None and not getattr(zero_point, "weak_type", False):
        agree = not _is_given(output_dtype) or dtype == zero_point.dtype
        require(agree, f"output_dtype={dtype}", f"the zero point's type, {zero_point.dtype}")
        dtype = zero_point.dtype
    fits = is_integer(dtype) or (is_float(dtype) and bit_width(dtype) <= 8)
    require(fits, f"the quantised type {dtype}", "an integer type, or a float type of at most 8 bits")
    return canonical(dtype)


def requantized(total: Array, scale: Array, y_scale: Tensor, y_zero_point: Tensor) -> Array:
    """Quantise `total * scale`. The scales meet first, as in ONNX Runtime, so that ties fall alike."""
    ratio = total.astype(np.float32) * divided(scale, single(y_scale, "y_scale"))
    return saturated(lax.stop_gradient(ratio), single(y_zero_point, "y_zero_point"), y_zero_point.dtype)


def product_scale(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Array:
    """The scale of `a @ b`, in a shape that broadcasts against it."""
    rows, columns = per_line(a_scale, a, -1), per_line(b_scale, b, -2)
    if b.ndim == 1 and rows.ndim:
        rows = rows.squeeze(-1)
    if a.ndim == 1 and columns.ndim > 1:
        columns = columns.squeeze(-2)
    return rows * columns


def single(p: Tensor, name: str) -> Array:
    """A per-tensor scale or zero point as a float32 scalar."""
    require(p.size == 1, f"{name} of shape {p.shape}", "one element")
    return p.reshape(()).astype(np.float32)


def per_line(p: Tensor | None, matrix: Tensor, inner: int) -> Any:
    """Make a scale or zero point broadcast against `matrix`, constant along the axis that is summed."""
    if p is None or p.size == 1:
        return None if p is None else single(p, "")
    lines = (p[:, None] if inner == -1 else p[None]) if p.ndim == 1 else p
    fits = lines.ndim <= matrix.ndim and lines.shape[inner] == 1
    fits = fits and all(n in (1, m) for n, m in zip(lines.shape[::-1], matrix.shape[::-1]))
    expected = f"one value, or one for each {'row' if inner == -1 else 'column'} of {matrix.shape}"
    require(fits, f"a scale or zero point of shape {p.shape}", expected)
    return lines.astype(np.float32)


def bit_fields(words: Array, bits: int, word_bits: int | None = None) -> Array:
    """Split each word along the last axis into fields of `bits`, lowest first."""
    shifts = np.arange(0, word_bits or 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    return merge_last_axes((words[..., None] >> shifts) & (2**bits - 1))


def merge_last_axes(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
