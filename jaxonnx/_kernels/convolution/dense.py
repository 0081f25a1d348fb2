"""Tuned formulations for a CPU, on (N, *spatial, C). Gains are over `convolve_plainly`, with AVX-512."""

import functools
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, unfused, with_gradients
from jaxonnx._kernels import Window, sliding_window
from jaxonnx._kernels.convolution.stamps import tap_by_tap, within_stamps

Formulation = Callable[[Array, Array, Window], Array]
FEW_CHANNELS = 4
# With more taps on a volume's first axis, one gather makes a shorter program than a slice for each.
_MOST_SLICES = 8


def by_patches(x: Array, w: Array, window: Window) -> Array:
    """One matrix product of patches, with no transposing of the filters at each call: 1.6 times faster."""
    patches = jnp.stack(_views(x, window, 1), -1).reshape(-1, w.size // len(w))
    y = lax.dot_general(patches, lax.collapse(w, 1), (((1,), (1,)), ((), ())))
    return y.reshape(x.shape[0], *window.output, len(w))


def by_shifts(x: Array, w: Array, window: Window) -> Array:
    """For few channels, one fused loop is 3 to 6 times faster than setting up a matrix product."""

    def planes_of(x: Array) -> list[Array]:
        return [view for channel in jnp.unstack(x, axis=-1) for view in _views(channel, window, 1)]

    def forward(x: Array, rows: Array) -> Array:
        terms = zip(planes_of(x), jnp.unstack(rows))
        return functools.reduce(
            lax.add, (plane[..., None] * lax.broadcast(row, plane.shape) for plane, row in terms)
        )

    def image_gradient(x: Array, rows: Array, dy: Array) -> Array:
        planes = (rows @ lax.collapse(dy, 0, -1).T).reshape(len(rows), *dy.shape[:-1])
        return jax.vjp(planes_of, x)[1](list(jnp.unstack(planes)))[0]

    def filter_gradient(x: Array, rows: Array, dy: Array) -> Array:
        return lax.collapse(jnp.stack(planes_of(x)), 1) @ lax.collapse(dy, 0, -1)

    parts = (functools.partial(unfused, part) for part in (forward, image_gradient, filter_gradient))
    return with_gradients(*parts)(x, lax.collapse(w, 1).T)


def by_library(x: Array, w: Array, window: Window) -> Array:
    """XLA's convolution, with both gradients in the one layout that stays fast inside a loop or branch."""

    def forward(x: Array, filters: Array) -> Array:
        return _correlate(x, filters, window.strides, window.pads, None, window.dilations)

    def image_gradient(x: Array, filters: Array, dy: Array) -> Array:
        is_uneven = bool(np.mod(window.kernel, window.strides).any())
        # The library would work on the zeros between strides too, and is slow to make few channels.
        repays = x.shape[-1] <= FEW_CHANNELS or not is_uneven
        tiles = repays and 1 < max(window.strides) <= max(window.kernel) and max(window.dilations) == 1
        fast = functools.partial(_back_over_tiles if tiles else _back_by_library, window=window)
        plain = functools.partial(tap_by_tap, window=window, first_axis=1, through_tap=jnp.inner)
        return within_stamps(fast, plain, dy, filters, pads_filters=tiles and is_uneven)

    def filter_gradient(x: Array, filters: Array, dy: Array) -> Array:
        sums = _correlate(
            x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -2), window.dilations, window.reach, None, window.strides
        )
        return jnp.moveaxis(sums, 0, -2)[tuple(map(slice, window.kernel))]

    return with_gradients(forward, image_gradient, filter_gradient)(x, jnp.moveaxis(w, (0, 1), (-1, -2)))


def _back_by_library(dy: Array, filters: Array, window: Window) -> Array:
    """The image gradient: the mirrored filters run over `dy`, spread out by the strides."""
    mirrored = jnp.flip(filters, range(window.rank)).swapaxes(-1, -2)
    ones = (1,) * window.rank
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
    """The library has two axes, so a third joins the batch, and its taps the channels: 5 times faster."""
    first, rest = (Window(*(field[part] for field in astuple(window))) for part in (slice(1), slice(1, None)))
    if window.kernel[0] <= _MOST_SLICES:
        slices = jnp.concatenate(_views(x, first, 1), -1)
    else:
        positions = (first.positions(0) + first.pads[0][0]).astype(np.int32)
        taps = first.pad(x, 0, 1).at[:, positions].get(mode="promise_in_bounds")
        slices = lax.collapse(jnp.moveaxis(taps, 2, -2), -2)
    y = inner(lax.collapse(slices, 0, 2), lax.collapse(w.swapaxes(1, 2), 1, 3), rest)
    return y.reshape(x.shape[0], *window.output, len(w))


def group_by_group(inner: Formulation, x: Array, w: Array, window: Window, group: int) -> Array:
    """A loop over the groups: 1.6 times faster, and 17 times with the gradients, which no library serves."""
    images = jnp.moveaxis(x.reshape(*x.shape[:-1], group, -1), -2, 0)
    y = lax.map(lambda pair: inner(pair[0], pair[1], window), (images, w.reshape(group, -1, *w.shape[1:])))
    return lax.collapse(jnp.moveaxis(y, 0, -2), -2)


def _views(x: Array, window: Window, first_axis: int) -> list[Array]:
    return [view for _, view in window.taps(window.pad(x, 0, first_axis), first_axis)]
