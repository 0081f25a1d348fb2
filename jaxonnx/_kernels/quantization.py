"""The arithmetic of linear quantisation: a real value is `(q - zero_point) * scale`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    Tensor,
    axis_of,
    bit_width,
    canonical,
    divided,
    element_type,
    flag,
    is_float,
    is_integer,
    one_element,
    require,
    working_type,
)
from jaxonnx._kernels.narrow_floats import to_narrow_float


def straight_through(quantised: Array, x: Array, scale: Array) -> Array:
    """`quantised` as floats, differentiated as if they were `x / scale`, without rounding."""
    x, scale = x.astype(np.float32), lax.stop_gradient(scale).astype(np.float32)
    return quantised.astype(np.float32) + (x - lax.stop_gradient(x)) / scale


def float_product(a: Tensor, b: Tensor, a_zero_point: Any = None, b_zero_point: Any = None) -> Array:
    """The matrix product of quantised values in float32, which is exact while its sums stay below 2**24."""
    rows, columns = (
        centred(a, per_row_or_column(a_zero_point, a, -1)),
        centred(b, per_row_or_column(b_zero_point, b, -2)),
    )
    return jnp.matmul(rows, columns, precision="highest")


def centred(q: Tensor, zero_point: ArrayLike | None, dtype: Any = np.float32) -> Array:
    """`q - zero_point` as floats."""
    values = jnp.astype(q, dtype)
    return values if zero_point is None else values - jnp.asarray(zero_point, dtype)


def saturated(ratio: Tensor, zero_point: ArrayLike | None, dtype: Any, saturate: int = 1) -> Array:
    """Round a value that is in units of the scale, and add the zero point."""
    level = _level(ratio, zero_point, dtype)
    if is_float(dtype):
        return jnp.asarray(to_narrow_float(level, np.dtype(dtype), flag(saturate, "saturate")))
    return jnp.clip(level, float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max)).astype(dtype)


def spread(
    scale: ArrayLike, zero_point: ArrayLike | None, shape: tuple[int, ...], axis: int, block_size: int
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

    zero = None if zero_point is None else lay_out(jnp.asarray(zero_point, np.float32), "zero point")
    return lay_out(jnp.asarray(scale), "scale"), zero


def _level(ratio: Tensor, zero_point: ArrayLike | None, dtype: Any) -> Array:
    level = jnp.round(ratio) if is_integer(dtype) else jnp.asarray(ratio)
    return level if zero_point is None else level + jnp.asarray(zero_point, level.dtype)


def in_steps_of(x: Tensor, scale: ArrayLike, precision: Any) -> Array:
    dtype = real_type(precision, scale, "precision")
    return divided(x.astype(dtype), jnp.asarray(scale, dtype)).astype(working_type(dtype))


def _is_given(code: Any) -> bool:
    return code is not None and not (isinstance(code, int) and code == 0)


def real_type(code: Any, scale: ArrayLike, name: str) -> np.dtype:
    if not _is_given(code):
        own = jnp.result_type(scale)
        return own if is_float(own) and own.itemsize > 1 else np.dtype(np.float32)
    dtype = element_type(code)
    require(is_float(dtype) and dtype.itemsize > 1, f"{name}={dtype}", "a float type of 16 bits or more")
    return canonical(dtype)


def quantized_type(zero_point: ArrayLike | None, output_dtype: Any) -> np.dtype:
    dtype = element_type(output_dtype if _is_given(output_dtype) else np.uint8)
    if zero_point is not None and not (zero := jnp.asarray(zero_point)).weak_type:
        agree = not _is_given(output_dtype) or dtype == zero.dtype
        require(agree, f"output_dtype={dtype}", f"the zero point's type, {zero.dtype}")
        dtype = zero.dtype
    fits = is_integer(dtype) or (is_float(dtype) and bit_width(dtype) <= 8)
    require(fits, f"the quantised type {dtype}", "an integer type, or a float type of at most 8 bits")
    return canonical(dtype)


def requantized(total: Tensor, scale: Tensor, y_scale: ArrayLike, y_zero_point: ArrayLike) -> Array:
    """Quantise `total * scale`. The scales combine first, as in ONNX Runtime, so that ties round alike."""
    ratio = jnp.astype(total, np.float32) * divided(scale, single(y_scale, "y_scale"))
    zero = single(y_zero_point, "y_zero_point")
    return saturated(lax.stop_gradient(ratio), zero, jnp.result_type(y_zero_point))


def product_scale(a: Tensor, a_scale: ArrayLike, b: Tensor, b_scale: ArrayLike) -> Array:
    """The scale of `a @ b`, in a shape that broadcasts against it."""
    rows, columns = per_row_or_column(a_scale, a, -1), per_row_or_column(b_scale, b, -2)
    if b.ndim == 1 and rows.ndim:
        rows = rows.squeeze(-1)
    if a.ndim == 1 and columns.ndim > 1:
        columns = columns.squeeze(-2)
    return rows * columns


def single(p: ArrayLike, name: str) -> Array:
    """A per-tensor scale or zero point as a float32 scalar."""
    return jnp.astype(one_element(jnp.asarray(p), name), np.float32)


def per_row_or_column(p: ArrayLike | None, matrix: Tensor, inner: int) -> Any:
    """Make a scale or zero point broadcast against `matrix`, constant along the axis that is summed."""
    if p is None or np.size(p) == 1:
        return None if p is None else single(p, "")
    p = jnp.asarray(p)
    shaped = (p[:, None] if inner == -1 else p[None]) if p.ndim == 1 else p
    fits = shaped.ndim <= matrix.ndim and shaped.shape[inner] == 1
    fits = fits and all(n in (1, m) for n, m in zip(shaped.shape[::-1], matrix.shape[::-1]))
    expected = f"one value, or one for each {'row' if inner == -1 else 'column'} of {matrix.shape}"
    require(fits, f"a scale or zero point of shape {p.shape}", expected)
    return shaped.astype(np.float32)


def bit_fields(words: Tensor, bits: int, word_bits: int | None = None) -> Array:
    """Split each word along the last axis into fields of `bits`, lowest first."""
    shifts = np.arange(0, word_bits or 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    return merge_last_axes((words[..., None] >> shifts) & (2**bits - 1))


def merge_last_axes(x: Tensor) -> Array:
    return lax.collapse(jnp.asarray(x), -2)
