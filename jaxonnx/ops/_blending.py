"""The sampler's forward pass: gather each tap, and blend them axis by axis."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxonnx.ops._dtypes import is_float
from jaxonnx.ops._fusion import apart
from jaxonnx.ops._taps import TAP_COUNT, Sampling, axis_taps
from jaxonnx.ops._values import Array

_MANY_CHANNELS = 8


def _take(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="clip", wrap_negative_indices=False)


# Each image at its own indices. The batch stays a batching dimension, which sharding needs.
take = jax.vmap(_take)


def reads_rows(x: Array, points: Array, how: Sampling) -> bool:
    """A pixel's channels load as one vector, which repays two transposes if enough pixels are read."""
    reads = points.shape[1] * TAP_COUNT[how.mode] ** (x.ndim - 2)
    return x.shape[1] >= _MANY_CHANNELS and reads >= 2 * math.prod(x.shape[2:])


def sample_points(how: Sampling, x: Array, *points: Array) -> Array:
    """(N, C, *spatial) at points of (N, P) gives (N, C, P)."""
    sizes, planes = x.shape[2:], x.reshape(*x.shape[:2], -1)
    if reads_rows(x, points[0], how):
        return apart(functools.partial(from_rows, how, sizes), planes.mT, *points).mT
    return from_planes(how, sizes, planes, *points)


def from_planes(how: Sampling, sizes: tuple[int, ...], planes: Array, *points: Array) -> Array:
    read = jax.vmap(jax.vmap(_take, (0, None)))
    return blend(functools.partial(read, planes), points, sizes, how, (1,))


def from_rows(how: Sampling, sizes: tuple[int, ...], rows: Array, *points: Array) -> Array:
    return blend(functools.partial(take, rows), points, sizes, how, (2,))


def blend(
    read: Callable[[Array], Array],
    points: Sequence[Array],
    sizes: tuple[int, ...],
    how: Sampling,
    channel_axes: tuple[int, ...] = (),
) -> Array:
    """The weighted sum of `read(flat index)` over the taps. What it reads has `channel_axes` added."""
    axes = [axis_taps(c, size, how) for c, size in zip(points, sizes)]
    spread = functools.partial(lax.expand_dims, dimensions=channel_axes)

    def along(axis: int, index: Array | int, inside: Array | bool) -> Array:
        if axis == len(sizes):
            values = read(jnp.asarray(index))
            return jnp.where(spread(inside), values, jnp.zeros((), values.dtype))
        parts = [along(axis + 1, index * sizes[axis] + tap.index, inside & tap.inside) for tap in axes[axis]]
        if how.mode != "nearest":
            return functools.reduce(
                lax.add, (part * spread(tap.weight) for part, tap in zip(parts, axes[axis]))
            )
        return (
            jnp.where(spread(jnp.isnan(points[axis])), jnp.nan, parts[0])
            if is_float(parts[0].dtype)
            else parts[0]
        )

    return along(0, 0, True)
