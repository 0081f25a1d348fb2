"""Convolving (N, C, *spatial) on a CPU in one loop, where each result is a sum of few products."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_call, with_gradients, with_others_fixed
from jaxonnx._kernels import Window
from jaxonnx._kernels.convolution import bands, blocks, dense
from jaxonnx._kernels.convolution.flat_planes import FlatPlanes, in_groups, resized

MOST_PRODUCTS = 72  # eight channels under 3x3
_SUMS_AT_ONCE = 9


def along_planes(x: Array, w: Array, window: Window, group: int) -> Array:
    """1.5 to 3 times faster than the same sum row by row, or than the library."""
    forward = functools.partial(_sum, window=window, group=group)
    if group == 1:
        return with_gradients(forward, *(functools.partial(_gradient_by_shifts, i, window) for i in (0, 1)))(
            x, w
        )
    image_gradient = functools.partial(bands.image_gradient, window=window, group=group, forward=_sum)
    filter_gradient = _depthwise_filter_gradient if w.shape[:2] == (group, 1) else bands.filter_gradient
    filter_gradient = functools.partial(filter_gradient, window=window, group=group)
    return with_gradients(forward, image_gradient, filter_gradient)(x, w)


def _gradient_by_shifts(position: int, window: Window, x: Array, w: Array, dy: Array) -> Array:
    """One group's patches are made at once, which on small images is 1.7 times faster than in bands."""

    def by_shifts(x: Array, w: Array) -> Array:
        operands = jnp.moveaxis(x, 1, -1), w, window
        suits = blocks.suits_blocks(w, window)
        y = blocks.block_by_block(*operands, dense.by_shifts) if suits else dense.by_shifts(*operands)
        return jnp.moveaxis(y, -1, 1)

    return jax.vjp(with_others_fixed(by_shifts, (x, w), [position]), (x, w)[position])[1](dy)[0]


def _sum(x: Array, w: Array, window: Window, group: int) -> Array:
    flat, taps, columns = FlatPlanes(window), math.prod(window.kernel), math.prod(window.kernel[1:])
    channels, pixels = w.shape[1], window.output[0] * flat.row
    shape = (x.shape[0], group, len(w) // group, pixels)

    def loop(source: Array, w: Array) -> Array:
        planes, weights = jnp.unstack(source, axis=2), jnp.unstack(w, axis=2)

        def product(channel: int, tap: int, inside: Array, zeros: Array) -> Array:
            phase, start = flat.starts[tap].tolist()
            view = lax.slice_in_dim(planes[channel * flat.phases + phase], start, start + pixels, axis=2)
            weight = lax.broadcast_in_dim(weights[channel * taps + tap], shape, (1, 2))
            return lax.mul(lax.broadcast_in_dim(lax.select(inside, view, zeros), shape, (0, 1, 3)), weight)

        def of_column(column: int) -> Array:
            """The taps in a column of the kernel share one mask. Columns sum independently of each other."""
            inside = lax.broadcast(flat.inside(flat.shifts[column], pixels), shape[:2])
            zeros, its_taps = jnp.zeros_like(source, shape=inside.shape), range(column, taps, columns)
            products = (product(c, tap, inside, zeros) for c in range(channels) for tap in its_taps)
            return functools.reduce(lax.add, products)

        return functools.reduce(lax.add, map(of_column, range(columns)))

    y = in_call(loop, in_groups(flat.of(x), group, 1), w.reshape(*shape[1:3], -1))
    return flat.to_image(lax.collapse(y, 1, 3))


def _depthwise_filter_gradient(x: Array, w: Array, dy: Array, window: Window, group: int) -> Array:
    """For strides of 1. One pass over a flat plane makes several taps' sums."""
    flat = FlatPlanes(window)
    source, dy = flat.of(x), lax.collapse(resized(dy, (window.output[0], *flat.grid[1:])), 2)

    def sums(taps: range, source: Array, dy: Array) -> list[Array]:
        def product(tap: int) -> Array:
            view = lax.slice_in_dim(source, start := int(flat.starts[tap, 1]), start + dy.shape[2], axis=2)
            return jnp.where(flat.inside(flat.shifts[tap], dy.shape[2])[None, None], view, 0) * dy

        zeros = [np.zeros((), dy.dtype)] * len(taps)
        return lax.reduce([*map(product, taps)], zeros, lambda a, b: [*map(lax.add, a, b)], [2])

    taps = range(len(flat.starts))
    some = (functools.partial(sums, taps[i : i + _SUMS_AT_ONCE]) for i in taps[::_SUMS_AT_ONCE])
    return jnp.stack([total for f in some for total in in_call(f, source, dy)], 2).sum(0).reshape(w.shape)
