"""Pooling over boxes: RoiAlign and MaxRoiPool.

Both visit one sample of every bin at a time, and read all the channels of a pixel as one row.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    bounded_loop,
    check_bounds,
    divided,
    ints,
    is_symbolic,
    on_host,
    one_of,
    operator,
    plain,
    require,
    require_integers,
    require_rank,
    revision_of,
    surely,
    varying_like,
    widened,
    working_type,
)
from jaxonnx._kernels.sampler import Sampling, Tap, axis_taps, fold_point, require_countable
from jaxonnx.ops._gathering import signed

Pooling = Literal["avg", "max"]
BoxCoordinates = Literal["half_pixel", "output_half_pixel"]
_LARGEST_RATIO = 2**12
_MOST_SAMPLES = 2**40
_MOST_STEPS = 2**30  # what a loop can count to, in an image whose size is symbolic


@dataclass(frozen=True)
class _Samples:
    """The evenly spaced samples of each box's bins along one axis. Arrays broadcast to (boxes, bins)."""

    size: int
    start: Array
    width: Array
    count: Array
    first: Array  # samples before this one lie outside the image
    visits: Array  # so do those from `first + visits` on

    def taps(self, visit: Array) -> tuple[list[Tap], Array, Array]:
        """One sample's taps, whether the bin has that sample, and whether it touches the image."""
        number = self.first + visit.astype(self.first.dtype)
        c = self.start + divided((number + 0.5) * self.width, jnp.maximum(self.count, 1))
        inside = (c >= -1) & (c <= self.size)
        c = fold_point(jnp.where(inside, c, 0), self.size, Sampling(padding="border"))
        return axis_taps(c, self.size, Sampling(padding="border")), visit < self.visits, inside


def check_batch_indices(x: Tensor, rois: Tensor, batch_indices: Tensor, **_: Any) -> None:
    check_bounds(batch_indices, np.shape(x)[:1])


