"""Tuned formulations for a CPU, on (N, *spatial, C). Gains are over `convolve_plainly`, with AVX-512.

"The library" is the convolution routine that XLA calls on a CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_call, with_gradients
from jaxonnx._kernels import Window, sliding_window, times_transposed
from jaxonnx._kernels.convolution import filter_sums, strips
from jaxonnx._kernels.convolution.footprints import within_footprints

Formulation = Callable[[Array, Array, Window], Array]
FEW_CHANNELS = 4
# With more taps on a volume's first axis, one gather makes a shorter program than a slice for each.
_MOST_SLICES = 8


def by_patches(x: Array, w: Array, window: Window) -> Array:
    """One matrix product of patches, with no transposing of the filters at each call: 1.6 times faster."""
    patches = window.stacked_taps(window.pad(x, 0, 1), 1, last=True).reshape(-1, w.size // len(w))
    return times_transposed(patches, lax.collapse(w, 1)).reshape(x.shape[0], *window.output, len(w))


def by_shifts(x: Array, w: Array, window: Window) -> Array:
    """For few channels, one fused loop is 3 to 6 times faster than setting up a matrix product."""

    def forward(planes: Array, rows: Array) -> Array:
        shape, axes = (planes.shape[0], *window.output, len(w)), range(window.rank + 1)
        views = (view for _, tap in window.taps(planes) for view in jnp.unstack(tap, axis=1))
        images = (lax.broadcast_in_dim(view, shape, axes) for view in views)
        weights = (lax.broadcast(row, shape[:-1]) for row in jnp.unstack(rows))
        return functools.reduce(lax.add, map(lax.mul, images, weights))

    def patches(planes: Array) -> Array:
        taps = window.stacked_taps(planes.swapaxes(0, 1), 2, last=False)
        return lax.collapse(lax.collapse(taps, 0, window.rank + 1), 1)

    def image_gradient(planes: Array, rows: Array, dy: Array) -> Array:
        return jax.vjp(patches, planes)[1](rows @ lax.collapse(dy, 0, -1).T)[0]

    def filter_gradient(planes: Array, rows: Array, dy: Array) -> Array:
        return patches(planes) @ lax.collapse(dy, 0, -1)

    parts = (functools.partial(in_call, part) for part in (forward, image_gradient, filter_gradient))
    return with_gradients(*parts)(window.pad(jnp.moveaxis(x, -1, 1), 0), lax.collapse(_taps_first(w), 0, -1))


def by_library(x: Array, w: Array, window: Window) -> Array:
    """XLA's convolution, with both gradients in the one layout that stays fast inside a loop or branch."""

    def forward(x: Array, w: Array) -> Array:
        return _on_all_cores(x, _taps_first(w), window)

    def image_gradient(x: Array, w: Array, dy: Array) -> Array:
        # The library would work on the zeros between strides too, and is slow to make few channels.
        repays = x.shape[-1] <= FEW_CHANNELS or not np.mod(window.kernel, window.strides).any()
        tiles = repays and 1 < max(window.strides) <= max(window.kernel) and max(window.dilations) == 1
        back = _back_over_tiles if tiles else _back_by_library
        return within_footprints(lambda dy, w: back(dy, _taps_first(w), window), jnp.dot, dy, w, window, 1)

    def filter_gradient(x: Array, w: Array, dy: Array) -> Array:
        if (steps := filter_sums.step_count(x, w, window)) > 1:
            return filter_sums.step_by_step(x, dy, window, steps)
        image, filters = x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -2)
        sums = _correlate(image, filters, window.dilations, window.reach, None, window.strides)
        return jnp.moveaxis(sums, -1, 0)[(..., *map(slice, window.kernel))]

    return with_gradients(forward, image_gradient, filter_gradient)(x, w)


def _taps_first(w: Array) -> Array:
    return jnp.moveaxis(w, (0, 1), (-1, -2))


