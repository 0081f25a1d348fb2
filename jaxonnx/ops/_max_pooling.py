"""MaxPool, with PyTorch's rules for ties and NaN."""

import math

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import Array, Ints, Tensor, flag, index_type, operator, require, require_rank
from jaxonnx._kernels import POOLING, sliding_window
from jaxonnx._kernels.pooling import window_max, winners


@operator("MaxPool", channels_last=POOLING)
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
    where = winners(x, y, window).astype(index_type())
    if flag(storage_order, "storage_order"):
        position = jnp.unravel_index(where, window.size)
        where = jnp.ravel_multi_index(position, window.size, mode="clip", order="F")
    planes = jnp.arange(x.shape[0] * x.shape[1], dtype=where.dtype).reshape(x.shape[:2] + (1,) * window.rank)
    return y, where + planes * math.prod(window.size)
