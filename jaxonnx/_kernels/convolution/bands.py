"""Convolving (N, C, *spatial) on a CPU by matrix products, one band at a time.

A band is a few rows of one group's output. No image is transposed, and the patches stay in the cache. The
batch stays whole, since it may be sharded or free.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_call, is_symbolic, varying_like, with_gradients
from jaxonnx._kernels import Window
from jaxonnx._kernels.convolution.flat_planes import FlatPlanes, in_groups, resized
from jaxonnx._kernels.convolution.footprints import within_footprints

_MOST_AT_ONCE = 2**20  # elements of patches
_MOST_PRODUCTS = 1024


def suits_bands(x: Array, w: Array, window: Window) -> bool:
    """A band is at least one row, so the patches of one row must be of a modest size."""
    return math.prod(w.shape[1:]) <= _MOST_PRODUCTS and _patches_of_row(x, w, window) <= 16 * _MOST_AT_ONCE


def _patches_of_row(x: Array, w: Array, window: Window) -> int:
    return (1 if is_symbolic(x.shape[0]) else x.shape[0]) * math.prod(w.shape[1:] + window.output[1:])


def band_by_band(x: Array, w: Array, window: Window, group: int) -> Array:
    """On a stem, or on groups of 16 channels, 1.5 to 2 times faster than the library and its transposes."""
    parts = (_forward, image_gradient, filter_gradient)
    return with_gradients(*(functools.partial(part, window=window, group=group) for part in parts))(x, w)


@dataclass(frozen=True)
class _Band:
    """`height` rows of one group's output, from `row` on. Its matrices have a column for each pixel."""

    flat: FlatPlanes
    channels: int
    filters: int
    height: int
    group: Array
    row: Array

    def matrix(self, matrices: Array) -> Array:
        return lax.dynamic_index_in_dim(matrices, self.group, keepdims=False, allow_negative_indices=False)

    def patches(self, source: Array) -> Array:
        """A row for each channel and tap."""
        axes = lax.GatherDimensionNumbers((1, 2), (1,), (1, 2))
        sizes = (source.shape[0], 1, self.height * self.flat.row)

        def gather(source: Array, corners: Array) -> Array:
            return self._masked(lax.gather(source, corners, axes, sizes, mode="promise_in_bounds"))

        return lax.collapse(in_call(gather, source, self._corners()), 1)

    def add_patches(self, source: Array, patches: Array) -> Array:
        patches = patches.reshape(len(patches), source.shape[0], self.height * self.flat.row)
        axes = lax.ScatterDimensionNumbers((1, 2), (1,), (1, 2))
        return lax.scatter_add(source, self._corners(), self._masked(patches), axes, mode="promise_in_bounds")

    def read(self, y: Array) -> Array:
        """A row for each filter, from (N, M, pixels)."""
        shape = (self.height, *self.flat.window.output[1:])
        sizes = (y.shape[0], self.filters, math.prod(shape))

        def cut(y: Array, corner: list[Array]) -> Array:
            return lax.dynamic_slice(y, corner, sizes, allow_negative_indices=False).swapaxes(0, 1)

        part = in_call(cut, y, self._output_corner()).reshape(self.filters, y.shape[0], *shape)
        return lax.collapse(resized(part, (self.height, *self.flat.grid[1:])), 1)

    def write(self, y: Array, product: Array) -> Array:
        image = self.flat.to_image(product.reshape(self.filters, y.shape[0], self.height * self.flat.row))
        part = lax.collapse(image, 2).swapaxes(0, 1)
        return lax.dynamic_update_slice(y, part, self._output_corner(), allow_negative_indices=False)

    def _corners(self) -> Array:
        flat = self.flat
        corners = np.concatenate([flat.starts + (c * flat.phases, 0) for c in range(self.channels)])
        origin = jnp.stack([self.group * self.channels * flat.phases, self.row * flat.row])
        return origin[None] + corners.astype(np.int32)

    def _output_corner(self) -> list[Array]:
        pixel = self.row * math.prod(self.flat.window.output[1:])
        return [jnp.zeros_like(pixel), self.group * self.filters, pixel]

    def _masked(self, patches: Array) -> Array:
        shifts = np.tile(self.flat.shifts, (self.channels, 1))[:, None]
        return jnp.where(self.flat.inside(shifts, patches.shape[2]), patches, 0)


