"""MaxPool, with PyTorch's rules for ties and NaN."""

import math

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    flag,
    index_type,
    is_symbolic,
    operator,
    require,
    require_rank,
    surely,
)
from jaxonnx._kernels import POOLING, AutoPad, sliding_window
from jaxonnx._kernels.pooling import window_max, winners


@operator("MaxPool", channels_last=POOLING)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Array:
    """The maximum of each window of `x`: `y[n, c, i] = max(x[n, c, i * stride + k * dilation - pad])`.

    Padding never wins. The first of tied maxima takes the whole gradient. A NaN is its window's result, and
    takes it too. The keywords are static.

    Args:
        x: (N, C, *spatial), with any number of spatial axes.
        kernel_shape: The number of taps `k` along each spatial axis.
        strides, dilations: One for each spatial axis; by default 1, not the kernel's size.
        pads: All the starts, and then all the ends.
        auto_pad: "SAME_UPPER" and "SAME_LOWER" choose the pads that give `ceil(n / stride)` windows, with an
            odd one at the end or at the start. "VALID" means none.
        ceil_mode: Keep a last window that passes the end, unless it starts in the padding.
        storage_order: Only matters to `max_pool_with_indices`.

    Returns:
        (N, C, *output). An axis of `n` pixels has `(n + pads - dilation * (kernel - 1) - 1) // stride + 1`.

    >>> max_pool(np.array([[[1.0, 3.0, 2.0, 0.0]]]), kernel_shape=[2], strides=[2]).tolist()
    [[[3.0, 2.0]]]
    """
    require_rank(x, "x", 3, or_more=True)
    flag(storage_order, "storage_order")
    window = sliding_window(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return window_max(jnp.asarray(x), window)


@operator("MaxPool", outputs=2)
def max_pool_with_indices(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> tuple[Array, Array]:
    """`max_pool`, and where each maximum lies in the whole flattened `x`.

    Both results are (N, C, *output). Unlike PyTorch's, the indices count through the batch and the channels
    too. `storage_order=1` counts the spatial axes in column-major order. The keywords are static.

    >>> y, indices = max_pool_with_indices(np.array([[[1.0, 3.0], [2.0, 0.0]]]), kernel_shape=[2])
    >>> y.tolist(), indices.tolist()
    ([[[3.0], [2.0]]], [[[1], [2]]])
    """
    require_rank(x, "x", 3, or_more=True)
    fits = not surely(lambda: x.size > np.iinfo(index_type()).max)
    require(fits, f"{x.size} elements", "fewer than 2**31 without x64")
    window = sliding_window(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    y = window_max(jnp.asarray(x), window)
    if y.size == 0:
        return y, jnp.zeros(y.shape, index_type())
    where = winners(jnp.asarray(x), y, window).astype(index_type())
    if flag(storage_order, "storage_order"):
        where = _column_major(where, window.size)
    planes = jnp.arange(x.shape[0] * x.shape[1], dtype=where.dtype).reshape(x.shape[:2] + (1,) * window.rank)
    return y, where + planes * math.prod(window.size)


def _column_major(where: Array, size: tuple[int, ...]) -> Array:
    position = jnp.unravel_index(where, size)
    if is_symbolic(size):  # which `ravel_multi_index` refuses
        return jnp.asarray(sum(i * math.prod(size[:axis]) for axis, i in enumerate(position)))
    return jnp.ravel_multi_index(position, size, mode="clip", order="F")
