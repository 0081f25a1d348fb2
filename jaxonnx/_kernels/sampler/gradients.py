"""The sampler's reverse pass. It gathers again instead of storing the taps, which keeps its memory flat."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, unfused_squeezed, with_others_fixed
from jaxonnx._kernels.sampler.blending import blend, corners_of, from_planes, over_points, take
from jaxonnx._kernels.sampler.taps import (
    TAP_COUNT,
    Sampling,
    cell_taps,
    first_tap,
    has_cells,
    tap_at,
    tap_weights,
)

_MOST_UNROLLED_READS = 64
_MOST_UNROLLED_CHANNELS = 4
# A CPU scatters rows up to this wide as fast as single values.
_CHEAP_ROW = 4
# Elements scattered at a time on a CPU. Larger temporaries leave the cache, and cost page faults.
_TILE = 2**18


def pull_back(
    how: Sampling, arguments: Sequence[Array], wanted: tuple[int, ...], cotangent: Array
) -> list[Array]:
    """Cotangents for some of (image, *points), given that of the (N, C, P) result."""
    x, *points = arguments
    axes = [position - 1 for position in wanted if position]
    slopes = _point_cotangents(how, x, points, axes, cotangent) if axes else []
    if 0 not in wanted:
        return slopes
    (_, channels, count), pixels = cotangent.shape, math.prod(x.shape[2:])
    if 2 * count * TAP_COUNT[how.mode] ** len(points) <= pixels:
        # So few points do not repay transposing the image: each plane is scattered into by itself.
        points = [jnp.repeat(c, channels, 0) for c in points]
        cotangent = cotangent.reshape(-1, 1, count)
    narrow = channels * 2 ** len(points) <= _CHEAP_ROW and pixels <= 3 * count
    spread = _spread_by_cell if narrow and has_cells(how, x.shape[2:]) else _spread_by_tap
    return [spread(how, x.shape[2:], points, cotangent).mT.reshape(x.shape), *slopes]


def _slope(function: Callable[..., Array], points: Sequence[Array], axis: int) -> Array:
    """Points do not interact, so one JVP gives every point's slope along an axis."""
    return jax.jvp(
        with_others_fixed(function, points, [axis]), (points[axis],), (jnp.ones_like(points[axis]),)
    )[1]


