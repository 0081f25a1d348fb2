"""The one sampler: per-axis taps, a table of boundary rules, and a product over the axes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, is_float, require, snapped, with_pull_back, working_type
from jaxonnx._kernels.sampler.blending import sample_points
from jaxonnx._kernels.sampler.gradients import pull_back
from jaxonnx._kernels.sampler.taps import TAP_COUNT, Sampling, fold_point

_MOST_TAPS = 1024  # each is a gather of its own in the program
_LARGEST_COUNT = 2**31 - 1
_LONGEST_AXIS = 2**26


def require_countable(shape: Sequence[int], what: str) -> None:
    """Refuse a result's shape that attributes make absurdly large, before any work is done on it."""
    fits = max(shape) <= _LONGEST_AXIS and math.prod(shape) <= _LARGEST_COUNT
    require(
        fits, f"{what} of shape {tuple(shape)}", "at most 2**26 along an axis, and fewer than 2**31 in all"
    )


def interpolate(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """Read `x`, which is (N, C, *spatial), at pixel positions, giving (N, C, *points).

    `coordinates` has one (N, *points) array for each spatial axis, in the order of those axes.
    0 is the centre of the first pixel. A NaN coordinate gives NaN at its own point only.
    """
    shape = x.shape[:2] + coordinates[0].shape[1:]
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    require(
        math.prod(x.shape[2:]) <= _LARGEST_COUNT, f"an image of shape {x.shape}", "fewer than 2**31 pixels"
    )
    taps = TAP_COUNT[how.mode] ** len(coordinates)
    require(taps <= _MOST_TAPS, f"{taps} {how.mode} taps for x of shape {x.shape}", f"at most {_MOST_TAPS}")
    if x.dtype.kind == "c":
        return lax.complex(interpolate(x.real, coordinates, how), interpolate(x.imag, coordinates, how))
    dtype = working_type(x.dtype, coordinates[0].dtype)
    if how.mode != "nearest" and not is_float(x.dtype):
        return _interpolate_integers(x, [c.astype(dtype) for c in coordinates], how)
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


def _interpolate_integers(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """Interpolate in floats, then truncate and saturate. Rounding errors must not cost a whole level."""
    dtype = coordinates[0].dtype
    coordinates = [
        snapped(lax.stop_gradient(c), 2 * size * float(jnp.finfo(dtype).eps))
        for c, size in zip(coordinates, x.shape[2:])
    ]
    y = interpolate(x.astype(dtype), coordinates, replace(how, keeps_level=True))
    if x.dtype.itemsize <= 2:
        return y.astype(x.dtype)
    nearest = interpolate(x, coordinates, replace(how, mode="nearest"))  # with the bits that floats lack
    return jnp.where(y == nearest.astype(dtype), nearest, y.astype(x.dtype))
