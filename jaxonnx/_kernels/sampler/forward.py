"""A CPU's formulations of `sample_plainly`.

XLA emits no gather instructions for a CPU, so a loop that reads pixels computes their addresses in scalar
code. Both formulations compute the addresses in a loop of their own, which is vectorised.

A point's cell is the block of two pixels a side, within the image, that holds all its linear taps.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_parts, is_float, unfused_squeezed
from jaxonnx._kernels.sampler.definition import TAP_COUNT, Sampling, Tap, all_taps, blend, read_planes

_MOST_FUSED_TAPS = 16


def copy_nearest(how: Sampling, x: Array, *points: Array) -> Array:
    """Locate every point's pixel, and then copy it. On AVX2, up to five times as fast as one loop."""
    planes = lax.collapse(x, 2)
    outside, undefined = planes.shape[2], np.uint32(planes.shape[2] + 1)  # indices that no pixel has

    def locate(*points: Array) -> Array:
        index, inside, is_nan = jnp.int32(0), jnp.bool_(True), jnp.bool_(False)
        for c, size, (tap,) in zip(points, x.shape[2:], all_taps(points, x.shape[2:], how)):
            index, inside, is_nan = index * size + tap.pixel, inside & tap.inside, is_nan | jnp.isnan(c)
        return jnp.where(is_nan, undefined, jnp.where(inside, index, outside).astype(np.uint32))

    index = unfused_squeezed(locate, *points)
    y = jnp.where(index[:, None] < outside, read_planes(planes, index), jnp.zeros((), x.dtype))
    return jnp.where(index[:, None] == undefined, jnp.nan, y) if is_float(x.dtype) else y


def blend_unfused(how: Sampling, x: Array, *points: Array) -> Array:
    """Locate every point's cell, and then blend in a loop that is compiled by itself.

    If XLA fused it into two readers, such as a loss and its gradient, it would store every tap for them.
    """
    sample = functools.partial(blend_planes, how, x.shape[2:])
    return loop_over_points(how, x.ndim - 2, sample, lax.collapse(x, 2), cells(points, x.shape[2:]), *points)


def blend_planes(how: Sampling, sizes: tuple[int, ...], planes: Array, cell: Array, *points: Array) -> Array:
    return blend_cells(functools.partial(read_planes, planes), how, sizes, cell, *points)


def loop_over_points(how: Sampling, rank: int, loop: Callable[..., Array], x: Array, *rest: Array) -> Array:
    """`loop(x, *rest)`, compiled by itself. The last axis of the rest, and of the result, is the points.

    With many taps XLA stores each axis's indices and weights, so a CPU takes some points at a time.
    """
    if TAP_COUNT[how.mode] ** rank <= _MOST_FUSED_TAPS:
        return unfused_squeezed(loop, x, *rest)
    return in_parts(functools.partial(loop, x), *rest, axis=-1, cost=TAP_COUNT[how.mode] * rank)


def blend_cells(
    read: Callable[[Array], Array], how: Sampling, sizes: tuple[int, ...], cell: Array, *points: Array
) -> Array:
    """`blend`, reading each tap at a constant offset from the point's `cell`, if there are cells.

    One address then serves all of a point's taps, which halves the time on AVX2.
    """
    if not has_cells(how, sizes):
        return blend(read, all_taps(points, sizes, how), sizes, how)
    taps = [
        (_cell_taps_inside if how.stays_inside else _cell_taps)(c, size) for c, size in zip(points, sizes)
    ]
    # This changes no cell, but proves to the compiler that no tap needs a bounds check.
    cell = jnp.minimum(cell, int(np.ravel_multi_index([size - 2 for size in sizes], sizes)))
    return blend(lambda offset: read(cell + offset), taps, sizes, how)


def has_cells(how: Sampling, sizes: tuple[int, ...]) -> bool:
    """Whether every point's taps lie in one cell, and float32 can count the pixels along each axis."""
    fits = (how.along(axis).padding != "wrap" and 2 <= size <= 2**24 for axis, size in enumerate(sizes))
    return how.mode == "linear" and all(fits)


def cells(points: Sequence[Array], sizes: tuple[int, ...]) -> Array:
    """The flat index of the first pixel of each point's cell."""
    index = jnp.uint32(0)
    for c, size in zip(points, sizes):
        index = index * size + cell_start(c, size).astype(np.int32).astype(np.uint32)
    return index


def _cell_taps(c: Array, size: int) -> list[Tap]:
    """`axis_taps`, with pixels counted from the start of the cell."""
    base = lax.stop_gradient(jnp.floor(c))
    shift, fraction = base - cell_start(c, size), c - base
    weights = (jnp.where(shift == 0, 1 - fraction, fraction), jnp.where(shift == 0, fraction, 1 - fraction))
    return [Tap(jnp.uint32(i), (shift == i) | (shift == i - 1), weight) for i, weight in enumerate(weights)]


def _cell_taps_inside(c: Array, size: int) -> list[Tap]:
    """`_cell_taps` for positions that need no padding."""
    fraction = c - cell_start(c, size)
    return [Tap(jnp.uint32(i), jnp.ones(c.shape, bool), w) for i, w in enumerate((1 - fraction, fraction))]


def cell_start(c: Array, size: int) -> Array:
    return lax.stop_gradient(jnp.clip(jnp.floor(c), 0, size - 2))
