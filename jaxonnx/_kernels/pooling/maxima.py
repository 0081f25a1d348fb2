"""The maximum of each window of (N, C, *spatial), where it lies, and its derivative."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_parts, is_float, is_symbolic, unfused, widened, with_vjp
from jaxonnx._kernels import MOST_UNROLLED_TAPS, Window
from jaxonnx._kernels.pooling.sums import decidable_reach

_LARGEST_TABLE = 2**24  # entries in a host table of the pixel that each tap of each window reads


def max_plainly(x: Array, window: Window, axes: Sequence[int] | None = None) -> Array:
    """The definition: one reduction over each window, or over its extent along some `axes`."""
    return _reduce(x, np.array(_lowest(x.dtype), x.dtype), _larger, window, axes or range(window.rank))


def winners_plainly(x: Array, window: Window) -> Array:
    """Where the maxima lie in their own flattened planes: the first of a tie, or the last NaN."""
    return _winners_in_passes(x, window, [range(window.rank)])


def _winners_in_passes(x: Array, window: Window, passes: Sequence[Sequence[int]]) -> Array:
    """Each pass reduces the pixels, paired with their positions, along some axes."""
    count = math.prod(window.size)
    pairs = x, jnp.broadcast_to(_flat_positions(window.size), x.shape)

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (u, i), (v, j) = a, b
        # `jnp.where` is a call, which JAX cannot lower here beside a symbolic size.
        first = lax.select(u != u, (v == v) | (i > j), (u > v) | ((u == v) & (i < j)))
        return lax.select(first, u, v), lax.select(first, i, j)

    initial = (
        np.array(_lowest(x.dtype), x.dtype),
        jnp.int32(count) if is_symbolic(count) else np.int32(count),
    )
    for axes in passes:
        pairs = _reduce(pairs, initial, better, window, axes)
    return jnp.minimum(pairs[1], count - 1)


def _flat_positions(size: tuple[int, ...]) -> Array:
    if not is_symbolic(size):
        return jnp.arange(math.prod(size), dtype=np.int32).reshape(size)
    parts = (lax.broadcasted_iota(np.int32, size, i) * math.prod(size[i + 1 :]) for i in range(len(size)))
    return functools.reduce(lax.add, parts)


def _lowest(dtype: np.dtype) -> float:
    return -np.inf if is_float(dtype) else jnp.iinfo(dtype).min


def _larger(a: Array, b: Array) -> Array:
    """Given `lax.max`, a CPU may hand the windows, or a sum that follows, to a kernel that skips NaN."""
    return lax.select((a > b) | (a != a), a, b)


def _reduce(operands: Any, initial: Any, combine: Any, window: Window, axes: Any) -> Any:
    def along(values: tuple[Any, ...], neutral: Any) -> list[Any]:
        return [neutral, neutral, *(v if axis in axes else neutral for axis, v in enumerate(values))]

    kernel, strides, dilations = (along(v, 1) for v in (window.kernel, window.strides, window.dilations))
    ends = along(decidable_reach(window), (0, 0))
    return lax.reduce_window(operands, initial, combine, kernel, strides, ends, None, dilations)


def max_by_axis(x: Array, window: Window) -> Array:
    """Tuned: one axis at a time, so a kernel of k by k takes 2k comparisons and not k squared."""
    return functools.reduce(lambda x, axis: max_plainly(x, window, [axis]), range(window.rank), x)


def winners_by_axis(x: Array, window: Window) -> Array:
    """Tuned: one axis at a time too, since a window's maximum is also the maximum of its own row."""
    return _winners_in_passes(x, window, [[axis] for axis in range(window.rank)])


def max_of_tiles(x: Array, window: Window) -> Array:
    """Tuned: windows that tile the image share no work, so one loop over slices spares a pass."""
    return functools.reduce(_larger, (view for _, view in window.taps(x)))


def winners_by_comparison(x: Array, y: Array, window: Window) -> Array:
    """Tuned: compare each tap with the maxima `y`, in a loop that carries no pairs and so vectorises."""
    tables = [_inside(window, i) * np.int32(math.prod(window.size[i + 1 :])) for i in range(window.rank)]
    taps = []
    for tap, view in window.taps(window.pad(x, _lowest(x.dtype))):
        parts = (lax.broadcast_in_dim(tables[i][:, k], y.shape, [2 + i]) for i, k in enumerate(tap))
        taps.append((view, functools.reduce(lax.add, parts)))
    where = taps[-1][1]
    for view, position in taps[-2::-1]:
        where = lax.select(view == y, position, where)
    for view, position in taps:
        where = lax.select(view != view, position, where)
    return where


