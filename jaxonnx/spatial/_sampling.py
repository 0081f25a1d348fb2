"""Reading an image at pixel positions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import jax.numpy as jnp

from jaxonnx._core import (
    RECORDER,
    Array,
    Tensor,
    compiled,
    corrected,
    flag,
    is_float,
    one_of,
    plain,
    require,
    require_rank,
    widened,
    working_type,
)
from jaxonnx._kernels.sampler import AnyMode, AnyPadding, Sampling, interpolate
from jaxonnx.spatial._antialiasing import antialiased
from jaxonnx.spatial._coordinates import (
    Numbers,
    as_coordinates,
    common_batch,
    pixel_centres,
    require_field,
)
from jaxonnx.spatial._mistakes import DEFAULT_MODE, checked_sampling

PaddingMode = Literal[AnyPadding, "constant"]


@checked_sampling
@compiled
def sample(
    x: Tensor,
    points: Tensor,
    fill_value: Numbers | None = None,
    *,
    mode: AnyMode = DEFAULT_MODE,
    padding_mode: PaddingMode | Sequence[PaddingMode] = "zeros",
    antialias: bool = False,
    channels_last: bool = False,
) -> Array:
    """Read `x` at positions in pixels. A whole position returns its pixel bit for bit.

    `y[n, c, p] = x[n, c, points[n, p]]`, a weighted sum of the 1, 2 or 4 pixels around the point on each
    axis. Gradients reach `x`, `fill_value` and, unless the mode is "nearest", `points`. The keywords are
    static.

    Args:
        x: (N, C, *spatial). Integers are interpolated as floats and rounded. Those of 32 or 64 bits
            may be labels, so they need a `mode`.
        points: (N, *output, rank), ordered (x, y, z), with 0 at the first pixel's centre. A batch
            of 1, here or in `x`, serves every item of the other.
        fill_value: What lies outside under "constant" padding: a number, or one for each channel.
            NaN marks every result that draws on the outside. The type of `x` must be able to hold it.
        mode: "linear", "nearest", "cubic" or "spline", which is the most accurate on smooth images.
        padding_mode: "zeros", "constant", "border", "reflection", "mirror" or "wrap"; or one of them for
            each spatial axis, in array order.
        antialias: Where neighbouring points are over a pixel apart, average all that each output
            pixel covers. Needs "linear", and points that form a grid of the image's rank.
        channels_last: `x` is (N, *spatial, C), and the result (N, *output, C).

    Returns:
        (N, C, *output), in the type of `x`.

    >>> sample(np.array([[[0.0, 10.0]]]), np.array([[[0.5], [1.0], [2.0]]]), padding_mode="wrap").tolist()
    [[[5.0, 10.0, 0.0]]]
    """
    return sample_patches(x, points, None, fill_value, mode, padding_mode, antialias, channels_last)


def sample_patches(
    x: Tensor,
    points: Tensor,
    sides: Sequence[Array] | None,
    fill_value: Numbers | None,
    mode: AnyMode,
    padding_mode: PaddingMode | Sequence[PaddingMode],
    antialias: bool,
    channels_last: bool,
) -> Array:
    """`sample`, for a caller that may know each point's footprint: the patch that `antialias` averages.

    `sides` has that patch's side along each output axis, shaped like `points`. None takes the steps between
    neighbouring points.
    """
    one_of(mode, "mode", get_args(AnyMode))
    require_rank(x, "x", 3, or_more=True)
    rank = x.ndim - 2
    paddings = paddings_of(padding_mode, rank, get_args(PaddingMode))
    found = f"padding_mode={padding_mode!r} with{'out' * (fill_value is None)} a fill_value"
    fits = ("constant" in paddings) == (fill_value is not None)
    require(fits, found, "padding_mode='constant' and a fill_value together")
    require(not {"zeros", "constant"} <= {*paddings}, found, "not both 'zeros' and 'constant'")
    require(x.dtype.kind != "c", f"x of type {x.dtype}", "real numbers: sample each part by itself")
    fits = points.ndim >= 2 and points.shape[-1] == rank
    require(fits, f"points of shape {points.shape}", f"(N, ..., {rank}) for x of shape {x.shape}")
    if flag(antialias, "antialias"):
        require(mode == "linear", f"mode={mode!r}", "'linear' with antialias=True")
        fits = points.ndim == x.ndim and rank <= 3
        require(fits, f"points of shape {points.shape}", "a grid of the image's rank, up to 3, to antialias")

    batch = common_batch(x=x, points=points)
    x = jnp.moveaxis(x, -1, 1) if flag(channels_last, "channels_last") else x
    # To float32 first: a broadcast's gradient is a sum, which half precision would round.
    dtype, x = x.dtype, jnp.broadcast_to(widened(x), (batch, *x.shape[1:]))
    (points,) = as_coordinates(points)
    points = jnp.broadcast_to(points, (batch, *points.shape[1:])).astype(working_type(dtype, points.dtype))
    fill = None if fill_value is None else widened(fill_value)
    if fill is not None:
        fits = fill.shape in ((), (1,), x.shape[1:2])
        require(fits, f"fill_value of shape {fill.shape}", f"() or ({x.shape[1]},)")
        fill = fill.reshape(-1, *[1] * (points.ndim - 2))
    rules: Any = tuple("zeros" if padding == "constant" else padding for padding in paddings)
    how = Sampling(mode, rules[0] if len({*rules}) == 1 else rules)
    y = _resample(x, points, fill, how, antialias, sides).astype(dtype)
    return jnp.moveaxis(y, 1, -1) if channels_last else y


@checked_sampling
@compiled
def warp(
    x: Tensor,
    flow: Tensor,
    fill_value: Numbers | None = None,
    *,
    mode: AnyMode = DEFAULT_MODE,
    padding_mode: PaddingMode | Sequence[PaddingMode] = "zeros",
    antialias: bool = False,
    channels_last: bool = False,
) -> Array:
    """Read `x` at each pixel's own position plus a displacement: `y[p] = x[p + flow[p]]`.

    Args:
        x: (N, C, *spatial).
        flow: (N, *spatial, rank), in pixels, ordered (x, y, z).
        fill_value, mode, padding_mode, antialias, channels_last: As for `sample`. The keywords are static.

    Returns:
        (N, C, *spatial), in the type of `x`.

    >>> warp(np.array([[[1.0, 2.0, 3.0]]]), np.ones((1, 3, 1))).tolist()
    [[[2.0, 3.0, 0.0]]]
    """
    require_field(flow, "flow")
    shape = x.shape[1:-1] if channels_last else x.shape[2:]
    require(flow.shape[1:-1] == shape, f"flow of shape {flow.shape}", f"the image's spatial shape {shape}")
    flow = as_coordinates(flow)[0].astype(working_type(x.dtype, flow.dtype))
    read = functools.partial(plain(sample), x, pixel_centres(shape, flow.dtype) + flow, fill_value)
    return read(mode=mode, padding_mode=padding_mode, antialias=antialias, channels_last=channels_last)


def paddings_of(padding_mode: Any, rank: int, choices: Sequence[str]) -> tuple[str, ...]:
    """One for each axis."""
    paddings = tuple(padding_mode) if isinstance(padding_mode, tuple | list) else (padding_mode,) * rank
    require(len(paddings) == rank, f"padding_mode={padding_mode!r}", f"one, or {rank}: one for each axis")
    for padding in paddings:
        one_of(padding, "padding_mode", choices)
    return paddings


def _resample(
    x: Array, points: Array, fill: Array | None, how: Sampling, antialias: bool, sides: Sequence[Array] | None
) -> Array:
    """(N, C, *output) in the type of `x`, with each whole position's pixel copied exactly."""
    if RECORDER.value and not is_float(x.dtype):  # in a file, GridSample's rounding could change an integer
        with RECORDER(None):
            return _resample(x, points, fill, how, antialias, sides)
    coordinates = jnp.unstack(points, axis=-1)[::-1]
    if how.mode == "nearest":
        return _read(x, coordinates, fill, how)
    # A float cannot hold every integer of over 16 bits.
    is_wide_integer = not is_float(x.dtype) and x.dtype.itemsize > 2
    # With a fill, a spline's coefficients or such integers, whole positions need a second, nearest reading.
    is_exact = fill is None and how.mode != "spline" and not is_wide_integer
    copies_whole = is_exact and is_float(x.dtype) and not RECORDER.value
    read = functools.partial(_read, how=replace(how, keeps_level=is_wide_integer, copies_whole=copies_whole))
    image, copied = x.astype(points.dtype), (points == jnp.round(points)).all(axis=-1)[:, None]
    if antialias and x.size and points.size:
        y, shrinks = antialiased(image, points, sides, fill, how, read)
        copied &= ~shrinks
    else:
        y = read(image, coordinates, fill)
    if RECORDER.value:
        return y.astype(x.dtype)
    y, unrounded = (y if is_float(x.dtype) else jnp.round(y)).astype(x.dtype), y
    if is_exact:
        return y
    nearest = _read(x, coordinates, fill, Sampling("nearest", how.padding))
    if is_wide_integer:
        copied |= unrounded == nearest.astype(unrounded.dtype)
    return corrected(y, copied, nearest)


