"""Convolving each channel with its own filter. On a CPU, XLA's own convolution takes 50 times as long."""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx.ops._fusion import unfused
from jaxonnx.ops._pull_back import with_gradients
from jaxonnx.ops._values import Array
from jaxonnx.ops._windows import MOST_UNROLLED_TAPS, Window


def depthwise(x: Array, w: Array, window: Window, channel_axis: int) -> Array:
    """`w` is (M, 1, *kernel). The channels of `x` divide M, and lie on axis 1 or on the last."""
    first_axis = 2 if channel_axis == 1 else 1

    def forward(x: Array, filters: Array) -> Array:
        return _shifted_sum(window.pad(x, 0, first_axis), filters, window, first_axis)

    def image_gradient(x: Array, filters: Array, dy: Array) -> Array:
        config = [(0, 0, 0)] * dy.ndim
        for axis, (pads, stride) in enumerate(zip(window.transposed_pads, window.strides), first_axis):
            config[axis] = (*pads, stride - 1)
        back = replace(window, strides=(1,) * window.rank, output=window.size)
        mirrored = jnp.flip(filters, range(window.rank))
        return _shifted_sum(lax.pad(dy, np.zeros((), dy.dtype), config), mirrored, back, first_axis)

    def filter_gradient(x: Array, filters: Array, dy: Array) -> Array:
        return _tap_products(window.pad(x, 0, first_axis), dy, window, first_axis)

    repeated = jnp.repeat(x, len(w) // x.shape[channel_axis], channel_axis)
    # Fused with its neighbours, a sum of so many shifts runs at about half the speed.
    sums = (functools.partial(unfused, part) for part in (forward, image_gradient))
    return with_gradients(*sums, filter_gradient)(repeated, jnp.moveaxis(w[:, 0], 0, -1))


def _channel_axis(window: Window, first_axis: int) -> int:
    return 1 if first_axis == 2 else window.rank + 1


def _span(x: Array, start: Array, count: int, stride: int, axis: int) -> Array:
    length = (count - 1) * stride + 1
    part = lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)
    return lax.slice_in_dim(part, 0, length, stride, axis)


def _shifted_sum(padded: Array, filters: Array, window: Window, first_axis: int) -> Array:
    """`filters` is (*kernel, C)."""

    def weighted(view: Array, weights: Array) -> Array:
        return view * lax.broadcast_in_dim(weights, view.shape, [_channel_axis(window, first_axis)])

    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        view, (offsets, weights) = padded, tap
        for axis, (count, stride) in enumerate(zip(window.output, window.strides)):
            view = _span(view, offsets[axis], count, stride, first_axis + axis)
        return total + weighted(view, weights), None

    views = (view for _, view in window.taps(padded, first_axis))
    rows = lax.collapse(filters, 0, -1)
    if math.prod(window.kernel) <= MOST_UNROLLED_TAPS:
        return functools.reduce(lax.add, map(weighted, views, jnp.unstack(rows)))
    offsets = (np.array(list(np.ndindex(window.kernel))) * window.dilations).astype(np.int32)
    return lax.scan(add_tap, jnp.zeros_like(next(views)), (offsets, rows), unroll=8)[0]


def _tap_products(padded: Array, dy: Array, window: Window, first_axis: int) -> Array:
    """The sum of `dy` times what each tap reads: (*kernel, C).

    It adds up row by row, because XLA is slow to sum a product over several axes.
    """

    def add_row(totals: list[Array], row: Array) -> tuple[list[Array], None]:
        views = [_span(padded, row * window.strides[0], window.kernel[0], window.dilations[0], first_axis)]
        for axis in range(1, window.rank):
            views = [
                window.shifted(v, axis, tap, first_axis) for v in views for tap in range(window.kernel[axis])
            ]
        dy_row = _span(dy, row, 1, 1, first_axis)
        return [total + view * dy_row for total, view in zip(totals, views)], None

    shape = (*dy.shape[:first_axis], window.kernel[0], *dy.shape[first_axis + 1 :])
    zeros = [jnp.zeros_like(dy, shape=shape)] * math.prod(window.kernel[1:])
    totals, _ = lax.scan(add_row, zeros, jnp.arange(window.output[0]))
    kept = (first_axis, _channel_axis(window, first_axis))
    sums = [jnp.einsum(total, range(dy.ndim), kept) for total in totals]
    return jnp.stack(sums, 1).reshape(*window.kernel, -1)