@operator("RoiAlign", since=16, check=check_batch_indices, fixed=("rois",), positions="rois")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Ints,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    mode: Pooling = "avg",
    coordinate_transformation_mode: BoxCoordinates = "half_pixel",
) -> Array:
    """Cut each box into bins, and pool bilinear samples in each. The boxes get gradients too.

    A bin's `n` samples along an axis lie at `start + (i + 0.5) * width / n`. The keywords are static.

    Args:
        x: (N, C, H, W). Samples more than a pixel outside it are 0.
        rois: (R, 4), as (x1, y1, x2, y2), which `spatial_scale` turns into pixels of `x`.
        batch_indices: (R,), the image of each box.
        output_height, output_width: The number of bins along each axis.
        sampling_ratio: Samples along each side of a bin; 0 means the bin's size, rounded up.
        mode: "avg", or "max" for the largest weighted tap, as ONNX's test cases define it.
        coordinate_transformation_mode: "half_pixel" moves boxes by -0.5. "output_half_pixel" does not,
            and widens them to at least one pixel.

    Returns:
        (R, C, output_height, output_width).

    >>> roi_align(np.array([[[[0.0, 2.0]]]]), np.array([[0.0, 0, 2, 1]]), np.array([0])).tolist()
    [[[[1.0]]]]
    """
    one_of(mode, "mode", get_args(Pooling))
    one_of(coordinate_transformation_mode, "coordinate_transformation_mode", get_args(BoxCoordinates))
    found = f"sampling_ratio={sampling_ratio}"
    require(0 <= sampling_ratio <= _LARGEST_RATIO, found, f"0 or more, up to {_LARGEST_RATIO}")
    shape = _output_shape(x, rois, 4, (output_height, output_width))
    samples = math.prod(shape) * sampling_ratio**2
    fits = not surely(lambda: samples > _MOST_SAMPLES)
    require(fits, f"{found} for a result of shape {shape}", "at most 2**40 samples")
    image = jnp.asarray(batch_indices)
    require(image.shape == shape[:1], f"batch_indices of shape {image.shape}", f"{shape[:1]}")
    require_integers(image, "batch_indices")
    if 0 in (*x.shape, *shape):
        return jnp.zeros(shape, x.dtype)
    dtype = working_type(x.dtype, rois.dtype)
    pixels, boxes = jnp.moveaxis(x, 1, -1).astype(dtype), jnp.asarray(rois, dtype) * spatial_scale
    pixels, boxes, image = varying_like((pixels, boxes, image))
    image, boxes, valid = _usable(signed(image), boxes, x.shape[0])
    shifted = coordinate_transformation_mode == "half_pixel"
    rows, columns = (
        _samples(boxes[:, 1 - i, None], boxes[:, 3 - i, None], shape[2 + i], size, sampling_ratio, shifted)
        for i, size in enumerate(x.shape[2:])
    )
    across = jnp.maximum(columns.visits.max(), 1)

    def visit(i: Array, pooled: Array) -> Array:
        (ys, *y_flags), (xs, *x_flags) = rows.taps(i // across), columns.taps(i % across)
        exists, inside = (_outer(jnp.logical_and, *pair) for pair in zip(y_flags, x_flags))
        terms = [
            _read(pixels, image, down.pixel[:, :, None], right.pixel[:, None])
            * _outer(jnp.multiply, down.weight, right.weight)
            for down, right in itertools.product(ys, xs)
        ]
        if mode == "avg":
            return pooled + jnp.where(exists & inside, functools.reduce(jnp.add, terms), 0)
        sample = jnp.where(inside, functools.reduce(_first_max, terms), 0)
        return jnp.where(exists, _first_max(pooled, sample), pooled)

    y = jnp.full((shape[0], *shape[2:], shape[1]), 0 if mode == "avg" else -np.inf, dtype)
    y = varying_like(y, pixels)
    if sampling_ratio:
        numbers = jnp.arange(sampling_ratio**2, dtype=np.int32)
        y = lax.scan(lambda y, i: (visit(i, y), None), y, numbers, unroll=4)[0]
    else:
        most = _most_visits(rows.size) * _most_visits(columns.size)
        y = bounded_loop(visit, y, rows.visits.max() * across, _MOST_STEPS if is_symbolic(most) else most)
    count = _outer(jnp.multiply, rows.count, columns.count)
    if mode == "avg":
        y = y / jnp.maximum(count, 1)
    else:
        visited = _outer(jnp.multiply, rows.visits, columns.visits).astype(dtype)
        y = jnp.where((visited < count) | (count == 0), _first_max(y, jnp.zeros_like(y)), y)
    return _finished(y, valid, x.dtype)


def _most_visits(size: int) -> int:
    """A bound on a bin's samples that count: they are over half a pixel apart, and near the image."""
    return 2 * (size + 1) + 3


def _samples(low: Array, high: Array, bins: int, size: int, ratio: int, shifted: bool) -> _Samples:
    if shifted:
        low, high = low - 0.5, high - 0.5
    extent = high - low if shifted else jnp.where(high - low < 1, 1, high - low)
    width = divided(extent, bins)
    start = low + width * jnp.arange(bins, dtype=width.dtype)[None]
    if ratio:
        count = jnp.full_like(width, ratio)
        return _Samples(size, start, width, count, jnp.zeros_like(width), count.astype(np.int32))
    origin, length = lax.stop_gradient((start, width))
    count = jnp.maximum(jnp.ceil(length), 0)
    density = jnp.where(count > 0, count / length, 0)
    first = jnp.clip(jnp.floor((-1 - origin) * density - 0.5), 0, count)
    stop = jnp.clip(jnp.ceil((size - origin) * density + 0.5), 0, count)
    visits = jnp.clip(stop - first, 0, _most_visits(size)).astype(np.int32)
    return _Samples(size, start, width, count, first, visits)


def _check_max_roi_pool(x: Tensor, rois: Tensor, **_: Any) -> None:
    if on_host(rois) and rois.ndim == 2:
        images = np.nan_to_num(rois[:, :1].astype(np.float64)).clip(-(2**31), 2**31)
        check_bounds(images.astype(np.int64), np.shape(x)[:1])


@operator("MaxRoiPool", check=_check_max_roi_pool, positions="rois")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Array:
    """The maximum of each bin of boxes that are rounded to whole pixels. An empty bin gives 0.

    Of `n` bins on a side of `length` pixels, bin `i` runs from `floor(i * length / n)` to before
    `ceil((i + 1) * length / n)`. The first of tied maxima takes the gradient. The keywords are static.

    Args:
        x: (N, C, H, W).
        rois: (R, 5), as (image, x1, y1, x2, y2) with both ends included.
        pooled_shape: The number of bins, as (height, width).
        spatial_scale: Turns the corners into pixels of `x`.

    Returns:
        (R, C, *pooled_shape).

    >>> x = np.array([[[[1.0, 5.0, 2.0, 3.0]]]])
    >>> max_roi_pool(x, np.array([[0.0, 0, 0, 3, 0]]), pooled_shape=[1, 2]).tolist()
    [[[[5.0, 3.0]]]]
    """
    shape = _output_shape(x, rois, 5, ints(pooled_shape, "pooled_shape"))
    if 0 in (*x.shape, *shape):
        return jnp.zeros(shape, x.dtype)
    rois = jnp.asarray(lax.stop_gradient(rois), working_type(rois.dtype))
    image, boxes, valid = _usable(
        rois[:, 0].astype(np.int32), lax.round(rois[:, 1:] * spatial_scale), x.shape[0]
    )
    (top, height), (left, width) = (
        _whole_bins(boxes[:, 1 - i, None], boxes[:, 3 - i, None], shape[2 + i], size)
        for i, size in enumerate(x.shape[2:])
    )
    pixels = jnp.moveaxis(lax.stop_gradient(x), 1, -1)
    across = width.max()

    def pixel(i: Array) -> tuple[Array, Array]:
        # A bin that has run out of pixels reads its last one again.
        row = (top + jnp.minimum(i // across, height - 1)).clip(0)[:, :, None]
        column = (left + jnp.minimum(i % across, width - 1)).clip(0)[:, None]
        values = _read(pixels, image, row, column)
        return values, jnp.broadcast_to((row * x.shape[3] + column)[..., None], values.shape)

    def visit(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        value, place = pixel(i)
        wins = _beats(value, best[0])
        return jnp.where(wins, value, best[0]), jnp.where(wins, place, best[1])

    # The search is not differentiated. The gradient comes from reading the maxima again.
    _, place = lax.fori_loop(jnp.int32(1), height.max() * across, visit, varying_like(pixel(jnp.int32(0))))
    channels = jnp.arange(shape[1], dtype=np.int32).reshape(1, 1, 1, -1)
    y = widened(x).reshape(*x.shape[:2], -1)[image[..., None], channels, place]
    return _finished(jnp.where(_outer(jnp.logical_and, height > 0, width > 0), y, 0), valid, x.dtype)


def _whole_bins(low: Array, high: Array, bins: int, size: int) -> tuple[Array, Array]:
    """The first pixel of each bin inside the image, and how many it has."""
    edges = divided(jnp.maximum(high - low + 1, 1), bins) * jnp.arange(bins + 1, dtype=low.dtype)[None]
    first, stop = (
        (edge + low).clip(0, size).astype(np.int32)
        for edge in (jnp.floor(edges[:, :-1]), jnp.ceil(edges[:, 1:]))
    )
    return first, stop - first


def _output_shape(x: Tensor, rois: Tensor, columns: int, bins: tuple[int, ...]) -> tuple[int, ...]:
    require_rank(x, "x", 4)
    require(rois.shape[1:] == (columns,), f"rois of shape {rois.shape}", f"(R, {columns})")
    require(len(bins) == 2 and min(bins) > 0, f"an output of {bins} bins", "a positive height and width")
    shape = (rois.shape[0], x.shape[1], *bins)
    require_countable(shape, "a result")
    return shape


def _usable(image: Array, boxes: Array, batch: int) -> tuple[Array, Array, Array]:
    """Put harmless stand-ins for boxes that are not finite or name no image, and say which are real."""
    valid = (image >= -batch) & (image < batch) & jnp.isfinite(boxes).all(1)
    return (image % batch).astype(np.int32)[:, None, None], jnp.where(valid[:, None], boxes, 0), valid


def _finished(y: Array, valid: Array, dtype: np.dtype) -> Array:
    return jnp.moveaxis(jnp.where(valid[:, None, None, None], y, np.nan), -1, 1).astype(dtype)


def _read(pixels: Array, image: Array, row: Array, column: Array) -> Array:
    return pixels.at[image, row, column].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _outer(combine: Any, rows: Array, columns: Array) -> Array:
    """Pair up every row and column of bins: (boxes, height, width, 1)."""
    return combine(rows[:, :, None, None], columns[:, None, :, None])


def _beats(value: Array, best: Array) -> Array:
    return (value > best) | jnp.isnan(value)


def _first_max(best: Array, value: Array) -> Array:
    return jnp.where(_beats(value, best), value, best)


# Before opset 16, boxes did not move by half a pixel.
revision_of(roi_align, since=10)(
    functools.partial(plain(roi_align), coordinate_transformation_mode="output_half_pixel")
)
