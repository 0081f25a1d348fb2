"""A CPU's formulations of `sample_plainly`.

XLA emits no gather instructions for a CPU, so LLVM computes the address of each tap in scalar code.
Both formulations find the addresses in a loop of their own, which it does vectorise.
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
    """Locate every point's pixel, and then copy it. Up to five times faster on AVX2."""
    planes = lax.collapse(x, 2)
    outside, undefined = planes.shape[2], np.uint32(planes.shape[2] + 1)  # two indices past the last pixel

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

    Fused with two readers, as under a loss, each would blend the taps itself, from gathers that XLA stores.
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


# A cell is a block of two pixels a side within the image, which holds all of a point's linear taps.


def blend_cells(
    read: Callable[[Array], Array], how: Sampling, sizes: tuple[int, ...], cell: Array, *points: Array
) -> Array:
    """`blend`, reading each tap at a constant offset from the point's `cell`, if there are cells.

    On AVX2 that took linear sampling from 1.2 to about 0.55 of PyTorch's time.
    """
    if not has_cells(how, sizes):
        return blend(read, all_taps(points, sizes, how), sizes, how)
    taps = [cell_taps(c, size) for c, size in zip(points, sizes)]
    # This changes no cell, but shows the compiler that no tap needs a check of its own.
    cell = jnp.minimum(cell, int(np.ravel_multi_index([size - 2 for size in sizes], sizes)))
    return blend(lambda offset: read(cell + offset), taps, sizes, how)


def has_cells(how: Sampling, sizes: tuple[int, ...]) -> bool:
    """Whether every point's taps lie in one cell, which float32 can locate."""
    fits = (how.along(axis).padding != "wrap" and 2 <= size <= 2**24 for axis, size in enumerate(sizes))
    return how.mode == "linear" and all(fits)


def cells(points: Sequence[Array], sizes: tuple[int, ...]) -> Array:
    """The flat index of the first pixel of each point's cell."""
    index = jnp.uint32(0)
    for c, size in zip(points, sizes):
        index = index * size + _cell_start(c, size).astype(np.int32).astype(np.uint32)
    return index


def cell_taps(c: Array, size: int) -> list[Tap]:
    """`axis_taps`, with pixels counted from the start of the cell."""
    base = lax.stop_gradient(jnp.floor(c))
    shift, fraction = base - _cell_start(c, size), c - base
    weights = (jnp.where(shift == 0, 1 - fraction, fraction), jnp.where(shift == 0, fraction, 1 - fraction))
    return [Tap(jnp.uint32(i), (shift == i) | (shift == i - 1), weight) for i, weight in enumerate(weights)]


def _cell_start(c: Array, size: int) -> Array:
    return lax.stop_gradient(jnp.clip(jnp.floor(c), 0, size - 2))
