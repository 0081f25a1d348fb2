"""Cutting boxes out of an image."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    compiled,
    divided,
    is_float,
    one_of,
    plain,
    require,
    require_rank,
)
from jaxonnx._kernels.sampler import AnyMode
from jaxonnx.spatial._coordinates import Numbers, as_coordinates, extents, grid_shape, pixel_centres
from jaxonnx.spatial._matrices import over_points
from jaxonnx.spatial._sampling import sample


@compiled
def crop_and_resize(
    x: Tensor,
    boxes: Numbers,
    *,
    shape: Ints,
    mode: AnyMode = "linear",
    padding_mode: Literal["zeros", "border"] = "zeros",
    antialias: bool = False,
) -> Array:
    """Each box of each image, at the size `shape`. Gradients reach the image and the boxes.

    A box is divided into equal cells, and read at their centres. The image keeps its full value up to its
    edge, so a box of all of it is a resize; under "zeros" it fades over the pixel beyond that.

    Args:
        x: (N, C, *spatial).
        boxes: (N, B, 2 * rank): the low corner (x, y, z), then the high one. All of an image is
            (-0.5, -0.5, W - 0.5, H - 0.5). Corners in the other order mirror the crop.
        shape: (H, W) or (D, H, W). Static.
        mode, antialias: As for `sample`. Static.
        padding_mode: "zeros" or "border". Static.

    Returns:
        (N, B, C, *shape), in the type of `x`.

    >>> crop_and_resize(np.arange(8.0).reshape(1, 1, 2, 4), [[[0.5, -0.5, 2.5, 1.5]]], shape=(1, 2)).tolist()
    [[[[[3.0, 4.0]]]]]
    """
    one_of(padding_mode, "padding_mode", ("zeros", "border"))
    (boxes,), sizes = as_coordinates(boxes), grid_shape(shape)
    rank = len(sizes)
    require_rank(x, "x", rank + 2)
    fits = boxes.ndim == 3 and boxes.shape[2] == 2 * rank
    require(fits, f"boxes of shape {boxes.shape}", f"(N, B, {2 * rank}) for shape={sizes}")
    cells, last = (over_points(extents(n, boxes.dtype)[None], rank) for n in (sizes, x.shape[2:]))

    def crop(box: Array) -> Array:
        low, high = (over_points(corner, rank) for corner in jnp.split(box, 2, axis=1))
        points = low + (pixel_centres(sizes, box.dtype) + 0.5) * divided(high - low, cells)
        y = plain(sample)(x, points, mode=mode, padding_mode="border", antialias=antialias)
        if padding_mode == "border":
            return y
        beyond = jnp.maximum(-0.5 - points, points - (last - 0.5))
        share = jnp.where(beyond <= 0, 1, jnp.maximum(1 - beyond, 0))
        share = functools.reduce(jnp.multiply, jnp.unstack(share, axis=-1))[:, None]
        if mode == "nearest":
            return jnp.where(share == 1, y, jnp.zeros((), y.dtype))
        faded = y.astype(share.dtype) * share
        return jnp.where(share == 1, y, (faded if is_float(y.dtype) else faded.round()).astype(y.dtype))

    return jax.vmap(crop, 1, 1)(boxes)