def _forward(x: Array, w: Array, window: Window, group: int) -> Array:
    flat = FlatPlanes(window)
    source, matrices = flat.of(x), _matrices(w, group)

    def fill(y: Array, band: _Band) -> Array:
        return band.write(y, band.matrix(matrices) @ band.patches(source))

    blank = jnp.zeros_like(x, shape=(x.shape[0], len(w), math.prod(window.output)))
    return _over_bands(fill, blank, x, w, flat, group).reshape(x.shape[0], len(w), *window.output)


def image_gradient(
    x: Array, w: Array, dy: Array, window: Window, group: int, forward: Callable[..., Array] = _forward
) -> Array:
    """`forward` of the mirrored filters over `dy`; or a scatter, if that would have more terms to sum."""

    def mirrored_sum(dy: Array, w: Array) -> Array:
        swapped = lax.collapse(in_groups(w, group, 0).swapaxes(1, 2), 0, 2)
        return forward(dy, jnp.flip(swapped, range(2, w.ndim)), window.transposed, group)

    def through_tap(dy: Array, weights: Array) -> Array:
        dy, weights = jnp.expand_dims(in_groups(dy, group, 1), 3), in_groups(weights, group, 0)
        return lax.collapse((dy * jnp.expand_dims(weights, (0, *range(-window.rank, 0)))).sum(2), 1, 3)

    if len(w) <= group * w.shape[1] and max(window.strides) == 1:
        return within_footprints(mirrored_sum, through_tap, dy, w, window, 2)
    return _scattered(x, w, dy, window, group)


def _scattered(x: Array, w: Array, dy: Array, window: Window, group: int) -> Array:
    """Each product is added where it was read, so a NaN reaches only the pixels of its window."""
    flat, dy = FlatPlanes(window), lax.collapse(dy, 2)
    matrices = in_call(
        jnp.matrix_transpose, _matrices(w, group)
    )  # fused, it makes XLA choose a slower product

    def add(source: Array, band: _Band) -> Array:
        return band.add_patches(source, band.matrix(matrices) @ band.read(dy))

    blank, to_image = jax.vjp(flat.of, jnp.zeros_like(x))
    return to_image(_over_bands(add, blank, x, w, flat, group))[0]


def filter_gradient(x: Array, w: Array, dy: Array, window: Window, group: int) -> Array:
    flat, dy = FlatPlanes(window), lax.collapse(dy, 2)
    source = flat.of(x)

    def add(matrices: Array, band: _Band) -> Array:
        total = band.matrix(matrices) + band.patches(source) @ band.read(dy).T
        return lax.dynamic_update_index_in_dim(matrices, total, band.group, 0, allow_negative_indices=False)

    blank = jnp.zeros_like(_matrices(w, group).mT)  # this way round, the library packs the smaller operand
    return _over_bands(add, blank, x, w, flat, group).mT.reshape(w.shape)


def _matrices(w: Array, group: int) -> Array:
    return w.reshape(group, len(w) // group, -1)


def _over_bands(
    update: Callable[[Array, _Band], Array], total: Array, x: Array, w: Array, flat: FlatPlanes, group: int
) -> Array:
    def step(height: int, total: Array, place: Array) -> tuple[Array, None]:
        return update(total, _Band(flat, w.shape[1], len(w) // group, height, *jnp.unstack(place))), None

    rows = flat.window.output[0]
    most = min(max(_MOST_AT_ONCE // _patches_of_row(x, w, flat.window), 1), rows)
    # Rows that are left over need a second loop, so a lower band that leaves none is better.
    usual = next((height for height in range(most, most // 2, -1) if rows % height == 0), most)
    total, rest = varying_like(total, x, w), rows % usual
    for first, count, height in [(0, rows // usual, usual), (rows - rest, 1, rest)]:
        if height:
            places = np.indices((group, count)).reshape(2, -1).T * (1, height) + (0, first)
            total = lax.scan(functools.partial(step, height), total, places.astype(np.int32))[0]
    return total
