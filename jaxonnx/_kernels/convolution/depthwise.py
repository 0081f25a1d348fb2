"""Convolving each channel with its own filter. On a CPU, `convolve_plainly` takes 50 times as long."""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, Tensor, in_call, with_gradients
from jaxonnx._kernels import MOST_UNROLLED_TAPS, Window
from jaxonnx._kernels.convolution.footprints import Product, spread_out, within_footprints


def channel_by_channel(x: Array, w: Array, window: Window, group: int, channel_axis: int) -> Array:
    """For narrow groups and large blurs: the sum of one depthwise convolution for each channel of a group."""
    grouped = x.reshape(*x.shape[:channel_axis], group, w.shape[1], *x.shape[channel_axis + 1 :])
    images = enumerate(jnp.unstack(grouped, axis=channel_axis + 1))
    return functools.reduce(lax.add, (_depthwise(one, w[:, c], window, channel_axis) for c, one in images))


def _depthwise(x: Array, w: Array, window: Window, channel_axis: int) -> Array:
    """`w` is (M, *kernel). The channels of `x` divide M.

    XLA may fuse the padding with what made the image, but not the sum, which would run at half the speed.
    With strides of 1, the result and the image gradient use the same loop, so XLA compiles it once.
    """
    first_axis = 2 if channel_axis == 1 else 1

    def weighted(image: Array, weights: Array) -> Array:
        return lax.mul(image, lax.broadcast_in_dim(weights, image.shape, [channel_axis]))

    def slide(padded: Array, w: Array, window: Window) -> Array:
        loop = functools.partial(_shifted_sum, window=window, first_axis=first_axis, weighted=weighted)
        return in_call(loop, padded, lax.collapse(w, 1).T)

    def forward(x: Array, w: Array) -> Array:
        return slide(window.pad(x, 0, first_axis), w, window)

    def mirrored_sum(dy: Array, w: Array) -> Array:
        back = replace(window, strides=(1,) * window.rank, output=window.size)
        return slide(spread_out(dy, window, first_axis), jnp.flip(w, range(1, w.ndim)), back)

    def image_gradient(x: Array, w: Array, dy: Array) -> Array:
        return within_footprints(mirrored_sum, weighted, dy, w, window, first_axis)

    def filter_gradient(x: Array, w: Array, dy: Array) -> Array:
        return _tap_products(window.pad(x, 0, first_axis), dy, window, first_axis, channel_axis)

    repeated = jnp.repeat(x, len(w) // x.shape[channel_axis], channel_axis)
    return with_gradients(forward, image_gradient, filter_gradient)(repeated, w)


def _span(x: Array, start: Array, count: int, stride: int, axis: int) -> Array:
    part = lax.dynamic_slice_in_dim(x, start, (count - 1) * stride + 1, axis, allow_negative_indices=False)
    return lax.slice_in_dim(part, 0, None, stride, axis)


def _shifted_sum(padded: Array, rows: Array, window: Window, first_axis: int, weighted: Product) -> Array:
    """`rows` is (taps, C)."""

    def add_tap(total: Array, tap: tuple[Tensor, Array]) -> tuple[Array, None]:
        view, (offsets, weights) = padded, tap
        for axis, (count, stride) in enumerate(zip(window.output, window.strides)):
            view = _span(view, offsets[axis], count, stride, first_axis + axis)
        return total + weighted(view, weights), None

    views = (view for _, view in window.taps(padded, first_axis))
    if len(rows) <= MOST_UNROLLED_TAPS:
        return functools.reduce(lax.add, map(weighted, views, jnp.unstack(rows)))
    return lax.scan(add_tap, jnp.zeros_like(next(views)), (window.tap_offsets(), rows), unroll=8)[0]


def _tap_products(padded: Array, dy: Array, window: Window, first_axis: int, channel_axis: int) -> Array:
    """The sum of `dy` times what each tap reads, row by row, since XLA is slow to sum over several axes."""

    def add_row(total: Array, padded: Array, dy: Array, row: Array, corner: Array) -> Array:
        view = _span(padded, row * window.strides[0], window.kernel[0], window.dilations[0], first_axis)
        for axis in range(1, window.rank):
            view = _span(view, corner[axis], window.output[axis], window.strides[axis], first_axis + axis)
        return total + view * _span(dy, row, 1, 1, first_axis)

    def of_columns(corners: Tensor) -> Array:
        """For the columns of the kernel that begin at `corners`: (columns, C, kernel[0])."""

        def add_rows(row: Array, totals: list[Array]) -> list[Array]:  # in calls, which XLA compiles once
            return [in_call(add_row, total, padded, dy, row, at) for total, at in zip(totals, corners)]

        totals = lax.fori_loop(0, window.output[0], add_rows, [blank] * len(corners))
        return jnp.stack([jnp.einsum(total, range(dy.ndim), (channel_axis, first_axis)) for total in totals])

    blank = jnp.zeros_like(dy, shape=(*dy.shape[:first_axis], window.kernel[0], *dy.shape[first_axis + 1 :]))
    corners = window.tap_offsets()[: math.prod(window.kernel[1:])]
    unrolls = math.prod(window.kernel) <= MOST_UNROLLED_TAPS
    sums = of_columns(corners) if unrolls else lax.map(lambda at: of_columns(at[None])[0], corners)
    return jnp.moveaxis(sums, 0, -1).reshape(dy.shape[channel_axis], *window.kernel)
