"""A CPU's formulations of the gradients of `sample_plainly`. `dy`, (N, C, P), is its result's cotangent.

JAX's own reverse pass stores every tap. These gather again and scatter in tiles, which keeps the peak of
memory within three times the inputs and outputs.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_call, is_symbolic, surely, unfused_squeezed, with_others_fixed
from jaxonnx._kernels.sampler.definition import TAP_COUNT, Sampling, first_tap, take, tap_at, tap_weights
from jaxonnx._kernels.sampler.forward import blend_cells, cell_start, cells, loop_over_points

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
    """For few channels: one scatter of all taps, in which two neighbouring pixels are one run of values."""
    batch, channels, _ = dy.shape
    width, pixels = channels + (channels == 3), math.prod(sizes)
    # XLA is slow to add the batch to each index. It must stay apart only if devices may share it.
    is_flat = jax.device_count() == 1 and surely(lambda: batch * pixels * width < 2**31)
    tables = () if is_flat else (batch,)
    corners = np.indices((2,) * (len(sizes) - 1) + (1,)).reshape(len(sizes), -1)
    offsets = np.array(np.ravel_multi_index(corners, sizes), np.int32)

    def locate(*points: Array) -> Array:
        cell = cells(points, sizes).astype(np.int32)
        return cell + lax.broadcasted_iota(np.int32, cell.shape, 0) * pixels if is_flat else cell

    def add(total: Array, dy: Array, *points: Array) -> Array:
        runs = in_call(functools.partial(_shares, sizes, width), dy, *points)
        cell = in_call(locate, *points)
        starts = in_call(lambda cell: (cell[..., None] + offsets[None, None]) * width, cell)
        scatter = _add_runs if is_flat else jax.vmap(_add_runs)
        return scatter(total, starts.reshape(*tables, -1, 1), runs.reshape(*tables, -1, 2 * width))

    shape = (batch * pixels * width,) if is_flat else (batch, pixels * width)
    total = _in_tiles(add, shape, points, dy, len(offsets), 2)  # one tile would set the peak of memory
    return total.reshape(batch, pixels, width)[..., :channels]


def _add_runs(table: Array, starts: Array, runs: Array) -> Array:
    axes = lax.ScatterDimensionNumbers((1,), (), (0,))
    return lax.scatter_add(table, starts, runs, axes, mode="promise_in_bounds")


def _shares(sizes: tuple[int, ...], width: int, dy: Array, *points: Array) -> Array:
    """What each point adds to its cell, (N, P, corners * width). Selections keep that axis one vector."""
    place = lax.broadcasted_iota(np.int32, (*points[0].shape, 2 ** len(sizes) * width), 2)
    corner, channel = lax.div(place, np.int32(width)), lax.rem(place, np.int32(width))
    shares, is_read = dy[:, 0, :, None], jnp.bool_(True)
    for other in range(1, dy.shape[1]):
        shares = jnp.where(channel == other, dy[:, other, :, None], shares)
    for bit, (c, size) in enumerate(zip(points[::-1], sizes[::-1])):
        position, tap = (c - cell_start(c, size))[..., None], (corner >> bit & 1).astype(c.dtype)
        rising, falling = position + (1 - tap), (1 + tap) - position
        shares, is_read = (
            shares * jnp.where(rising < falling, rising, falling),
            is_read & (rising >= 0) & (falling > 0),
        )
    return jnp.where(is_read, shares, 0)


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
