"""Resize: one sparse map for each axis that changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim

from jaxonnx._core import (
    Array,
    Floats,
    Ints,
    Tensor,
    divided,
    flag,
    is_integer,
    namespace,
    one_of,
    operator,
    plain,
    require,
    require_feasible,
    revision_of,
    surely,
    widened,
    working_type,
)
from jaxonnx._kernels import (
    BY_SCALES,
    ON_AXES,
    AxisMap,
    Filter,
    apply_maps,
    crop_positions,
    interpolated,
    pixels_at,
)
from jaxonnx._kernels.sampler import TAP_COUNT, Mode, cubic_far, cubic_near
from jaxonnx.ops._resize_axes import CROP, AspectPolicy, ResizedAxis, Transformation, resized_axes

Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
UpsampleMode = Literal["nearest", "linear", "bilinear"]
_ROUNDINGS: dict[Rounding, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda c: namespace(c).ceil(c - 0.5),
    "round_prefer_ceil": lambda c: namespace(c).floor(c + 0.5),
    "floor": lambda c: namespace(c).floor(c),
    "ceil": lambda c: namespace(c).ceil(c),
}
_MOST_TAPS = 2**26  # in the tables of all axes together


@dataclass(frozen=True)
class _Method:
    """How positions become values: by `rounding` to the nearest pixel if that is given, else by a filter."""

    filter_for: Callable[[ResizedAxis], Filter]
    rounding: Callable[[Tensor], Tensor] | None
    extrapolation_value: float

    def prepared(self, x: Array) -> Array:
        """Floats are widened even to be copied, because the copies' cotangents add up."""
        return widened(x) if self.rounding or jnp.iscomplexobj(x) else x.astype(working_type(x.dtype))


