"""Convolving (N, H, W, C) with few channels under a wide filter, four results of a row at a time.

The results of such a block read nearly the same pixels, so they share one patch. That makes fewer patches,
and a matrix product with four times the columns, in which some weights are zero. Strides must be 1.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_call, is_symbolic, with_gradients
from jaxonnx._kernels import MOST_UNROLLED_TAPS, Window, sliding_window
from jaxonnx._kernels.convolution.dense import Formulation
from jaxonnx._kernels.convolution.flat_planes import in_groups
from jaxonnx._kernels.convolution.footprints import unless_nan, within_footprints

_BLOCK = 4
_MOST_AT_ONCE = 2**22  # elements of patches
_MOST_CHANNELS, _MOST_WEIGHTS_OF_TAP, _KERNEL_SIZES = 16, 512, range(4, 12)
_MOST_FORWARD_STEPS = 2


def suits_blocks(w: Array, window: Window) -> bool:
    is_narrow = w.shape[1] <= _MOST_CHANNELS and len(w) * w.shape[1] <= _MOST_WEIGHTS_OF_TAP
    is_dense = window.rank == 2 and max(*window.strides, *window.dilations) == 1
    return is_narrow and is_dense and all(size in _KERNEL_SIZES for size in window.kernel)


def block_by_block(x: Array, w: Array, window: Window, usual: Formulation) -> Array:
    """The forward pass is the `usual` one if the image is large, or the sums are short enough to unroll."""
    padded = window.pad(x, 0, 1)
    valid = sliding_window(padded.shape[1:3], window.kernel)
    blocks = _Blocks(valid, 1 if is_symbolic(x.shape[0]) else len(x), w.shape[1])

    def read(x: Array, tap: Array) -> Array:
        corner = [0, *divmod(tap, valid.kernel[1]), 0]
        return lax.dynamic_slice(x, [*map(jnp.int32, corner)], (x.shape[0], *valid.output, x.shape[3]))

    def add_tap(tap: Array, y: Array, x: Array, w: Array) -> Array:
        return jnp.where(tap == 0, 0, y) + jnp.inner(read(x, tap), lax.collapse(w, 2)[:, :, tap])

    def set_tap(tap: Array, dw: Array, x: Array, dy: Array) -> Array:
        sums = jnp.einsum("nhwm,nhwc->mc", dy, read(x, tap))
        return lax.dynamic_update_index_in_dim(lax.collapse(dw, 2), sums, tap, 2).reshape(dw.shape)

    def result(x: Array, w: Array) -> Array:
        if (
            math.prod(w.shape[1:]) <= MOST_UNROLLED_TAPS
            or blocks.count > _MOST_FORWARD_STEPS * blocks.at_once
        ):
            return usual(x, w, valid)
        return unless_nan(blocks.result, add_tap, valid, x, w)

    def image_gradient(x: Array, w: Array, dy: Array) -> Array:
        return within_footprints(blocks.image_gradient, jnp.dot, dy, w, valid, 1)

    def filter_gradient(x: Array, w: Array, dy: Array) -> Array:
        return unless_nan(blocks.filter_gradient, set_tap, valid, x, dy)

    return with_gradients(result, image_gradient, filter_gradient)(padded, w)


class _Blocks:
    """The three products. Each takes a few columns of blocks at a time, so that patches stay in the cache."""

    def __init__(self, window: Window, images: int, channels: int) -> None:
        self.window, self.channels = window, channels
        self.span = _BLOCK + window.kernel[1] - 1  # the pixels of a row that a block reads
        self.depth = window.kernel[0] * self.span * channels
        needed = math.ceil(window.output[1] / _BLOCK)
        steps = math.ceil(images * window.output[0] * needed * self.depth / _MOST_AT_ONCE)
        self.at_once = math.ceil(needed / steps)
        self.count = math.ceil(needed / self.at_once) * self.at_once

    def result(self, x: Array, w: Array) -> Array:
        matrix = self._matrix(w)
        y = self._mapped(lambda spans: self._patches(spans) @ matrix, self._spans(x))
        return y.reshape(*y.shape[:2], self.count * _BLOCK, len(w))[:, :, : self.window.output[1]]

    def image_gradient(self, dy: Array, w: Array) -> Array:
        matrix, height = self._matrix(w), self.window.kernel[0]

        def add_rows(patches: Array) -> Array:
            rows = enumerate(jnp.unstack(in_groups(patches, height, 3), axis=3))
            return functools.reduce(lax.add, (_padded(row, 1, i, height - 1 - i) for i, row in rows))

        spans = self._mapped(lambda dy: in_call(add_rows, jnp.inner(dy, matrix)), self._in_blocks(dy))
        image = jnp.zeros_like(dy, shape=(dy.shape[0], *self.window.size, self.channels))
        return jax.vjp(self._spans, image)[1](spans)[0]

    def filter_gradient(self, x: Array, dy: Array) -> Array:
        operands = self._spans(x), self._in_blocks(dy)

        def add(total: Array, start: Array) -> Array:
            spans, cotangents = (self._part(operand, start) for operand in operands)
            return total + lax.collapse(self._patches(spans), 0, 3).T @ lax.collapse(cotangents, 0, 3)

        total = self._in_steps(add, jnp.zeros_like(x, shape=(self.depth, _BLOCK * dy.shape[3])))
        filters = jnp.zeros_like(x, shape=(dy.shape[3], self.channels, *self.window.kernel))
        return jax.vjp(self._matrix, filters)[1](total)[0]

    def _matrix(self, w: Array) -> Array:
        """(depth, a block's results): the filters, shifted for each result."""
        shifted = [_padded(w.transpose(2, 3, 1, 0), 1, i, _BLOCK - 1 - i) for i in range(_BLOCK)]
        return jnp.stack(shifted, 3).reshape(self.depth, -1)

    def _in_blocks(self, image: Array, count: int | None = None) -> Array:
        """(N, rows, blocks, a block's pixels and channels), with zeros to make up `count` blocks."""
        count, channels = count or self.count, image.shape[3]
        rows = _padded(lax.collapse(image, 2), 2, 0, (count * _BLOCK - image.shape[2]) * channels)
        return in_groups(rows, count, 2)

    def _spans(self, x: Array) -> Array:
        """(N, H, blocks, what a block reads of one row)."""
        reach = math.ceil(self.span / _BLOCK)
        blocks = self._in_blocks(x, self.count + reach - 1)
        widths = (min(self.span - i * _BLOCK, _BLOCK) * self.channels for i in range(reach))
        return jnp.concatenate([blocks[:, :, i : i + self.count, :n] for i, n in enumerate(widths)], 3)

    def _patches(self, spans: Array) -> Array:
        """(N, rows of results, blocks, depth). A stack would copy each row twice, and a gather is slow."""
        (height, _), rows = self.window.kernel, self.window.output[0]
        shape = (spans.shape[0], rows, spans.shape[2], height, spans.shape[3])

        def select(spans: Array) -> Array:
            views = (lax.broadcast_in_dim(spans[:, i : i + rows], shape, (0, 1, 2, 4)) for i in range(height))
            return lax.select_n(lax.broadcasted_iota(np.int32, shape, 3), *views)

        return lax.collapse(in_call(select, spans), 3)

    def _mapped(self, function: Callable[[Array], Array], x: Array) -> Array:
        def fill(y: Array, start: Array) -> Array:
            part = function(self._part(x, start))
            return lax.dynamic_update_slice_in_dim(y, part, start, 2, allow_negative_indices=False)

        return self._in_steps(fill, jnp.zeros_like(x, shape=jax.eval_shape(function, x).shape))

    def _part(self, x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, self.at_once, 2, allow_negative_indices=False)

    def _in_steps(self, update: Callable[[Array, Array], Array], blank: Array) -> Array:
        starts = jnp.arange(0, self.count, self.at_once, dtype=np.int32)
        return lax.scan(lambda total, start: (update(total, start), None), blank, starts)[0]


def _padded(x: Array, axis: int, before: int, after: int) -> Array:
    return lax.pad(
        x, np.zeros((), x.dtype), [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    )
