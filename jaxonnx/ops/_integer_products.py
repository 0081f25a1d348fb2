"""Matrix products and convolutions of quantised tensors.

XLA's integer convolutions are slow on a CPU, so there these run in float32, in pieces short enough that
every partial sum is exact, and add the pieces up in int32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    Ints,
    Tensor,
    is_float,
    is_symbolic,
    operator,
    plain,
    require,
    require_rank,
    type_of,
)
from jaxonnx._kernels import (
    AutoPad,
    Window,
    centred,
    float_product,
    per_row_or_column,
    product_scale,
    requantized,
    single,
    spread,
)
from jaxonnx._kernels.convolution import add_bias, conv_window, convolve

# This many products of two factors of at most 255 stay below 2**24.
_EXACT_TERMS = 256


@operator("MatMulInteger", since=10, differentiable=False, state=range(4))
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: ArrayLike | None = None, b_zero_point: ArrayLike | None = None
) -> Array:
    """`(a - a_zero_point) @ (b - b_zero_point)` for 8-bit integers, exactly, in int32.

    A zero point is a scalar, or has one value for each row of `a` or column of `b`. The shapes are those of
    `matmul`: (..., M, K) and (..., K, N) give (..., M, N).

    >>> matmul_integer(np.array([[3, 4]], np.uint8), np.array([[10], [100]], np.uint8), 1).tolist()
    [[320]]
    """
    _require_bytes(a, a_zero_point, "a")
    _require_bytes(b, b_zero_point, "b")
    inner = max(b.ndim - 2, 0)
    require(a.shape[-1] == b.shape[inner], f"shapes {a.shape} and {b.shape}", "equal inner sizes")
    return _matmul_of_bytes(
        a, b, per_row_or_column(a_zero_point, a, -1), per_row_or_column(b_zero_point, b, -2)
    )


@jax.jit  # layers of one shape trace once
def _matmul_of_bytes(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    """`(a - p) @ (b - q)` is `a @ b - p * sum(b) - sum(a - p) * q`. Only signed bytes multiply fast."""
    rows, p = _signed(a[None] if a.ndim == 1 else a, a_zero)
    columns, q = _signed(b[:, None] if b.ndim == 1 else b, b_zero)
    y, column_sums = lax.platform_dependent(rows, columns, cpu=_with_row_of_ones, default=_with_column_sums)
    y = y - p * column_sums - centred(rows, p, np.int32).sum(-1, np.int32, keepdims=True) * q
    return y.squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


def _with_column_sums(rows: Array, columns: Array) -> tuple[Array, Array]:
    product = jnp.matmul(rows, columns, preferred_element_type=np.int32)
    return product, columns.sum(-2, np.int32, keepdims=True)


def _with_row_of_ones(rows: Array, columns: Array) -> tuple[Array, Array]:
    """A row of ones makes the product give the column sums too: 1.3 times faster for 12 rows, 3 for one."""
    if columns.ndim > 2 or is_symbolic(rows.shape):
        return _with_column_sums(rows, columns)
    taller = lax.pad(lax.collapse(rows, 0, -1), np.int8(1), [(0, 1, 0), (0, 0, 0)])
    product = jnp.matmul(taller, columns, preferred_element_type=np.int32)
    return product[:-1].reshape(*rows.shape[:-1], columns.shape[1]), product[-1:]


def _signed(quantised: Array, zero: Array | None) -> tuple[Array, Array]:
    """The values in int8 and the zero point in int32, both shifted by the same amount."""
    shift = 128 * (quantised.dtype == np.uint8)
    moved = jnp.asarray(0 if zero is None else zero).astype(np.int32) - shift
    return (quantised.astype(np.int32) - shift).astype(np.int8), moved


@operator("QLinearMatMul", since=10, differentiable=False, state=range(8))
def qlinear_matmul(
    a: Tensor,
    a_scale: ArrayLike,
    a_zero_point: ArrayLike,
    b: Tensor,
    b_scale: ArrayLike,
    b_zero_point: ArrayLike,
    y_scale: ArrayLike,
    y_zero_point: ArrayLike,
) -> Array:
    """The matrix product of two quantised tensors, quantised by `y_scale` and `y_zero_point`.

    That is `saturate(round(A @ B / y_scale) + y_zero_point)` in the type of `y_zero_point`, where
    `A = (a - a_zero_point) * a_scale`, and `B` likewise. (..., M, K) and (..., K, N) give (..., M, N).
    Scales and zero points are scalars, or have one value for each row of `a` or column of `b`.

    >>> a, b, zero = np.array([[2, 4]], np.uint8), np.array([[1], [2]], np.uint8), np.uint8(0)
    >>> qlinear_matmul(a, 0.5, zero, b, 1.0, zero, 0.25, zero).tolist()
    [[20]]
    """
    if is_float(a.dtype) or is_float(b.dtype):
        total = float_product(a, b, a_zero_point, b_zero_point)
    else:
        total = plain(matmul_integer)(a, b, a_zero_point, b_zero_point)
    return requantized(total, product_scale(a, a_scale, b, b_scale), y_scale, y_zero_point)


@operator("ConvInteger", since=10, differentiable=False, state=range(4))
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: ArrayLike | None = None,
    w_zero_point: ArrayLike | None = None,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: AutoPad = "NOTSET",
    kernel_shape: Ints | None = None,
) -> Array:
    """`conv(x - x_zero_point, w - w_zero_point)` for 8-bit integers, exactly, in int32.

    `w_zero_point` may have one value for each filter. x: (N, C, *spatial) and w: (M, C / group, *kernel)
    give (N, M, *output). `x_zero_point` is a scalar. The attributes are those of `conv`.

    >>> conv_integer(np.array([[[1, 2, 3]]], np.uint8), np.array([[[1, 10]]], np.uint8), 1).tolist()
    [[[10, 21]]]
    """
    window = conv_window(x.shape, w.shape, strides, pads, dilations, group, auto_pad, kernel_shape)
    _require_bytes(x, x_zero_point, "x")
    _require_bytes(w, w_zero_point, "w")
    x_zero = None if x_zero_point is None else single(x_zero_point, "x_zero_point")
    w_zero = None if w_zero_point is None else spread(w_zero_point, None, w.shape, 0, 0)[0]
    in_pieces = functools.partial(_conv_in_pieces, window=window, group=group)
    if is_symbolic(window.size, w.shape) or 0 in (*x.shape, *w.shape, *window.output):
        return in_pieces(x, w, x_zero, w_zero)
    of_bytes = functools.partial(_conv_of_bytes, window=window, group=group)
    return lax.platform_dependent(x, w, x_zero, w_zero, cpu=in_pieces, default=of_bytes)


@functools.partial(jax.jit, static_argnames=("window", "group"))
def _conv_of_bytes(x: Array, w: Array, x_zero: Any, w_zero: Any, window: Window, group: int) -> Array:
    """A product of patches: cuDNN has no convolution that gives int32, and its float ones may round."""
    border = jnp.asarray(0 if x_zero is None else x_zero).astype(x.dtype)
    ends = [(0, 0, 0), *((before, after, 0) for before, after in window.reach), (0, 0, 0)]
    patches = window.stacked_taps(lax.pad(jnp.moveaxis(x, 1, -1), border, ends), 1, last=True)
    depth, count = w.size // len(w), len(w) // group
    rows = patches.reshape(x.shape[0] * math.prod(window.output), group, depth).swapaxes(0, 1)
    if w_zero is not None and w_zero.ndim:
        w_zero = w_zero.reshape(group, 1, count)
    y = _matmul_of_bytes(rows, w.reshape(group, count, depth).mT, x_zero, w_zero)
    return jnp.moveaxis(y.swapaxes(0, 1).reshape(x.shape[0], *window.output, len(w)), -1, 1)


def _conv_in_pieces(x: Tensor, w: Tensor, x_zero: Any, w_zero: Any, window: Window, group: int) -> Array:
    most_channels = _EXACT_TERMS // math.prod(window.kernel)
    if not most_channels:
        return convolve(centred(x, x_zero, np.int32), centred(w, w_zero, np.int32), window, group)
    grouped = x.reshape(x.shape[0], group, w.shape[1], *window.size)

    def product(start: Any, count: int) -> Array:
        channels = lax.dynamic_slice_in_dim(grouped, start, count, 2)
        image = channels.reshape(x.shape[0], group * count, *window.size)
        filters = lax.dynamic_slice_in_dim(w, start, count, 1)
        # A GPU may convolve through a transform, whose sums are only close to whole.
        return jnp.round(convolve(centred(image, x_zero), centred(filters, w_zero), window, group))

    return _sum_of_pieces(product, w.shape[1], most_channels)


@operator("QLinearConv", since=10, differentiable=False, state=range(9))
def qlinear_conv(
    x: Tensor,
    x_scale: ArrayLike,
    x_zero_point: ArrayLike,
    w: Tensor,
    w_scale: ArrayLike,
    w_zero_point: ArrayLike,
    y_scale: ArrayLike,
    y_zero_point: ArrayLike,
    b: Tensor | None = None,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: AutoPad = "NOTSET",
    kernel_shape: Ints | None = None,
) -> Array:
    """The convolution of quantised tensors, quantised by `y_scale` and `y_zero_point`.

    The bias `b` is int32, in units of `x_scale * w_scale`. `w_scale` may have one value for each filter.
    Shapes and attributes are those of `conv_integer`, and `b` is (M,). With `total` for its result plus
    `b`, this gives `saturate(round(total * x_scale * w_scale / y_scale) + y_zero_point)`, in the type of
    `y_zero_point`.

    >>> x, w, zero = np.array([[[1, 2, 3]]], np.uint8), np.array([[[1, 1]]], np.uint8), np.uint8(0)
    >>> qlinear_conv(x, 1.0, zero, w, 1.0, zero, 0.5, zero).tolist()
    [[[6, 10]]]
    """
    layout: dict[str, Any] = {"strides": strides, "pads": pads, "dilations": dilations, "auto_pad": auto_pad}
    total = plain(conv_integer)(
        x, w, x_zero_point, w_zero_point, group=group, kernel_shape=kernel_shape, **layout
    )
    per_filter = spread(cast(Array, w_scale).astype(np.float32), None, total.shape, 1, 0)[0]
    return requantized(add_bias(total, b), single(x_scale, "x_scale") * per_filter, y_scale, y_zero_point)


def _require_bytes(q: Tensor, zero_point: ArrayLike | None, name: str) -> None:
    require_rank(q, name, 1, or_more=True)
    require(q.dtype in (np.int8, np.uint8), f"{name} of type {q.dtype}", "int8 or uint8")
    if zero_point is not None and not getattr(zero_point, "weak_type", False):
        dtype = type_of(zero_point)
        require(dtype == q.dtype, f"a zero point of type {dtype}", f"{name}'s {q.dtype}")


def _sum_of_pieces(product: Callable[[Any, int], Array], size: int, most: int) -> Array:
    """Add up `product(start, count)` in int32 over `range(size)`, at most `most` indices at a time."""
    further = max(size - 1, 0) // most
    first = size - further * most
    total = product(0, first).astype(np.int32)
    if not further:
        return total
    return lax.fori_loop(0, further, lambda i, y: y + product(first + i * most, most).astype(np.int32), total)