def _read(x: Array, coordinates: Sequence[Array], fill: Array | None, how: Sampling) -> Array:
    """`interpolate`, with `fill` in place of the zeros outside."""
    y = (RECORDER.value.interpolate if RECORDER.value else interpolate)(x, coordinates, how)
    if fill is None:
        return y
    fill = fill.astype(y.dtype)
    axes = [
        pair for axis, pair in enumerate(zip(coordinates, x.shape[2:])) if how.along(axis).padding == "zeros"
    ]
    outside = 1 - math.prod(_weight_inside(c, size, how.mode) for c, size in axes)
    if how.mode == "nearest":
        return jnp.where(outside == 1, fill, y)
    # A NaN or infinite fill is selected, never multiplied, so that it stays out of every gradient.
    finite = jnp.isfinite(fill)
    is_inside = outside == 0
    if how.mode == "spline":  # every reading draws on the outside a little
        is_inside = functools.reduce(jnp.logical_and, ((c >= 0) & (c <= size - 1) for c, size in axes))[
            :, None
        ]
    return jnp.where(finite | is_inside, y + outside * jnp.where(finite, fill, 0), fill)


def _weight_inside(c: Array, size: int, mode: AnyMode) -> Array:
    """How much of a reading comes from within the image along one axis, as (N, 1, *output)."""
    weight = interpolate(jnp.ones((c.shape[0], 1, size), c.dtype), [c], Sampling(mode))
    if mode == "spline":
        return weight
    # Away from the ends the weights must sum to 1 exactly, not only up to rounding.
    return jnp.where(((c >= 1) & (c < size - 2))[:, None], 1, weight)