@operator(
    "Resize",
    since=11,
    static=("scales", "sizes"),
    best_known=("roi",),
    fixed=("roi",),
    rearranges=True,
    positions="roi",
    channels_last=ON_AXES,
)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    mode: Mode = "nearest",
    coordinate_transformation_mode: Transformation = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
) -> Array:
    """Resample `x` along `axes` (by default all), either by `scales` or to `sizes`.

    Output pixel `i` reads the position `(i + 0.5) / scale - 0.5`, or the one that another transformation
    gives, from the 1, 2 or 4 pixels around it on each axis. All but `x` and `roi` is static.

    Args:
        x: Any rank. Integers are interpolated as floats, then rounded and saturated.
        roi: All the starts and then all the ends, from 0 to 1. Only "tf_crop_and_resize" reads it.
            It may be traced, and has a gradient in the linear and cubic modes.
        scales: An axis of `n` pixels gets `floor(n * scale)`.
        sizes: The new lengths, or bounds on them if `keep_aspect_ratio_policy` is "not_larger" or
            "not_smaller".
        mode: "nearest", "linear" or "cubic".
        coordinate_transformation_mode: "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
            "align_corners", "asymmetric" or "tf_crop_and_resize".
        nearest_mode: "round_prefer_floor", "round_prefer_ceil", "floor" or "ceil".
        cubic_coeff_a: The cubic filter's derivative one pixel out: -0.75 in PyTorch, -0.5 in TensorFlow.
        antialias: Widen the linear or cubic filter where an axis shrinks.
        exclude_outside: Drop the taps outside the image, instead of repeating its edge.
        extrapolation_value: The result where a crop leaves the image.

    Returns:
        The rank and type of `x`.

    >>> resize(np.array([0.0, 4.0]), sizes=[4], mode="linear").tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    one_of(mode, "mode", get_args(Mode))
    one_of(coordinate_transformation_mode, "coordinate_transformation_mode", get_args(Transformation))
    one_of(nearest_mode, "nearest_mode", _ROUNDINGS)
    widens, excludes = flag(antialias, "antialias"), flag(exclude_outside, "exclude_outside")
    crops = coordinate_transformation_mode == CROP
    box = roi if crops and roi is not None and np.size(roi) else None
    known_box = None if isinstance(box, jax.Array) else box
    changes = resized_axes(x.shape, axes, known_box, scales, sizes, keep_aspect_ratio_policy)
    counts = {change.axis: change.count for change in changes}
    shape = tuple(counts.get(axis, size) for axis, size in enumerate(x.shape))
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    require_feasible(shape, x.shape)

    def filter_for(change: ResizedAxis) -> Filter:
        return Filter(mode, *_widening(change, TAP_COUNT[mode], widens), cubic_coeff_a, excludes)

    method = _Method(filter_for, _ROUNDINGS[nearest_mode] if mode == "nearest" else None, extrapolation_value)
    changing = [s for s in changes if not (s.is_idle or s.is_symbolic)]
    taps = sum(s.count * (1 if method.rounding else 2 * filter_for(s).radius) for s in changing)
    require(taps <= _MOST_TAPS, f"{taps} taps to resize {x.shape} to {shape}", "at most 2**26 over all axes")
    if isinstance(box, jax.Array):
        return _by_traced_roi(jnp.asarray(x), box.ravel(), changes, method)
    # Only one transformation moves the pixels of an axis that keeps its size.
    moving = [s for s in changes if not s.is_idle or coordinate_transformation_mode == "tf_half_pixel_for_nn"]
    if crops and any(s.is_symbolic for s in moving):
        ends = jnp.array(
            [float(s.start) for s in moving] + [float(s.end) for s in moving], working_type(x.real.dtype)
        )
        return _by_traced_roi(jnp.asarray(x), ends, moving, method)
    return _by_tables(jnp.asarray(x), moving, coordinate_transformation_mode, method)


def _widening(change: ResizedAxis, taps: int, antialias: bool) -> tuple[float | Array, int]:
    """A filter's `squeeze` and `radius`: antialiasing widens it by as much as the axis shrinks."""
    if not antialias or isinstance(change.scale, Fraction):
        squeeze = min(change.scale.numerator / change.scale.denominator, 1.0) if antialias else 1.0
        return squeeze, math.ceil(taps / 2 / squeeze)
    new, old = change.scale
    return jnp.where(jnp.asarray(new) < old, 1.0 * new / old, 1.0), max_dim(
        -(-(taps // 2) * old // new), taps // 2
    )


def _by_tables(
    x: Array, changes: list[ResizedAxis], transformation: Transformation, method: _Method
) -> Array:
    maps, beyond, y = {}, [], x
    for change in sorted(changes, key=_cheapest_order):
        if change.is_symbolic:
            y = _without_table(method.prepared(y), change, transformation, method)
            continue
        c, filter_ = change.positions(transformation), method.filter_for(change)
        if len(c) == change.size and np.array_equal(c, np.arange(len(c))) and filter_.squeeze == 1:
            continue
        if transformation == CROP:
            outside = (c < 0) | (c > change.size - 1)
            beyond.append(_along(outside, change.axis, x.ndim))
            c = np.clip(c, 0, change.size - 1)
        if method.rounding:
            index, weight = method.rounding(c)[:, None], np.ones((len(c), 1))
        else:
            index, weight = _taps(c, filter_, change.size)
        columns = np.clip(index, 0, change.size - 1).astype(np.int64)
        maps[change.axis] = AxisMap.of_entries(
            np.arange(len(c))[:, None], columns, weight, (len(c), change.size)
        )
    y = _like(apply_maps(method.prepared(y), maps) if maps else y, x.dtype)
    for mask in filter(np.any, beyond):
        y = jnp.where(mask, _like(jnp.float32(method.extrapolation_value), x.dtype), y)
    return y


def _without_table(x: Array, change: ResizedAxis, transformation: Transformation, method: _Method) -> Array:
    whole, rest, unit = change.symbolic_positions(transformation)
    if method.rounding:
        # Rounding only needs to know if the fraction is 0, below a half, a half, or above it.
        quarters = 1 + jnp.sign(rest) + jnp.sign(2 * rest - unit)
        return pixels_at(x, whole + method.rounding(quarters / 4).astype(np.int32), change.axis)
    fraction = divided(*(n.astype(x.real.dtype) for n in (rest, unit)))
    return interpolated(x, fraction, method.filter_for(change), change.axis, whole)


def _by_traced_roi(x: Array, roi: Array, changes: list[ResizedAxis], method: _Method) -> Array:
    require(len(roi) == 2 * len(changes), f"a roi of length {len(roi)}", f"{2 * len(changes)}")
    boxes = zip(changes, roi[: len(changes)], roi[len(changes) :])
    y, dtype, beyond = method.prepared(x), working_type(x.real.dtype, roi.dtype), []
    # What shrinks most goes first, since even the batch and the channels have to be read.
    for change, start, end in sorted(
        boxes, key=lambda box: 1 if box[0].is_symbolic else box[0].count / box[0].size
    ):
        if change.size == change.count == 1:
            continue
        c, outside = crop_positions(start, end, change.size, change.count, dtype)
        beyond.append(_along(outside, change.axis, x.ndim))
        if method.rounding:
            y = pixels_at(y, jnp.asarray(method.rounding(c)), change.axis)
        else:
            y = interpolated(y, c, method.filter_for(change), change.axis)
    y = _like(y, x.dtype)
    for mask in beyond:
        y = jnp.where(mask, _like(jnp.float32(method.extrapolation_value), x.dtype), y)
    # A box that is not finite cannot be refused here, but must not pass for a picture.
    return jnp.where(jnp.isfinite(roi).all(), y, _like(jnp.float32(np.nan), x.dtype))


def _along(values: Tensor, axis: int, rank: int) -> Tensor:
    return values.reshape([values.shape[0] if other == axis else 1 for other in range(rank)])


@operator("Upsample", since=7, static=("scales",), channels_last=BY_SCALES)
def upsample(x: Tensor, scales: Floats, *, mode: UpsampleMode = "nearest") -> Array:
    """Enlarge every axis of `x` by its scale: output pixel `i` reads position `i / scale`.

    ONNX deprecates this in favour of `resize`.

    Args:
        x: Any rank. An axis of `n` pixels gets `floor(n * scale)`.
        scales: One for each axis, none below 1. Static.
        mode: "nearest", which rounds down, or "linear"; "bilinear" means the same. Static.

    >>> upsample(np.array([0.0, 4.0]), [2.0], mode="linear").tolist()
    [0.0, 2.0, 4.0, 4.0]
    """
    one_of(mode, "mode", get_args(UpsampleMode))
    scales, how = np.asarray(scales), cast(Mode, mode.removeprefix("bi"))
    require((scales >= 1).all(), f"scales={scales.tolist()}", "none below 1")
    return plain(resize)(
        x, None, scales, mode=how, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _cheapest_order(change: ResizedAxis) -> tuple[bool, int]:
    """Reading along the last axis is slowest, so do that while the image is smallest."""
    grows = surely(lambda: change.count > change.size)
    return grows, -change.axis if grows else change.axis


def _taps(c: np.ndarray, filter_: Filter, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels around each position, and their weights."""
    index = np.floor(c)[:, None] + np.arange(1 - filter_.radius, filter_.radius + 1)
    distance, a = np.abs(index - c[:, None]) * filter_.squeeze, filter_.cubic_coeff_a
    if filter_.mode == "linear":
        weight = np.maximum(1 - distance, 0)
    else:
        weight = np.where(distance <= 1, cubic_near(distance, a), cubic_far(np.minimum(distance, 2), a))
    if filter_.excludes_outside:
        weight = weight * ((index >= 0) & (index < size))
    total = weight.sum(1, keepdims=True)
    return index, weight / np.where(total == 0, 1, total)


def _like(y: Array, dtype: np.dtype) -> Array:
    # XLA's conversion saturates.
    return (jnp.round(y) if is_integer(dtype) and y.dtype != dtype else y).astype(dtype)


@revision_of(resize, since=10, channels_last=BY_SCALES)
def resize_10(x: Tensor, scales: Tensor, *, mode: Mode = "nearest") -> Array:
    """The nearest pixel is the one after where an axis shrinks, and the one before where it grows."""
    one_of(mode, "mode", ("nearest", "linear"))
    passes: dict[Rounding, Tensor] = (
        {"ceil": np.minimum(scales, 1), "floor": np.maximum(scales, 1)}
        if mode == "nearest"
        else {"floor": scales}
    )
    for rounding, factors in passes.items():
        x = plain(resize)(
            x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
        )
    return jnp.asarray(x)
