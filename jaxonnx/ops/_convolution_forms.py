"""The formulation of a convolution that a CPU runs fastest, by the kind of shape.

But for depthwise ones, they work on (N, *spatial, C). Filters stay as ONNX has them, (M, C / group, *kernel).
"""

import functools
import math
from dataclasses import astuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx.ops._depthwise import depthwise
from jaxonnx.ops._fusion import unfused
from jaxonnx.ops._pull_back import with_gradients
from jaxonnx.ops._values import Array
from jaxonnx.ops._windows import MOST_UNROLLED_TAPS, Window, sliding_window

_FEW_CHANNELS = 4


def for_cpu(x: Array, w: Array, window: Window, group: int, channel_axis: int) -> Array:
    """The channels of `x`, and of the result, lie on `channel_axis`: 1 or the last."""
    width = w.shape[1]
    is_large_filter = len(w) <= _FEW_CHANNELS and math.prod(w.shape[1:]) > MOST_UNROLLED_TAPS  # a blur, say
    if width <= _FEW_CHANNELS and (group > 1 or is_large_filter):
        grouped = x.reshape(*x.shape[:channel_axis], group, width, *x.shape[channel_axis + 1 :])
        images = jnp.unstack(grouped, axis=channel_axis + 1)
        parts = (depthwise(image, w[:, c, None], window, channel_axis) for c, image in enumerate(images))
        return functools.reduce(lax.add, parts)
    x = jnp.moveaxis(x, channel_axis, -1)
    y = _dense(x, w, window) if group == 1 else _group_by_group(x, w, window, group)
    return jnp.moveaxis(y, -1, channel_axis)


def _group_by_group(x: Array, w: Array, window: Window, group: int) -> Array:
    images = jnp.moveaxis(x.reshape(*x.shape[:-1], group, -1), -2, 0)
    y = lax.map(lambda pair: _dense(pair[0], pair[1], window), (images, w.reshape(group, -1, *w.shape[1:])))
    return lax.collapse(jnp.moveaxis(y, 0, -2), -2)


def _dense(x: Array, w: Array, window: Window) -> Array:
    taps, positions = math.prod(window.kernel), len(x) * math.prod(window.output)
    if taps > 1 and taps * w.shape[1] <= MOST_UNROLLED_TAPS:
        return _by_shifts(x, w, window)
    # XLA transposes the filters on every call. Where they are the larger part, rearrange the image instead.
    if taps == 1 or (taps <= MOST_UNROLLED_TAPS and positions <= 2 * len(w)):
        return _by_patches(x, w, window)
    return _by_library(x, w, window) if window.rank <= 2 else _slice_by_slice(x, w, window)


def _slice_by_slice(x: Array, w: Array, window: Window) -> Array:
    """The tuned library has only two axes, so the first one joins the batch, and its taps the channels."""
    first, rest = (Window(*(field[part] for field in astuple(window))) for part in (slice(1), slice(1, None)))
    slices = lax.collapse(jnp.concatenate(_views(x, first, 1), -1), 0, 2)
    y = _dense(slices, lax.collapse(w.swapaxes(1, 2), 1, 3), rest)
    return y.reshape(len(x), *window.output, len(w))


def _over_tiles(x: Array, filters: Array, window: Window) -> Array:
    """A strided convolution as one of stride 1, over tiles whose pixels become channels."""
    kernel = tuple(-(-k // s) for k, s in zip(window.kernel, window.strides))
    size = tuple(n + k - 1 for n, k in zip(window.output, kernel))

    def tiled(x: Array, counts: tuple[int, ...], starts: list[int]) -> Array:
        axes = list(zip(counts, window.strides, starts, x.shape[1:-1]))
        pads = [(start, count * stride - n - start, 0) for count, stride, start, n in axes]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
        x = x.reshape(len(x), *(n for axis in axes for n in axis[:2]), x.shape[-1])
        x = jnp.moveaxis(x, range(1, 2 * window.rank, 2), range(1, window.rank + 1))
        return lax.collapse(x, window.rank + 1)

    w = jnp.moveaxis(tiled(jnp.moveaxis(filters, -1, 0), kernel, [0] * window.rank), -1, 1)
    return _by_library(tiled(x, size, [lo for lo, _ in window.pads]), w, sliding_window(size, kernel))


def _by_library(x: Array, w: Array, window: Window) -> Array:
    """XLA's convolution, and both its gradients, in the one layout for which it calls a tuned library.

    It converts other layouts itself, but not inside a branch or loop, where they run 20 times slower.
    """
    rank = window.rank
    image = (0, rank + 1, *range(1, rank + 1))
    axes = lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
    correlate = functools.partial(lax.conv_general_dilated, dimension_numbers=axes)

    def forward(x: Array, filters: Array) -> Array:
        return correlate(x, filters, window.strides, window.pads, None, window.dilations)

    def image_gradient(x: Array, filters: Array, dy: Array) -> Array:
        repays = x.shape[-1] <= _FEW_CHANNELS or not np.mod(window.kernel, window.strides).any()
        if repays and max(window.strides) > 1 and max(window.dilations) == 1:
            # The library would work on the zeros between strides too, and is slow to make few channels.
            return jax.vjp(lambda x: _over_tiles(x, filters, window), x)[1](dy)[0]
        mirrored = jnp.flip(filters, range(rank)).swapaxes(-1, -2)
        return correlate(dy, mirrored, (1,) * rank, window.transposed_pads, window.strides, window.dilations)

    def filter_gradient(x: Array, filters: Array, dy: Array) -> Array:
        sums = correlate(
            x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -2), window.dilations, window.reach, None, window.strides
        )
        return jnp.moveaxis(sums, 0, -2)[tuple(map(slice, window.kernel))]

    return with_gradients(forward, image_gradient, filter_gradient)(x, jnp.moveaxis(w, (0, 1), (-1, -2)))


def _views(x: Array, window: Window, first_axis: int) -> list[Array]:
    return [view for _, view in window.taps(window.pad(x, 0, first_axis), first_axis)]


def _by_patches(x: Array, w: Array, window: Window) -> Array:
    """One matrix product, whose rows are patches in the order of the filters."""
    patches = jnp.stack(_views(x, window, 1), -1).reshape(-1, w[0].size)
    y = lax.dot_general(patches, lax.collapse(w, 1), (((1,), (1,)), ((), ())))
    return y.reshape(len(x), *window.output, len(w))


def _by_shifts(x: Array, w: Array, window: Window) -> Array:
    """For few channels, one fused loop beats setting up a matrix product. The gradients are such products."""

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
