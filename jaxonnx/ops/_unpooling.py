"""Putting windows back into an image: Col2Im and MaxUnpool."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    check_bounds,
    index_type,
    ints,
    is_symbolic,
    known,
    operator,
    require,
    require_feasible,
    require_integers,
    require_rank,
    surely,
    widened,
)
from jaxonnx._kernels import AxisMap, Window, apply_maps, pad_pairs, per_axis, sliding_window

# A table of what each pixel reads is faster than a scatter, but a larger one takes the host too long.
_LARGEST_TABLE = 2**22


@operator("Col2Im", since=18, static=("image_shape", "block_shape"))
def col2im(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
) -> Array:
    """Add up sliding blocks into an image, as PyTorch's `fold` does.

    Tap `k` of block `i` is added to the pixel `i * stride + k * dilation - pad`. All but `x` is static.

    Args:
        x: (N, C * prod(block_shape), blocks). Taps and blocks are both in row-major order.
        image_shape: The result's spatial shape.
        block_shape: The number of taps along each spatial axis.
        strides, dilations: One for each spatial axis; by default 1.
        pads: All the starts, and then all the ends. What lands there is dropped.

    Returns:
        (N, C, *image_shape).

    >>> col2im(np.array([[[1.0, 2.0], [10.0, 20.0]]]), [3], [2]).tolist()
    [[[1.0, 12.0, 20.0]]]
    """
    require_rank(x, "x", 3)
    size = per_axis(image_shape, "image_shape", np.size(image_shape), 0)
    window = sliding_window(size, block_shape, strides, pads, dilations)
    taps, blocks = math.prod(window.kernel), math.prod(window.output)
    require(
        x.shape[1] % taps == 0 and x.shape[2] == blocks, f"x of shape {x.shape}", f"(N, C * {taps}, {blocks})"
    )
    planes = (x.shape[0], x.shape[1] // taps)
    require_feasible(planes + size, x.shape)
    fits = all(is_symbolic(side) or side < 2**31 for side in window.padded_size)
    require(fits, f"an image of {size}", "sides below 2**31")
    if 0 in (*x.shape, *size):
        return jnp.zeros(planes + size, x.dtype)
    y = widened(x).reshape(planes + window.kernel + window.output)
    y = jnp.moveaxis(y, range(2, 2 + window.rank), range(2, y.ndim, 2))
    y = y.reshape(*planes, *(k * n for k, n in zip(window.kernel, window.output)))
    for axis in range(window.rank):
        y = _overlap_added(y, window, axis)
    return y.astype(x.dtype)


def _overlap_added(y: Array, window: Window, axis: int) -> Array:
    """Add each (tap, block) on one spatial axis to its pixel."""
    length, taps, blocks = window.size[axis], window.kernel[axis], window.output[axis]
    overlap = min(taps, (taps - 1) * window.dilations[axis] // window.strides[axis] + 1)
    if not is_symbolic(length) and max(taps * blocks, length * min(blocks, overlap)) <= _LARGEST_TABLE:
        target = window.positions(axis).T.ravel()
        inside = (target >= 0) & (target < length)
        reads = AxisMap.of_entries(target, np.arange(len(target)), inside, (length, len(target)))
        return apply_maps(y, {2 + axis: reads})
    # A step that is never taken may be of any size.
    spacing, stride = (min(step[axis], 2**31 - 1) for step in (window.dilations, window.strides))
    pixels = jnp.arange(taps)[:, None] * spacing + jnp.arange(blocks)[None] * stride - window.pads[axis][0]
    image = jnp.zeros_like(y, shape=(*y.shape[: 2 + axis], length, *y.shape[3 + axis :]))
    places = image.at[(*[slice(None)] * (2 + axis), pixels.ravel())]
    return places.add(y, mode="drop", wrap_negative_indices=False)


def _unpooled_shape(
    shape: tuple[int, ...],
    output_shape: Ints | None,
    kernel_shape: Ints,
    strides: Ints | None,
    pads: Ints | None,
) -> tuple[int, ...]:
    require(len(shape) >= 3, f"x of shape {shape}", "rank 3 or more")
    rank = len(shape) - 2
    axes = zip(
        shape[2:],
        per_axis(kernel_shape, "kernel_shape", rank),
        per_axis(strides, "strides", rank),
        pad_pairs(pads, rank),
    )
    result = shape[:2] + tuple((n - 1) * s + k - sum(pair) for n, k, s, pair in axes)
    if output_shape is not None:
        result = ints(known(output_shape, "output_shape"), "output_shape")
    fits = len(result) == len(shape) and all(size >= 0 for size in result)
    require(fits, f"the output shape {result}", f"{len(shape)} sizes")
    return result


def _check_max_unpool(x: Tensor, indices: Tensor, output_shape: Ints | None = None, **window: Any) -> None:
    require("kernel_shape" in window, "no kernel_shape", "one")
    shape = _unpooled_shape(np.shape(x), output_shape, *map(window.get, ("kernel_shape", "strides", "pads")))  # type: ignore[arg-type]
    check_bounds(indices, math.prod(shape))


@operator("MaxUnpool", since=9, static=("output_shape",), check=_check_max_unpool)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Array:
    """Put `x` back at the `indices` that `max_pool_with_indices` gave, among zeros.

    `y.ravel()[indices] = x`. Of several with one index, the last wins. The keywords are static.

    Args:
        x: (N, C, *spatial).
        indices: Integers of the same shape, which count through the whole flattened result.
        output_shape: The result's whole shape. Static.
        kernel_shape, strides, pads: Those of the pooling. Without `output_shape`, an axis of `n` pixels gets
            `(n - 1) * stride + kernel`, less its pads.

    Returns:
        (N, C, *output).

    >>> max_unpool(np.array([[[5.0, 7.0]]]), np.array([[[1, 2]]]), kernel_shape=[2], strides=[2]).tolist()
    [[[0.0, 5.0, 7.0, 0.0]]]
    """
    require(indices.shape == x.shape, f"indices of shape {indices.shape}", f"{x.shape}, like x")
    require_integers(indices)
    shape = _unpooled_shape(x.shape, output_shape, kernel_shape, strides, pads)
    count, dtype = math.prod(shape), index_type()
    require(
        not surely(lambda: count > np.iinfo(dtype).max), f"{count} elements", "fewer than 2**31 without x64"
    )
    if 0 in (x.size, count):
        return jnp.zeros(shape, x.dtype)
    # A plain scatter leaves it to the device which of several writes wins.
    writer = (
        jnp.full(count, -1, dtype)
        .at[indices.ravel().astype(dtype)]
        .max(jnp.arange(x.size, dtype=dtype), mode="drop")
    )
    return jnp.ravel(x).at[writer].get(mode="fill", fill_value=0, wrap_negative_indices=False).reshape(shape)
