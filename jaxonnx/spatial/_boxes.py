"""Cutting boxes out of an image."""

import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    compiled,
    divided,
    is_float,
    one_of,
    require,
    require_rank,
)
from jaxonnx._kernels.sampler import AnyMode
from jaxonnx.spatial._coordinates import (
    Numbers,
    as_coordinates,
    extents,
    grid_shape,
    over_points,
    pixel_centres,
)
from jaxonnx.spatial._mistakes import DEFAULT_MODE, checked_sampling
from jaxonnx.spatial._sampling import sample_patches


@checked_sampling
@compiled
def crop_and_resize(
    x: Tensor,
    boxes: Numbers,
    *,
    shape: Ints,
    mode: AnyMode = DEFAULT_MODE,
    padding_mode: Literal["zeros", "border"] = "zeros",
    antialias: bool = False,
    channels_last: bool = False,
) -> Array:
    """Each box of each image, at the size `shape`. Gradients reach the image and the boxes.

    A box is divided evenly into the result's pixels, and read at their centres. The image keeps its full
    value up to its edge, so a box of all of it is a resize; under "zeros" it fades over the next pixel.

    Args:
        x: (N, C, *spatial).
        boxes: (N, B, 2 * rank): the low corner (x, y, z), then the high one. All of an image is
            (-0.5, -0.5, W - 0.5, H - 0.5). Corners in the other order mirror the crop.
        shape: (H, W) or (D, H, W). Static.
        mode, antialias, channels_last: As for `sample`. Static.
        padding_mode: "zeros" or "border". Static.

    Returns:
        (N, B, C, *shape), or (N, B, *shape, C) with `channels_last`. It has the type of `x`.

    >>> crop_and_resize(np.arange(8.0).reshape(1, 1, 2, 4), [[[0.5, -0.5, 2.5, 1.5]]], shape=(1, 2)).tolist()
    [[[[[3.0, 4.0]]]]]
    """
    one_of(padding_mode, "padding_mode", ("zeros", "border"))
    (boxes,), sizes = as_coordinates(boxes), grid_shape(shape)
    rank = len(sizes)
    require_rank(x, "x", rank + 2)
    fits = boxes.ndim == 3 and boxes.shape[2] == 2 * rank
    require(fits, f"boxes of shape {boxes.shape}", f"(N, B, {2 * rank}) for shape={sizes}")
    source = x.shape[1:-1] if channels_last else x.shape[2:]
    counts, lengths = (over_points(extents(n, boxes.dtype)[None], rank + 1) for n in (sizes, source))
    low, high = jnp.split(jnp.expand_dims(boxes, range(2, rank + 2)), 2, axis=-1)
    step = divided(high - low, counts)
    points, share = low + (pixel_centres(sizes, boxes.dtype)[None] + 0.5) * step, jnp.ones_like(step)
    if padding_mode == "zeros":
        width = jnp.maximum(jnp.abs(step), 1) if antialias else jnp.ones_like(step)
        points, share = _part_inside(points, width, lengths)
    sides = [step * share * lax.broadcast_to_rank(unit, step.ndim) for unit in np.eye(rank, dtype=step.dtype)]
    # The boxes' rows follow each other, as if in one tall grid.
    tall, *sides = (lax.collapse(grid, 1, 3) for grid in jnp.broadcast_arrays(points, *sides))
    y, axis = (
        sample_patches(x, tall, sides, None, mode, "border", antialias, channels_last),
        2 - channels_last,
    )
    y = y.reshape(*y.shape[:axis], *points.shape[1:3], *y.shape[axis + 1 :])
    if padding_mode == "zeros":
        share = functools.reduce(jnp.multiply, jnp.unstack(share, axis=-1))
        y = _faded(y, jnp.expand_dims(share, -1 if channels_last else 1), mode)
    return y if channels_last else y.swapaxes(1, 2)


def _faded(y: Array, share: Array, mode: AnyMode) -> Array:
    if mode == "nearest":
        return jnp.where(share == 1, y, jnp.zeros((), y.dtype))
    faded = y.astype(share.dtype) * share
    return jnp.where(share == 1, y, (faded if is_float(y.dtype) else faded.round()).astype(y.dtype))


def _part_inside(points: Array, width: Array, lengths: Array) -> tuple[Array, Array]:
    """On each axis, the middle of an output pixel's part within the image, and that part's share."""
    # A pixel of width 1 may overhang by a half before it fades. One of 2 or more gets its exact share.
    reach = width / 2 - jnp.maximum(1 - width / 2, 0)
    overhangs = (-0.5 - points + reach, points - (lengths - 0.5) + reach)
    before, after = (jnp.where(length <= 0, 0, jnp.minimum(length, width)) for length in overhangs)
    return points + (before - after) * (reach / width), 1 - (before + after) / width
