"""A CPU's formulations of the gradients of `sample_plainly`. `dy`, (N, C, P), is its result's cotangent.

JAX's own reverse pass stores every tap. These gather again and scatter in tiles, which keeps the peak of
memory within three times the inputs and outputs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_symbolic, unfused_squeezed, with_others_fixed
from jaxonnx._kernels.sampler.definition import TAP_COUNT, Sampling, first_tap, take, tap_at, tap_weights
from jaxonnx._kernels.sampler.forward import blend_cells, cell_taps, cells, loop_over_points

Points = Sequence[Array]  # one (N, P) array for each spatial axis
# How many elements are scattered at a time. Larger temporaries leave the cache, and cost page faults.
_TILE = 2**18


# The points' gradient along some `axes`: each channel's derivative times its `dy`, summed over the channels


def point_gradients_in_steps(
    step: int, how: Sampling, x: Array, points: Points, axes: list[int], dy: Array
) -> list[Array]:
    """Sum `step` channels at a time, as they are read. XLA is slow to reduce over a short axis."""
    cell = cells(points, x.shape[2:])

    def add_channels(totals: list[Array], start: Array) -> tuple[list[Array], None]:
        derivatives, some = [], lax.dynamic_slice_in_dim(dy, start, step, 1)
        for pair in (axes[i : i + 2] for i in range(0, len(axes), 2)):
            loop = functools.partial(_packed_derivatives, how, x.shape[1:], pair, start)
            packed = loop_over_points(how, len(points), loop, lax.collapse(x, 1), some, cell, *points)
            derivatives += [packed.real, packed.imag] if len(pair) == 2 else [packed]
        return list(map(lax.add, totals, derivatives)) if totals else derivatives, None

    if step == x.shape[1]:
        return add_channels([], jnp.int32(0))[0]
    zeros = [jnp.zeros_like(points[axis]) for axis in axes]
    return lax.scan(add_channels, zeros, jnp.arange(0, x.shape[1], step, dtype=np.int32))[0]


def _packed_derivatives(
    how: Sampling, shape: tuple[int, ...], axes: list[int], start: Array, flat: Array, dy: Array, *at: Array
) -> Array:
    """One or two derivatives, over the channels from `start` on that `dy` has.

    A fused loop has one result, so two derivatives are packed as a complex number to share their reads.
    `flat` holds images of `shape`, and `at` is the cells and then the points.
    """
    (cell, *points), step, pixels = at, dy.shape[1], math.prod(shape[1:])
    start = jnp.clip(start, 0, shape[0] - step)  # removes bounds checks, as in `blend_cells`

    def read(index: Array) -> Array:
        terms = (take(flat, index + (start.astype(index.dtype) + c) * pixels) * dy[:, c] for c in range(step))
        return jnp.asarray(sum(terms))

    derivatives = [
        derivative_along(functools.partial(blend_cells, read, how, shape[1:], cell), points, a) for a in axes
    ]
    return lax.complex(*derivatives) if len(derivatives) == 2 else derivatives[0]


def derivative_along(function: Callable[..., Array], points: Points, axis: int) -> Array:
    """Points do not interact, so one JVP gives every point's derivative along an axis."""
    c = points[axis]
    return jax.jvp(with_others_fixed(function, points, [axis]), (c,), (jnp.ones_like(c),))[1]


# The image's gradient, as (N, pixels, C): each point's `dy`, added to its taps by their weights.
# A CPU scatters on one thread, a row at a time, so each row holds all the channels.


def scatter_by_tap(how: Sampling, sizes: tuple[int, ...], points: Points, dy: Array) -> Array:
    """One scatter for each tap, in a loop."""
    batch, channels, _ = dy.shape
    spare = int(channels == 3)  # a row of four floats scatters twice as fast as one of three
    shape, add = (batch, math.prod(sizes), channels + spare), functools.partial(_add_taps, how, sizes)
    return _in_tiles(add, shape, points, dy, 1, 1)[..., :channels]


def _add_taps(how: Sampling, sizes: tuple[int, ...], total: Array, dy: Array, *points: Array) -> Array:
    rows = jnp.pad(dy, ((0, 0), (0, total.shape[2] - dy.shape[1]), (0, 0))).mT

    def add_tap(total: Array, number: Array) -> tuple[Array, None]:
        index, weight = unfused_squeezed(functools.partial(_numbered_tap, how, sizes), number, *points)
        return add_rows(total, index, rows * weight[..., None]), None

    return lax.scan(add_tap, total, jnp.arange(TAP_COUNT[how.mode] ** len(sizes), dtype=np.int32))[0]


