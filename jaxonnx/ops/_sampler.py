"""The one sampler: per-axis taps, a table of boundary rules, and a product over the axes."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxonnx.ops._dtypes import is_float, working_type
from jaxonnx.ops._taps import axis_taps, fold_point
from jaxonnx.ops._values import Array


@dataclass(frozen=True)
class Sampling:
    """How to read between and beyond the pixels.

    Attributes:
        mode: "nearest", "linear" or "cubic".
        padding: "zeros", "border", "reflection" or "wrap".
        align_corners: Reflect about the outer pixels' centres, not about their edges.
        exact: Skip taps of weight 0, so that a whole position returns its pixel even beside a NaN.
    """

    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False
    exact: bool = False


def interpolate(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """Read `x`, which is (N, C, *spatial), at pixel positions, giving (N, C, *points).

    `coordinates` has one (N, *points) array for each spatial axis, in the order of those axes.
    0 is the centre of the first pixel. A NaN coordinate gives NaN at its own point only.
    """
    shape = x.shape[:2] + coordinates[0].shape[1:]
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    dtype = working_type(x.dtype, coordinates[0].dtype)
    points = tuple(
        fold_point(c.reshape(len(x), -1).astype(dtype), size, how.mode, how.padding, how.align_corners)
        for c, size in zip(coordinates, x.shape[2:])
    )
    # Copying needs no arithmetic, which would round large integers.
    source = x if how.mode == "nearest" else x.astype(dtype)
    y = jax.vmap(functools.partial(_sample, how))(source, points).reshape(shape)
    return y.astype(x.dtype)


def _sample(how: Sampling, x: Array, points: tuple[Array, ...]) -> Array:
    sizes = x.shape[1:]
    flat = x.reshape(len(x), -1)
    axes = [axis_taps(c, n, how.mode, how.padding, how.align_corners) for c, n in zip(points, sizes)]
    terms = []
    for corner in itertools.product(*axes):
        index = sum(tap.index * math.prod(sizes[axis + 1 :]) for axis, tap in enumerate(corner))
        inside = functools.reduce(jnp.logical_and, (tap.inside for tap in corner))
        values = jnp.where(inside, flat[:, index], jnp.zeros((), x.dtype))
        if how.mode == "nearest":
            lost = functools.reduce(jnp.logical_or, map(jnp.isnan, points))
            return jnp.where(lost, jnp.nan, values) if is_float(x.dtype) else values
        weight = math.prod(tap.weight for tap in corner)
        term = values * weight
        if how.exact:
            term = jnp.where((weight == 0) & ~jnp.isfinite(lax.stop_gradient(values)), -0.0, term)
        terms.append(term)
    return functools.reduce(jnp.add, terms)