def _point_cotangents(
    how: Sampling, x: Array, points: list[Array], axes: list[int], cotangent: Array
) -> list[Array]:
    sizes, channels, pixels = x.shape[2:], x.shape[1], math.prod(x.shape[2:])
    corners = corners_of(points, sizes)
    most = max(min(_MOST_UNROLLED_READS // TAP_COUNT[how.mode] ** len(sizes), _MOST_UNROLLED_CHANNELS), 1)
    step = max(n for n in range(1, most + 1) if channels % n == 0)

    def all_at_once() -> list[Array]:
        sample = functools.partial(from_planes, how, sizes, x.reshape(len(x), channels, pixels), corners)
        return [(_slope(sample, points, axis) * cotangent).sum(1) for axis in axes]

    def in_one_loop(
        some: list[int], start: Array, flat: Array, given: Array, corners: Array, *points: Array
    ) -> Array:
        start = jnp.clip(start, 0, channels - step)  # spares the taps their checks, as in `blend`

        def read(index: Array) -> Array:  # unrolled, because XLA is slow to reduce over a short axis
            return sum(
                take(flat, index + (start.astype(index.dtype) + c) * pixels) * given[:, c]
                for c in range(step)
            )  # type: ignore[return-value]

        slopes = [
            _slope(lambda *points: blend(read, corners, points, sizes, how), points, axis) for axis in some
        ]
        # A fused loop has one result, so two slopes share their gathers only as one complex number.
        return lax.complex(*slopes) if len(slopes) == 2 else slopes[0]

    def of_channels(start: Array) -> list[Array]:
        results, given = [], lax.dynamic_slice_in_dim(cotangent, start, step, 1)
        for some in (axes[i : i + 2] for i in range(0, len(axes), 2)):
            loop = functools.partial(in_one_loop, some, start)
            packed = over_points(how, len(sizes), loop, x.reshape(len(x), -1), given, corners, *points)
            results += [packed.real, packed.imag] if len(some) == 2 else [packed]
        return results

    def in_steps() -> list[Array]:
        def add(totals: list[Array], start: Array) -> tuple[list[Array], None]:
            return list(map(lax.add, totals, of_channels(start))), None

        zeros = [jnp.zeros_like(points[axis]) for axis in axes]
        return lax.scan(add, zeros, jnp.arange(0, channels, step, dtype=np.int32))[0]

    if channels * pixels >= 2**31:  # too many for one flat index
        return all_at_once()
    return (
        of_channels(jnp.int32(0))
        if step == channels
        else lax.platform_dependent(cpu=in_steps, default=all_at_once)
    )


@jax.vmap
def _add_rows(table: Array, index: Array, rows: Array) -> Array:
    return table.at[index].add(rows, mode="drop", wrap_negative_indices=False)


def _sum_tiles(
    add: Callable[..., Array], shape: tuple[int, ...], cotangent: Array, points: list[Array], tiles: int
) -> Array:
    """Fill zeros of `shape` by `add(total, cotangent, *points)`. A CPU takes the points in `tiles` parts."""
    length = cotangent.shape[-1]
    tile, blank = -(-length // tiles), jnp.zeros_like(cotangent, shape=shape)

    def add_tile(total: Array, fresh: Array) -> tuple[Array, None]:
        start = jnp.minimum(fresh, length - tile)  # the last tile overlaps the one before
        given, *here = (lax.dynamic_slice_in_dim(a, start, tile, a.ndim - 1) for a in (cotangent, *points))
        given = jnp.where((start + jnp.arange(tile, dtype=np.int32) >= fresh)[None, None], given, 0)
        return add(total, given, *here), None

    return lax.platform_dependent(
        cpu=lambda: lax.scan(add_tile, blank, jnp.arange(0, length, tile, dtype=np.int32))[0],
        default=lambda: add(blank, cotangent, *points),
    )


def _spread_by_tap(how: Sampling, sizes: tuple[int, ...], points: list[Array], cotangent: Array) -> Array:
    """Scatter each point's row of channels once for each tap, giving (N, pixels, C)."""
    count, (batch, channels, _) = TAP_COUNT[how.mode], cotangent.shape
    spare = int(channels == 3)  # rows of four take half the time

    def locate(number: Array, *points: Array) -> tuple[Array, Array]:
        index, inside, weight = jnp.int32(0), jnp.bool_(True), jnp.ones((), cotangent.dtype)
        for axis, (c, size) in enumerate(zip(points, sizes)):
            offset = number // count ** (len(sizes) - 1 - axis) % count
            first, fraction = first_tap(c, how.mode)
            tap = tap_at(first + offset, lax.select_n(offset, *tap_weights(fraction, how.mode)), size, how)
            index, inside, weight = index * size + tap.index, inside & tap.inside, weight * tap.weight
        return jnp.where(inside, index, -1), weight

    def add(total: Array, given: Array, *points: Array) -> Array:
        rows = jnp.pad(given, ((0, 0), (0, spare), (0, 0))).mT

        def add_tap(total: Array, number: Array) -> tuple[Array, None]:
            index, weight = unfused_squeezed(locate, number, *points)
            return _add_rows(total, index, rows * weight[..., None]), None

        return lax.scan(add_tap, total, jnp.arange(count ** len(sizes), dtype=np.int32))[0]

    shape = (batch, math.prod(sizes), channels + spare)
    return _sum_tiles(add, shape, cotangent, points, -(-cotangent.size // _TILE))[..., :channels]


def _spread_by_cell(how: Sampling, sizes: tuple[int, ...], points: list[Array], cotangent: Array) -> Array:
    """The same in one scatter: each cell first collects a row for all its pixels."""
    steps, (batch, channels, _) = list(itertools.product((0, 1), repeat=len(sizes))), cotangent.shape

    def add(total: Array, given: Array, *points: Array) -> Array:
        rows, number = given.mT[:, :, None], lax.broadcasted_iota(np.int32, (1, 1, len(steps), 1), 2)
        for axis, (c, size) in enumerate(zip(points, sizes)):
            (near, far), is_far = cell_taps(c[..., None, None], size), number >> (len(sizes) - 1 - axis) & 1
            rows = rows * jnp.where(is_far, far.weight, near.weight)
            rows = jnp.where(jnp.where(is_far, far.inside, near.inside), rows, 0)
        return _add_rows(total, corners_of(points, sizes), lax.collapse(rows, 2))

    tiles = max(-(-cotangent.size * len(steps) // _TILE), 2)  # all rows at once would be the peak of memory
    total = _sum_tiles(add, (batch, math.prod(sizes), len(steps) * channels), cotangent, points, tiles)
    total = total.reshape(batch, *sizes, len(steps), channels)
    parts = (
        lax.pad(total[..., number, :], total.dtype.type(0), [(n, -n, 0) for n in (0, *step, 0)])
        for number, step in enumerate(steps)
    )
    return functools.reduce(jnp.add, parts).reshape(batch, -1, channels)