def _numbered_tap(how: Sampling, sizes: tuple[int, ...], number: Array, *points: Array) -> tuple[Array, ...]:
    count = TAP_COUNT[how.mode]
    return chosen_tap(
        how, sizes, [number // count**place % count for place in range(len(sizes))][::-1], points
    )


def chosen_tap(
    how: Sampling, sizes: tuple[int, ...], digits: Iterable[Array], points: Points
) -> tuple[Array, ...]:
    """The flat index, or -1 outside, and the weight of a tap. `digits` has its number on each axis."""
    index, inside, weight = jnp.int32(0), jnp.bool_(True), jnp.ones((), points[0].dtype)
    for axis, (digit, c, size) in enumerate(zip(digits, points, sizes)):
        first, fraction = first_tap(c, how.mode)
        chosen, *others = tap_weights(fraction, how.mode)
        for place, other in enumerate(others, 1):
            chosen = jnp.where(digit == place, other, chosen)
        tap = tap_at(first + digit, chosen, size, how.along(axis))
        index, inside, weight = index * size + tap.pixel, inside & tap.inside, weight * tap.weight
    return jnp.where(inside, index, -1), weight


def scatter_by_cell(sizes: tuple[int, ...], points: Points, dy: Array) -> Array:
    """A single scatter: each cell collects the sums for all its corners, which then shift to their pixels."""
    corners, (batch, channels, _) = list(itertools.product((0, 1), repeat=len(sizes))), dy.shape
    shape = (batch, math.prod(sizes), len(corners) * channels)
    add = functools.partial(_add_cells, sizes)
    total = _in_tiles(add, shape, points, dy, len(corners), 2)  # one tile would set the peak of memory
    total, zero = total.reshape(batch, *sizes, len(corners), channels), total.dtype.type(0)
    moved = (lax.pad(total[..., i, :], zero, [(n, -n, 0) for n in (0, *c, 0)]) for i, c in enumerate(corners))
    return functools.reduce(jnp.add, moved).reshape(*shape[:2], channels)


def _add_cells(sizes: tuple[int, ...], total: Array, dy: Array, *points: Array) -> Array:
    rows, corner = dy.mT[:, :, None], lax.broadcasted_iota(np.int32, (1, 1, 2 ** len(sizes), 1), 2)
    for axis, (c, size) in enumerate(zip(points, sizes)):
        (near, far), is_far = cell_taps(c[..., None, None], size), corner >> (len(sizes) - 1 - axis) & 1
        rows = rows * jnp.where(is_far, far.weight, near.weight)
        rows = jnp.where(jnp.where(is_far, far.inside, near.inside), rows, 0)
    return add_rows(total, cells(points, sizes), lax.collapse(rows, 2))


def _in_tiles(
    add: Callable[..., Array], shape: tuple[int, ...], points: Points, dy: Array, width: int, fewest: int
) -> Array:
    """Start from zeros of `shape`, and call `add(total, dy, *points)` on some of the points at a time.

    `add` scatters `width` values for each element of `dy`. There are at least `fewest` tiles, or just one if
    the batch is symbolic.
    """
    count, blank = dy.shape[-1], jnp.zeros_like(dy, shape=shape)
    if is_symbolic(dy.size):
        return add(blank, dy, *points)
    tile = -(-count // max(-(-dy.size * width // _TILE), fewest))

    def add_tile(total: Array, fresh: Array) -> tuple[Array, None]:
        start = jnp.minimum(fresh, count - tile)  # the last tile overlaps the one before
        some, *here = (lax.dynamic_slice_in_dim(a, start, tile, a.ndim - 1) for a in (dy, *points))
        some = jnp.where((start + jnp.arange(tile, dtype=np.int32) >= fresh)[None, None], some, 0)
        return add(total, some, *here), None

    return lax.scan(add_tile, blank, jnp.arange(0, count, tile, dtype=np.int32))[0]


@jax.vmap
def add_rows(table: Array, index: Array, rows: Array) -> Array:
    return table.at[index].add(rows, mode="drop", wrap_negative_indices=False)
