"""MaxPool, with PyTorch's rules for ties and NaN."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx.ops._checks import flag, require, require_rank
from jaxonnx.ops._dtypes import index_type, is_float
from jaxonnx.ops._registry import operator
from jaxonnx.ops._values import Array, Ints, Tensor
from jaxonnx.ops._windows import Window, sliding_window


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Array:
    """The maximum of each window of `x`, which is (N, C, *spatial). Padding never wins.

    The first of tied maxima takes the whole gradient. A NaN is its window's result, and takes it too.

    >>> max_pool(np.array([[[1.0, 3.0, 2.0, 0.0]]]), kernel_shape=[2], strides=[2]).tolist()
    [[[3.0, 2.0]]]
    """
    require_rank(x, "x", 3, or_more=True)
    flag(storage_order, "storage_order")
    return window_max(
        x, sliding_window(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    )


@operator("MaxPool", outputs=2)
def max_pool_with_indices(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> tuple[Array, Array]:
    """`max_pool`, and where each maximum lies in the whole flattened `x`.

    `storage_order=1` counts the spatial axes in column-major order.
    """
    require_rank(x, "x", 3, or_more=True)
    require(x.size <= np.iinfo(index_type()).max, f"{x.size} elements", "fewer than 2**31 without x64")
    window = sliding_window(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    y = window_max(x, window)
    if y.size == 0:
        return y, jnp.zeros(y.shape, index_type())
    where = _winners(lax.stop_gradient(x), window).astype(index_type())
    if flag(storage_order, "storage_order"):
        position = jnp.unravel_index(where, window.size)
        where = jnp.ravel_multi_index(position, window.size, mode="clip", order="F")
    planes = jnp.arange(x.shape[0] * x.shape[1], dtype=where.dtype).reshape(x.shape[:2] + (1,) * window.rank)
    return y, where + planes * math.prod(window.size)


def _lowest(dtype: np.dtype) -> float:
    return -np.inf if is_float(dtype) else jnp.iinfo(dtype).min


def window_max(x: Array, window: Window) -> Array:
    if 0 in (*x.shape, *window.output):
        return jnp.zeros(x.shape[:2] + window.output, x.dtype)
    return _maxima(x, window)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _maxima(x: Array, window: Window) -> Array:
    return _reduce(x, np.array(_lowest(x.dtype), x.dtype), lax.max, window)


@_maxima.defjvp
def _maxima_jvp(window: Window, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # reduce_window's own rule cannot dilate, and gives a NaN's gradient to another element.
    (x,), (dx,) = primals, tangents
    where = _winners(lax.stop_gradient(x), window)
    planes = x.shape[:2] + (-1,)
    dy = jnp.take_along_axis(dx.reshape(planes), where.reshape(planes), 2, mode="promise_in_bounds")
    return _maxima(x, window), dy.reshape(where.shape)


def _reduce(operands: Tensor, initial: Tensor, combine: Tensor, window: Window) -> Tensor:
    return lax.reduce_window(
        operands,
        initial,
        combine,
        (1, 1, *window.kernel),
        (1, 1, *window.strides),
        ((0, 0), (0, 0), *window.reach),
        window_dilation=(1, 1, *window.dilations),
    )


def _winners(x: Array, window: Window) -> Array:
    """Where each window's maximum lies in its own flattened plane."""
    count = math.prod(window.size)
    positions = jnp.broadcast_to(jnp.arange(count, dtype=np.int32).reshape(window.size), x.shape)

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (u, i), (v, j) = a, b
        first = jnp.where(u != u, (v == v) | (i > j), (u > v) | ((u == v) & (i < j)))
        return jnp.where(first, u, v), jnp.where(first, i, j)

    initial = (np.array(_lowest(x.dtype), x.dtype), np.int32(count))
    return jnp.minimum(_reduce((x, positions), initial, better, window)[1], count - 1)
