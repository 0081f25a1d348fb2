"""Averaging an image over each output pixel's footprint, at a cost that does not grow with the shrink.

A fixed number of probes covers the footprint, a parallelogram spanned by the steps to the neighbouring
points. Once probes are over a pixel apart, they read a copy that is shrunk to their spacing.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import RECORDER, Array, computed_once, in_parts, is_symbolic, varying_like
from jaxonnx._kernels.sampler import Sampling, interpolate
from jaxonnx.spatial._pyramid import located, packed, top_level

# Each probe's place along each side. No two share one, so a long thin footprint needs no blur across it.
# Of the patterns that are symmetric about the middle, this had the least error on zone plates.
_PLACES = np.array([[0, 1, 2, 3, 4, 5, 6, 7], [1, 5, 3, 7, 0, 4, 2, 6], [1, 4, 7, 2, 5, 0, 3, 6]])
_COUNT = _PLACES.shape[1]
Vector = list[Array]  # one (N, P) array for each axis, in array order


def average_footprints(
    x: Array, points: Array, sides: Sequence[Array], fill: Array | None, how: Sampling
) -> tuple[Array, Array]:
    """The mean of `x` around each point, and whether the warp shrinks there."""
    planes = jnp.unstack(points, axis=-1)[::-1]
    steps = [
        [_finite(c) for c in jnp.unstack(jnp.broadcast_to(side, points.shape).astype(x.dtype), axis=-1)[::-1]]
        for side in sides
    ]
    shrinks = functools.reduce(jnp.logical_or, (_square(step) > 1 for step in steps))
    fill = None if fill is None else fill.reshape(1, -1, 1).astype(x.dtype)
    mean = functools.partial(_mean, packed(x, how), x.shape[2:], fill, how)
    # Small parts stay in the cache, but each fills a whole pyramid in the gradient, so they must be few.
    cost = 1 if is_symbolic(shrinks.size, x.shape[1]) else min(max(2**24 // shrinks.size, 1), 8 * x.shape[1])
    y = in_parts(mean, *(lax.collapse(c, 1) for v in (planes, *steps) for c in v), axis=-1, cost=cost)
    return y.reshape(*x.shape[:2], *points.shape[1:-1]), shrinks


def _mean(pyramid: Array, sizes: tuple[int, ...], fill: Array | None, how: Sampling, *parts: Array) -> Array:
    """(N, C, P), from the components of each footprint's centre and then of its steps."""
    centre, *steps = ([*parts[i : i + len(sizes)]] for i in range(0, len(parts), len(sizes)))
    squares = [jnp.maximum(_square(step), 1) for step in steps]
    # An axis that does not shrink gets no width, so magnified parts stay sharp.
    sides = [[c * (1 - square**-2) for c in step] for step, square in zip(steps, squares)]
    centre, sides, share = _part_inside(centre, sides, sizes, how)
    y = _mean_of_probes(pyramid, sizes, centre, sides, _spacing(squares), how)
    if share is None:
        return y
    y, outside = jnp.where(share[:, None] == 0, 0, y * share[:, None]), 1 - share[:, None]
    if fill is None:
        return y
    # A NaN or infinite fill is chosen, never multiplied, so that it stays out of every gradient.
    return jnp.where(jnp.isfinite(fill) | (outside == 0), y + outside * _finite(fill), fill)


def _square(vector: Vector) -> Array:
    return functools.reduce(jnp.add, (c * c for c in vector))


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _spacing(squares: list[Array]) -> Array:
    """How far apart the probes are, in octaves: along an edge, over a face or through the volume."""
    octaves = [jnp.log2(square) / 2 for square in squares]
    faces = (face for n in range(len(octaves)) for face in itertools.combinations(octaves, n + 1))
    spacings = ((functools.reduce(jnp.add, face) - math.log2(_COUNT)) / len(face) for face in faces)
    return functools.reduce(jnp.maximum, spacings)


def _part_inside(
    centre: Vector, sides: list[Vector], sizes: tuple[int, ...], how: Sampling
) -> tuple[Vector, list[Vector], Array | None]:
    """The footprint cut to the image along the axes that are padded with zeros, and the share that is left.

    The image reaches half a pixel past its outer centres, and a footprint within that must not darken.
    """
    centre, sides, share = [*centre], [[*side] for side in sides], None
    for axis, size in enumerate(sizes):
        if how.along(axis).padding == "zeros":
            # The width of a box with the footprint's variance, less a little for rounding.
            square = jnp.maximum(0.99 * _square([side[axis] for side in sides]), 1)
            per_width, rooms = lax.rsqrt(square), (centre[axis] + 0.5, size - 0.5 - centre[axis])
            before, after = (jnp.clip(0.5 - room * per_width, 0, 1) for room in rooms)
            kept = 1 - before - after
            centre[axis] += (before - after) * square * per_width / 2
            for side in sides:
                side[axis] *= kept
            share = kept if share is None else share * kept
    return centre, sides, share


def _mean_of_probes(
    pyramid: Array, sizes: tuple[int, ...], centre: Vector, sides: list[Vector], spacing: Array, how: Sampling
) -> Array:
    """Each probe reads one level. In the second half of an octave they rise to the next, one after another.

    The one on its way reads both, which keeps the mean continuous for one reading more.
    """
    spacing = jnp.clip(spacing, 0, jnp.asarray(top_level(sizes), spacing.dtype))
    level = spacing.astype(np.int32)
    risen = jnp.maximum(2 * (spacing - level.astype(spacing.dtype)) - 1, 0) * _COUNT
    read = RECORDER.value.interpolate if RECORDER.value else interpolate

    @jax.checkpoint
    def add_reading(total: Array, reading: tuple[Array, Array, Array]) -> tuple[Array, None]:
        number, own, previous = reading  # those after the rising probe's first reading are one probe behind
        has_risen = number < risen
        shifts = [[c * jnp.where(has_risen, own[i], previous[i]) for c in s] for i, s in enumerate(sides)]
        probe = [functools.reduce(jnp.add, terms) for terms in zip(centre, *shifts)]
        at = located(probe, jnp.where(has_risen, level + 1, level), sizes, how)
        distance = jnp.where(has_risen, risen - number, number - risen)[:, None]
        y = read(pyramid, [computed_once(c) for c in at], Sampling())
        return total + y * jnp.where(distance < 1, distance, 1), None

    offsets = ((_PLACES[: len(sides)].T + 0.5) / _COUNT - 0.5).astype(pyramid.dtype)
    numbers = np.arange(_COUNT + 1, dtype=pyramid.dtype)
    readings = numbers, np.concatenate([offsets, offsets[-1:]]), np.concatenate([offsets[:1], offsets])
    start = jnp.zeros((*pyramid.shape[:2], spacing.shape[1]), pyramid.dtype)
    return lax.scan(add_reading, varying_like(start, pyramid, spacing), readings)[0] / _COUNT
