"""Operators that early ONNX called experimental and later dropped. ONNX Runtime still runs them."""

from collections.abc import Sequence

import numpy as np

from jaxonnx import ops
from jaxonnx._core import Array, Ints, plain, register, require, require_rank, widened
from jaxonnx.ops import softplus


@register("Scale")
def scaled(x: Array, *, scale: float = 1.0) -> Array:
    return (scale * widened(x)).astype(x.dtype)


@register("ParametricSoftplus")
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return (alpha * plain(softplus)(beta * widened(x))).astype(x.dtype)


@register("ImageScaler")
def image_scaler(x: Array, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Array:
    """`scale * x + bias`, with one bias for each channel of `x`: (N, C, H, W)."""
    require_rank(x, "x", 4)
    require(len(bias) in (0, x.shape[1]), f"{len(bias)} biases", f"{x.shape[1]}, one for each channel")
    y = scale * widened(x)
    return (y + np.array(bias or [0], y.dtype).reshape(1, -1, 1, 1)).astype(x.dtype)


@register("Crop", folds=True)
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    """Cut off `border` (left, top, right, bottom), or keep `scale` (height, width) from its corner."""
    require_rank(x, "x", 4)
    given = f"border={list(border)} and scale={list(scale)}"
    require(len(border) == 4 and len(scale) in (0, 2), given, "four borders, and two sizes or none")
    (left, top, right, bottom), (height, width) = border, x.shape[2:]
    rows, columns = scale or (height - top - bottom, width - left - right)
    fits = min(*border, rows, columns) >= 0 and top + rows <= height and left + columns <= width
    require(fits, given, f"a window inside {height} by {width}")
    return x[:, :, top : top + rows, left : left + columns]


@register("DynamicSlice", static=("starts", "ends", "axes"), folds=True)
def dynamic_slice(data: Array, starts: Ints, ends: Ints, axes: Ints | None = None) -> Array:
    return plain(ops.slice)(data, starts, ends, axes)
