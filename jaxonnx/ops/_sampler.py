"""The one sampler: per-axis taps, a table of boundary rules, and a product over the axes."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxonnx.ops._blending import sample_points
from jaxonnx.ops._checks import require
from jaxonnx.ops._dtypes import is_float, working_type
from jaxonnx.ops._pull_back import with_pull_back
from jaxonnx.ops._sampler_gradients import pull_back
from jaxonnx.ops._taps import Sampling, fold_point
from jaxonnx.ops._values import Array


def interpolate(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """Read `x`, which is (N, C, *spatial), at pixel positions, giving (N, C, *points).

    `coordinates` has one (N, *points) array for each spatial axis, in the order of those axes.
    0 is the centre of the first pixel. A NaN coordinate gives NaN at its own point only.
    """
    shape = x.shape[:2] + coordinates[0].shape[1:]
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    require(math.prod(x.shape[2:]) < 2**31, f"an image of shape {x.shape}", "fewer than 2**31 pixels")
    if x.dtype.kind == "c":
        return lax.complex(interpolate(x.real, coordinates, how), interpolate(x.imag, coordinates, how))
    dtype = working_type(x.dtype, coordinates[0].dtype)
    points = [
        fold_point(c.astype(dtype), n, how).reshape(len(x), -1) for c, n in zip(coordinates, x.shape[2:])
    ]
    if how.mode == "nearest":
        points = lax.stop_gradient(points)
        if not is_float(x.dtype):  # copying needs no arithmetic, which would round large integers
            return sample_points(how, x, *points).reshape(shape)
    # The points are the items: one image under many vmapped grids stays one image, in its gradient too.
    item_axes = (None, *[1] * len(points), 2)
    sampler = with_pull_back(
        functools.partial(sample_points, how), functools.partial(pull_back, how), item_axes
    )
    return sampler(x.astype(dtype), *points).reshape(shape).astype(x.dtype)