def _on_all_cores(x: Array, filters: Array, window: Window) -> Array:
    def slide(x: Array, window: Window) -> Array:
        return _correlate(x, filters, window.strides, window.pads, None, window.dilations)

    count = strips.strip_count(x.shape[0], filters.shape[-2], filters.shape[-1], window)
    return strips.side_by_side(slide, x, window, count) if count > 1 else slide(x, window)


def _back_by_library(dy: Array, filters: Array, window: Window) -> Array:
    """The image gradient: the mirrored filters run over `dy`, spread out by the strides."""
    mirrored = jnp.flip(filters, range(window.rank)).swapaxes(-1, -2)
    ones = (1,) * window.rank
    if window.strides == ones:
        return _on_all_cores(dy, mirrored, window.transposed)
    return _correlate(dy, mirrored, ones, window.transposed_pads, window.strides, window.dilations)


def _back_over_tiles(dy: Array, filters: Array, window: Window) -> Array:
    """A strided image gradient as one of stride 1, on tiles whose pixels are channels: 1.4 times faster."""
    kernel = tuple(-(-k // s) for k, s in zip(window.kernel, window.strides))
    size = tuple(n + k - 1 for n, k in zip(window.output, kernel))

    def tiled(x: Array, counts: tuple[int, ...], starts: list[int]) -> Array:
        axes = list(zip(counts, window.strides, starts, x.shape[1:-1]))
        pads = [(start, count * stride - n - start, 0) for count, stride, start, n in axes]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
        x = x.reshape(x.shape[0], *(n for axis in axes for n in axis[:2]), x.shape[-1])
        x = jnp.moveaxis(x, range(1, 2 * window.rank, 2), range(1, window.rank + 1))
        return lax.collapse(x, window.rank + 1)

    tiled_filters = jnp.moveaxis(tiled(jnp.moveaxis(filters, -1, 0), kernel, [0] * window.rank), 0, -1)
    tiles = _back_by_library(dy, tiled_filters, sliding_window(size, kernel))
    image = jnp.zeros_like(tiles, shape=(dy.shape[0], *window.size, filters.shape[-2]))
    return jax.vjp(lambda x: tiled(x, size, [lo for lo, _ in window.pads]), image)[1](tiles)[0]


def _correlate(x: Array, filters: Array, strides: Any, pads: Any, gaps: Any, dilations: Any) -> Array:
    """With filters of (*kernel, C, M). In a loop or branch, any other layout runs 20 times slower."""
    rank = x.ndim - 2
    image = (0, rank + 1, *range(1, rank + 1))
    axes = lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
    return lax.conv_general_dilated(x, filters, strides, pads, gaps, dilations, axes)


def slice_by_slice(inner: Formulation, x: Array, w: Array, window: Window) -> Array:
    """A volume as a batch of images, with the first axis's taps as more channels: 5 times faster."""
    first, rest = window.on_axes(slice(1)), window.on_axes(slice(1, None))
    if window.kernel[0] <= _MOST_SLICES:
        slices = jnp.concatenate([view for _, view in first.taps(first.pad(x, 0, 1), 1)], -1)
    else:
        positions = (first.positions(0) + first.pads[0][0]).astype(np.int32)
        taps = first.pad(x, 0, 1).at[:, positions].get(mode="promise_in_bounds")
        slices = lax.collapse(jnp.moveaxis(taps, 2, -2), -2)
    y = inner(lax.collapse(slices, 0, 2), lax.collapse(w.swapaxes(1, 2), 1, 3), rest)
    return y.reshape(x.shape[0], *window.output, len(w))


def group_by_group(inner: Formulation, x: Array, w: Array, window: Window, group: int) -> Array:
    """A loop over the groups: 1.6 times faster, and 17 times with the gradients, which the library lacks."""
    images = jnp.moveaxis(x.reshape(*x.shape[:-1], group, -1), -2, 0)
    y = lax.map(lambda pair: inner(pair[0], pair[1], window), (images, w.reshape(group, -1, *w.shape[1:])))
    return lax.collapse(jnp.moveaxis(y, 0, -2), -2)
