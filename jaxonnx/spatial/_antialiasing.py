"""Averaging an image over each output pixel's footprint, at a cost that does not grow with the shrink.

The footprint is the parallelogram that the steps to the neighbouring points span. Four probes cover it, or
eight if it is oblong, and each is a linear reading. Where they would lie over a pixel apart they read a
smaller copy of the image, as in a mipmap.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import RECORDER, Array, computed_once, in_parts, is_symbolic, varying_like
from jaxonnx._kernels.sampler import Sampling, interpolate
from jaxonnx.spatial._coordinates import central_difference
from jaxonnx.spatial._pyramid import located, packed, top_level

# Each probe's offset along each side of the footprint. In an oblong footprint each becomes two, at plus and
# minus `_SPLIT`, and the eight then lie evenly along every side. They were chosen on zone plates.
_PROBES = np.array([[-5, -3, -5], [5, 3, -3], [-3, 5, 5], [3, -5, 3]]) / 16
_SPLIT = (1 / 8, -1 / 8, 1 / 8)
Vector = list[Array]  # one array for each axis, in array order


def antialiased(
    x: Array,
    points: Array,
    sides: Sequence[Array] | None,
    fill: Array | None,
    how: Sampling,
    read: Callable[..., Array],
) -> tuple[Array, Array]:
    """The mean of `x` over each footprint, (N, C, *output), and where the warp shrinks, (N, 1, *output).

    `sides` is as for `sample_patches`. Where none is over a pixel, `read(x, centre, fill)` serves.
    """
    pyramid, flat_fill = packed(x, how), None if fill is None else fill.reshape(1, -1, 1).astype(x.dtype)

    def with_the_rest(y: Array, shrinks: Array, *operands: Any) -> Array:
        return jnp.where(shrinks, y, read(*operands))

    def of_rows(rows: Array) -> Array:
        centre, steps, shrinks = _footprints(points, sides, rows[0, 0])
        flat = jax.tree.map(lambda c: lax.collapse(c, 1), (centre, steps))
        y = _mean(pyramid, x.shape[2:], flat_fill, how, *flat).reshape(*x.shape[:2], *shrinks.shape[2:])
        if RECORDER.value:  # an exported file stays simpler without an If for one reading
            return with_the_rest(y, shrinks, x, centre, fill)
        return _updated_if(_anywhere(~shrinks), with_the_rest, y, shrinks, x, centre, fill)

    rows = jnp.arange(points.shape[1], dtype=np.int32)
    y = in_parts(of_rows, rows[None, None], axis=2, cost=_cost_of_a_row(x, points))
    return y, _footprints(points, sides, rows)[2]


def _cost_of_a_row(x: Array, points: Array) -> int:
    """For `in_parts`. Small parts stay in the cache, but the gradient fills a whole pyramid for each."""
    if is_symbolic(x.size, points.size):
        return 1
    count = math.prod(points.shape[:-1])
    temporaries = count * x.shape[1] * 4 ** (x.ndim - 1)
    most = min(
        2**24, 2**27 * count // x.size
    )  # 16 parts, or fewer if the image is much larger than the output
    return max(min(temporaries, most) // points.shape[1], 1)


def _footprints(
    points: Array, sides: Sequence[Array] | None, rows: Array
) -> tuple[Vector, list[Vector], Array]:
    """For some rows of the output: each footprint's centre, its sides, and whether one is over a pixel."""

    def at(grid: Array, rows: Array) -> Vector:
        some = jnp.take(jnp.broadcast_to(grid, points.shape).astype(points.dtype), rows, axis=1, mode="clip")
        return [computed_once(c) for c in jnp.unstack(some, axis=-1)[::-1]]

    centre = at(points, rows)
    if sides is None:
        is_edge = (rows == 0) | (rows == points.shape[1] - 1)
        is_edge = lax.expand_dims(is_edge, [0, *range(2, points.ndim - 1)])
        changes = map(jnp.subtract, at(points, rows + 1), at(points, rows - 1))
        steps = [[central_difference(c, axis) for c in centre] for axis in range(points.ndim - 2, 1, -1)]
        steps.append([jnp.where(is_edge, change, change / 2) for change in changes])
    else:
        steps = [at(side, rows) for side in sides]
    # A step that is NaN, or whose square could overflow, counts as 0.
    steps = [[computed_once(jnp.where(jnp.abs(c) < 2**30, c, 0)) for c in step] for step in steps]
    return centre, steps, functools.reduce(jnp.logical_or, (_square(step) > 1 for step in steps))[:, None]


