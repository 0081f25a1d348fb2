"""The sampler's forward pass: gather each tap, and blend them axis by axis."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_parts, is_float, unfused_squeezed
from jaxonnx._kernels.sampler.taps import TAP_COUNT, Sampling, axis_taps, cell_start, cell_taps, has_cells

# With more, XLA stores each axis's taps.
_MOST_FUSED_TAPS = 16


@jax.vmap
def take(table: Array, index: Array) -> Array:
    """Each image at its own indices. The batch stays a batching dimension, which sharding needs."""
    return table.at[index].get(mode="clip", wrap_negative_indices=False)


def corners_of(points: Sequence[Array], sizes: tuple[int, ...]) -> Array:
    """The flat index of each point's cell.

    Without fast gathers, LLVM computes addresses one by one. So these get a loop of their own, which it
    vectorises, and leave only a constant offset for each tap.
    """
    index = jnp.uint32(0)
    for c, size in zip(points, sizes):
        index = index * size + cell_start(c, size).astype(np.int32).astype(np.uint32)
    return index


def sample_points(how: Sampling, x: Array, *points: Array) -> Array:
    """(N, C, *spatial) at points of (N, P) gives (N, C, P)."""
    sample, planes = functools.partial(from_planes, how, x.shape[2:]), x.reshape(*x.shape[:2], -1)
    if how.mode == "nearest":
        return _nearest(how, planes, x.shape[2:], points)
    # Fused with two readers, each would blend the taps itself, from gathers that are all stored.
    return over_points(how, len(points), sample, planes, corners_of(points, x.shape[2:]), *points)


def _nearest(how: Sampling, planes: Array, sizes: tuple[int, ...], points: Sequence[Array]) -> Array:
    outside, undefined = planes.shape[2], planes.shape[2] + 1

    def locate(*points: Array) -> Array:
        index, inside, is_nan = jnp.int32(0), jnp.bool_(True), jnp.bool_(False)
        for c, size in zip(points, sizes):
            (tap,) = axis_taps(c, size, how)
            index, inside, is_nan = index * size + tap.index, inside & tap.inside, is_nan | jnp.isnan(c)
        return jnp.where(is_nan, np.uint32(undefined), jnp.where(inside, index, outside).astype(np.uint32))

    index = unfused_squeezed(locate, *points)  # as in `corners_of`
    values = jnp.where(index[:, None] < outside, _from_each(planes, index), jnp.zeros((), planes.dtype))
    return (
        jnp.where(index[:, None] == np.uint32(undefined), jnp.nan, values)
        if is_float(planes.dtype)
        else values
    )


def _from_each(planes: Array, index: Array) -> Array:
    # With an index for each channel, XLA keeps the channels first.
    return jax.vmap(take)(planes, jnp.broadcast_to(index[:, None], (*planes.shape[:2], index.shape[1])))


def over_points(
    how: Sampling, rank: int, function: Callable[..., Array], table: Array, *rest: Array
) -> Array:
    """Compile by itself a function of a table of pixels, and arrays whose last axis is the points."""
    if TAP_COUNT[how.mode] ** rank <= _MOST_FUSED_TAPS:
        return unfused_squeezed(function, table, *rest)
    return in_parts(functools.partial(function, table), *rest, axis=-1, cost=TAP_COUNT[how.mode] * rank)


def from_planes(
    how: Sampling, sizes: tuple[int, ...], planes: Array, corners: Array, *points: Array
) -> Array:
    return blend(functools.partial(_from_each, planes), corners, points, sizes, how, (1,))


def blend(
    read: Callable[[Array], Array],
    corners: Array,
    points: Sequence[Array],
    sizes: tuple[int, ...],
    how: Sampling,
    channel_axes: tuple[int, ...] = (),
) -> Array:
    """The weighted sum of `read(flat index)` over the taps. What it reads has `channel_axes` added."""
    first: Array | int = 0
    if has_cells(how, sizes):
        axes = [cell_taps(c, size) for c, size in zip(points, sizes)]
        # This changes no corner, but shows the compiler that no tap needs a check of its own.
        first = jnp.minimum(corners, int(np.ravel_multi_index([size - 2 for size in sizes], sizes)))
    else:
        axes = [axis_taps(c, size, how) for c, size in zip(points, sizes)]
    spread = functools.partial(lax.expand_dims, dimensions=channel_axes)

    def along(axis: int, index: Array | int, inside: Array | bool) -> Array:
        if axis == len(sizes):
            values = read(jnp.asarray(first + index))
            return jnp.where(spread(inside), values, jnp.zeros((), values.dtype))
        parts = [along(axis + 1, index * sizes[axis] + tap.index, inside & tap.inside) for tap in axes[axis]]
        weighted = [(part, spread(tap.weight)) for part, tap in zip(parts, axes[axis])]
        if how.keeps_level:
            return parts[0] + functools.reduce(lax.add, ((part - parts[0]) * w for part, w in weighted[1:]))
        return functools.reduce(lax.add, (part * w for part, w in weighted))

    return along(0, 0, True)
