"""Convolving each channel with its own filter. On a CPU, `convolve_plainly` takes 50 times as long."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, unfused, with_gradients
from jaxonnx._kernels import MOST_UNROLLED_TAPS, Window
from jaxonnx._kernels.convolution.stamps import tap_by_tap, within_stamps


def channel_by_channel(x: Array, w: Array, window: Window, group: int, channel_axis: int) -> Array:
    """For narrow groups and large blurs: the sum of one depthwise convolution for each channel of a group."""
    grouped = x.reshape(*x.shape[:channel_axis], group, w.shape[1], *x.shape[channel_axis + 1 :])
    images = enumerate(jnp.unstack(grouped, axis=channel_axis + 1))
    return functools.reduce(lax.add, (_depthwise(one, w[:, c], window, channel_axis) for c, one in images))


def _depthwise(x: Array, w: Array, window: Window, channel_axis: int) -> Array:
    """`w` is (M, *kernel). The channels of `x` divide M, and lie on axis 1 or on the last."""
    first_axis = 2 if channel_axis == 1 else 1

    def forward(x: Array, filters: Array) -> Array:
        return _shifted_sum(window.pad(x, 0, first_axis), filters, window, first_axis)

    def mirrored_sum(dy: Array, filters: Array) -> Array:
        config = [(0, 0, 0)] * dy.ndim
        for axis, (pads, stride) in enumerate(zip(window.transposed_pads, window.strides), first_axis):
            config[axis] = (*pads, stride - 1)
        back = replace(window, strides=(1,) * window.rank, output=window.size)
        mirrored = jnp.flip(filters, range(window.rank))
        return _shifted_sum(lax.pad(dy, np.zeros((), dy.dtype), config), mirrored, back, first_axis)

    def image_gradient(x: Array, filters: Array, dy: Array) -> Array:
        through_tap = functools.partial(_weighted, channel_axis=channel_axis)
        plain = functools.partial(tap_by_tap, window=window, first_axis=first_axis, through_tap=through_tap)
        return within_stamps(mirrored_sum, plain, dy, filters, pads_filters=False)

    def filter_gradient(x: Array, filters: Array, dy: Array) -> Array:
        return _tap_products(window.pad(x, 0, first_axis), dy, window, first_axis)

    repeated = jnp.repeat(x, len(w) // x.shape[channel_axis], channel_axis)
    # Fused with its neighbours, a sum of so many shifts runs at about half the speed. The image gradient
    # is in a branch already.
    convolve = with_gradients(functools.partial(unfused, forward), image_gradient, filter_gradient)
    return convolve(repeated, jnp.moveaxis(w, 0, -1))


def _weighted(image: Array, weights: Array, channel_axis: int) -> Array:
    return image * lax.broadcast_in_dim(weights, image.shape, [channel_axis])


def _channel_axis(window: Window, first_axis: int) -> int:
    return 1 if first_axis == 2 else window.rank + 1


def _span(x: Array, start: Array | int, count: int, stride: int, axis: int) -> Array:
    length = (count - 1) * stride + 1
    if isinstance(start, int):
        return lax.slice_in_dim(x, start, start + length, stride, axis)
    part = lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)
    return lax.slice_in_dim(part, 0, length, stride, axis)


def _shifted_sum(padded: Array, filters: Array, window: Window, first_axis: int) -> Array:
    """`filters` is (*kernel, C)."""
    weighted = functools.partial(_weighted, channel_axis=_channel_axis(window, first_axis))

    def add_tap(total: Array, tap: tuple[Tensor, Array]) -> tuple[Array, None]:
        view, (offsets, weights) = padded, tap
        for axis, (count, stride) in enumerate(zip(window.output, window.strides)):
            view = _span(view, offsets[axis], count, stride, first_axis + axis)
        return total + weighted(view, weights), None

    views = (view for _, view in window.taps(padded, first_axis))
    rows = lax.collapse(filters, 0, -1)
    if math.prod(window.kernel) <= MOST_UNROLLED_TAPS:
        return functools.reduce(lax.add, map(weighted, views, jnp.unstack(rows)))
    return lax.scan(add_tap, jnp.zeros_like(next(views)), (window.tap_offsets(), rows), unroll=8)[0]


def _tap_products(padded: Array, dy: Array, window: Window, first_axis: int) -> Array:
    """The sum of `dy` times what each tap reads: (*kernel, C).

    It adds up row by row, because XLA is slow to sum a product over several axes.
    """

    def of_columns(corners: Sequence[Any]) -> Array:
        """For the columns of the kernel that begin at `corners`: (columns, kernel[0], C)."""

        def add_row(totals: list[Array], row: Array) -> tuple[list[Array], None]:
            rows = _span(padded, row * window.strides[0], window.kernel[0], window.dilations[0], first_axis)
            views = [rows] * len(corners)
            for axis in range(1, window.rank):
                reads = window.output[axis], window.strides[axis], first_axis + axis
                views = [_span(view, corner[axis], *reads) for view, corner in zip(views, corners)]
            dy_row = _span(dy, row, 1, 1, first_axis)
            return [total + view * dy_row for total, view in zip(totals, views)], None

        shape = (*dy.shape[:first_axis], window.kernel[0], *dy.shape[first_axis + 1 :])
        zeros = [jnp.zeros_like(dy, shape=shape)] * len(corners)
        totals, _ = lax.scan(add_row, zeros, jnp.arange(window.output[0]))
        kept = (first_axis, _channel_axis(window, first_axis))
        return jnp.stack([jnp.einsum(total, range(dy.ndim), kept) for total in totals])

    corners = window.tap_offsets()[: math.prod(window.kernel[1:])]
    if math.prod(window.kernel) <= MOST_UNROLLED_TAPS:
        sums = of_columns(corners.tolist())
    else:
        sums = lax.map(lambda corner: of_columns([corner])[0], corners)
    return sums.swapaxes(0, 1).reshape(*window.kernel, dy.shape[_channel_axis(window, first_axis)])