def _mean(
    pyramid: Array,
    sizes: tuple[int, ...],
    fill: Array | None,
    how: Sampling,
    centre: Vector,
    steps: list[Vector],
) -> Array:
    """(N, C, P), from vectors of (N, P)."""
    squares = [jnp.maximum(_square(step), 1) for step in steps]
    # An axis that does not shrink gets no width, so magnified parts stay sharp.
    sides = [[c * (1 - square**-2) for c in step] for step, square in zip(steps, squares)]
    centre, sides, share = _part_inside(centre, sides, sizes, how)
    y = _mean_of_probes(pyramid, sizes, centre, sides, squares, how)
    if share is None:
        return y
    y, outside = jnp.where(share[:, None] == 0, 0, y * share[:, None]), 1 - share[:, None]
    if fill is None:
        return y
    # A NaN or infinite fill is selected, never multiplied, so that it stays out of every gradient.
    is_finite = jnp.isfinite(fill)
    return jnp.where(is_finite | (outside == 0), y + outside * jnp.where(is_finite, fill, 0), fill)


def _square(vector: Vector) -> Array:
    return functools.reduce(jnp.add, (c * c for c in vector))


def _part_inside(
    centre: Vector, sides: list[Vector], sizes: tuple[int, ...], how: Sampling
) -> tuple[Vector, list[Vector], Array | None]:
    """The footprint cut to the image along the axes that are padded with zeros, and the share that is left.

    The image reaches half a pixel past its outer centres, and a footprint within that must not darken.
    """
    centre, sides, share = [*centre], [[*side] for side in sides], None
    for axis, size in enumerate(sizes):
        if how.along(axis).padding == "zeros":
            # The squared width of a box with the footprint's variance, less a little for rounding.
            square = jnp.maximum(0.99 * _square([side[axis] for side in sides]), 1)
            per_width, to_edges = lax.rsqrt(square), (centre[axis] + 0.5, size - 0.5 - centre[axis])
            before, after = (jnp.clip(0.5 - distance * per_width, 0, 1) for distance in to_edges)
            kept = 1 - before - after
            centre[axis] += (before - after) * square * per_width / 2
            for side in sides:
                side[axis] *= kept
            share = kept if share is None else share * kept
    return centre, sides, share