def _inside(window: Window, axis: int) -> np.ndarray:
    """`window.positions`, where a tap in the padding stands for its window's first tap in the image."""
    positions = window.positions(axis)
    inside = (positions >= 0) & (positions < window.size[axis])
    first = np.take_along_axis(positions, inside.argmax(1, keepdims=True), 1)
    return np.clip(np.where(inside, positions, first), 0, window.size[axis] - 1).astype(np.int32)


def gradient_by_tile(where: Array, dy: Array, window: Window) -> Array:
    """Tuned: each pixel adds up `dy` over the windows that it won. A scatter takes several times as long.

    Each spatial axis of the result is split in two: the tile, which is one stride long, and the place in it.
    The pixels of a tile all lie in the same few windows.
    """
    tiles, shifts, config = [], [], [(0, 0, 0)] * 2
    for axis, (size, stride, count) in enumerate(zip(window.size, window.strides, window.output)):
        distances = np.unique(-(window.positions(axis)[0] // stride))
        tiles.append(-(-size // stride))
        shifts.append(distances - distances[0])
        config.append((-distances[0], tiles[-1] + distances[-1] - count, 0))
    where, dy = lax.pad(where, np.int32(-1), config), lax.pad(dy, np.zeros((), dy.dtype), config)
    widths = list(map(min, window.strides, window.size))
    shape = (*dy.shape[:2], *itertools.chain(*zip(tiles, widths)))
    own = jnp.zeros((), np.int32)
    for size, length in zip(window.size, np.multiply(tiles, widths)):
        own = own[..., None] * size + jnp.arange(length, dtype=np.int32)
    own, tile_axes = lax.broadcast(own.reshape(shape[2:]), shape[:2]), (0, 1, *range(2, len(shape), 2))

    def share(shift: tuple[int, ...]) -> Array:
        part = (..., *(slice(start, start + count) for start, count in zip(shift, tiles)))
        winner, given = (lax.broadcast_in_dim(a[part], shape, tile_axes) for a in (where, dy))
        return jnp.where(winner == own, widened(given), 0)

    return functools.reduce(lax.add, map(share, itertools.product(*shifts))).astype(dy.dtype)


def window_max(x: Array, window: Window) -> Array:
    """`max_plainly` and its gradient, each by the formulation that suits the window."""
    if 0 in (*x.shape, *window.output):
        return jnp.zeros(x.shape[:2] + window.output, x.dtype)
    maxima = functools.partial(_maxima, window)

    def vjp(arguments: Sequence[Array], wanted: tuple[int, ...], dy: Array) -> list[Array]:
        where = winners(arguments[0], maxima(*arguments), window)
        tiled = unfused(functools.partial(gradient_by_tile, window=window), where, dy)
        covered = tiled.reshape(*dy.shape[:2], *np.multiply(tiled.shape[2::2], tiled.shape[3::2]))
        return [lax.slice(covered, [0] * dy.ndim, arguments[0].shape)]

    return with_vjp(maxima, vjp, (0, 0))(x) if _unrolls(window) else maxima(x)


def winners(x: Array, y: Array, window: Window) -> Array:
    x, y = lax.stop_gradient((x, y))
    if _unrolls(window):
        return in_parts(functools.partial(winners_by_comparison, window=window), x, y, axis=1)
    plainly = functools.partial(winners_plainly, window=window)
    if is_symbolic(window.size) or sum(k > s for k, s in zip(window.kernel, window.strides)) < 2:
        return plainly(x)  # only windows that overlap share rows
    return lax.platform_dependent(x, cpu=functools.partial(winners_by_axis, window=window), default=plainly)


def _unrolls(window: Window) -> bool:
    if is_symbolic(window.size):
        return False
    entries = max(count * taps for count, taps in zip(window.output, window.kernel))
    return math.prod(window.kernel) <= MOST_UNROLLED_TAPS and entries <= _LARGEST_TABLE


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _maxima(window: Window, x: Array) -> Array:
    tiles = _unrolls(window) and window.kernel == window.strides and not np.any(window.reach)
    on_cpu = max_of_tiles if tiles else max_by_axis
    return lax.platform_dependent(
        x, cpu=lambda x: on_cpu(x, window), default=lambda x: max_plainly(x, window)
    )


@_maxima.defjvp
def _maxima_jvp(window: Window, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # reduce_window's own rule cannot dilate, and gives a NaN's gradient to another element.
    (x,), (dx,), y = primals, tangents, _maxima(window, *primals)
    where, wide = winners(x, y, window), widened(dx)  # one pixel may win many windows
    if is_symbolic(window.size):  # JAX refuses to flatten sizes such as (h - 2, w - 2)
        dy = jax.vmap(jax.vmap(lambda plane, i: plane[jnp.unravel_index(i, window.size)]))(wide, where)
    else:
        dy = jnp.take_along_axis(lax.collapse(wide, 2), lax.collapse(where, 2), 2, mode="promise_in_bounds")
    return y, dy.reshape(where.shape).astype(dx.dtype)