def _mean_of_probes(
    pyramid: Array,
    sizes: tuple[int, ...],
    centre: Vector,
    sides: list[Vector],
    squares: Vector,
    how: Sampling,
) -> Array:
    """Up to four passes of four probes: each half of the eight, on the two nearest levels of the pyramid.

    `squares` holds each side's squared length. A pass that no point needs is skipped.
    """
    shrinks, octaves = (
        functools.reduce(jnp.maximum, squares) - 1,
        [jnp.log2(square) / 2 for square in squares],
    )
    longest = functools.reduce(jnp.maximum, octaves)
    shortest = functools.reduce(jnp.minimum, octaves) if len(octaves) > 1 else 0
    oblong = _ramp(longest - shortest, 0.5, 1.5)
    level, upper_share = _level(octaves, 2 + oblong, top_level(sizes))
    read = RECORDER.value.interpolate if RECORDER.value else interpolate

    def add_probes(total: Array, sign: Array, is_upper: Array, pyramid: Array, *of_points: Any) -> Array:
        centre, sides, oblong, level, upper_share = of_points
        centre = _moved(centre, sides, [sign * oblong * split for split in _SPLIT])
        # Four probes spread a little wider, to have the variance that eight have.
        sides = [[c * (1.1 - 0.1 * oblong) for c in side] for side in sides]

        def add_probe(y: Array, offsets: Array) -> tuple[Array, None]:
            at = located(_moved(centre, sides, offsets), level + is_upper.astype(np.int32), sizes, how)
            return y + read(pyramid, at, Sampling(stays_inside=True)), None

        y, _ = lax.scan(add_probe, jnp.zeros_like(total), _PROBES.astype(total.dtype))
        weight = jnp.where(is_upper, upper_share, 1 - upper_share) / len(_PROBES)
        weight = (weight * jnp.where(oblong > 0, 0.5, (sign > 0).astype(y.dtype)))[:, None]
        return total + jnp.where(weight == 0, 0, y * weight)

    @jax.checkpoint
    def add_pass(total: Array, choice: tuple[Array, Array]) -> tuple[Array, None]:
        sign, is_upper = choice
        is_needed = any_shrinks & (any_oblong | (sign > 0)) & (any_upper | ~is_upper)
        of_points = centre, sides, oblong, level, upper_share
        return _updated_if(is_needed, add_probes, total, sign, is_upper, pyramid, *of_points), None

    any_shrinks, any_oblong, any_upper = map(_anywhere, (shrinks, oblong, upper_share))
    choices = np.array([1, 1, -1, -1], pyramid.dtype), np.array([False, True, False, True])
    blank = jnp.zeros((*pyramid.shape[:2], level.shape[1]), pyramid.dtype)
    return lax.scan(add_pass, varying_like(blank, pyramid, centre, sides), choices)[0]


def _updated_if(is_needed: Array, update: Callable[..., Array], y: Array, *others: Any) -> Array:
    return lax.cond(is_needed, update, lambda y, *_: y, *varying_like((y, *others), is_needed))


def _anywhere(x: Array) -> Array:
    """Whether any entry is above 0. `vmap` gets one answer for all items, or `cond` would skip nothing."""
    found = lax.stop_gradient(x).max().astype(bool)
    return found if RECORDER.value else _in_any_item(found)


@jax.custom_batching.custom_vmap
def _in_any_item(found: Array) -> Array:
    return found.any()


_in_any_item.def_vmap(lambda size, is_batched, found: (_in_any_item(found), False))


def _level(octaves: Vector, count: Array, top: Array | int) -> tuple[Array, Array]:
    """The level whose pixels are as far apart as `2**count` probes, and the share of the level above it."""
    # The probes must be dense enough along each edge, over each face and through the volume.
    faces = (face for n in range(len(octaves)) for face in itertools.combinations(octaves, n + 1))
    spacings = ((functools.reduce(jnp.add, face) - count) / len(face) for face in faces)
    # A tenth of an octave early, so that a shrink by a power of two reads one level, despite rounding.
    spacing = jnp.clip(functools.reduce(jnp.maximum, spacings) + 0.1, 0, jnp.asarray(top, count.dtype))
    level = jnp.floor(spacing)
    return level.astype(np.int32), _ramp(spacing - level, 0.55, 1)


def _ramp(x: Array, start: float, end: float) -> Array:
    """0 up to `start`, then rising to 1 at `end`. Its derivative at `start` is 0, like a skipped pass's."""
    return jnp.where(x <= start, 0, jnp.minimum((x - start) / (end - start), 1))


def _moved(point: Vector, sides: list[Vector], offsets: Sequence[Array] | Array) -> Vector:
    """`point`, moved by an offset along each side."""
    shifts = [[c * offsets[i] for c in side] for i, side in enumerate(sides)]
    return [functools.reduce(jnp.add, terms) for terms in zip(point, *shifts)]
