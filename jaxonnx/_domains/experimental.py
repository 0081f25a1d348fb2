"""Operators that early ONNX called experimental and later dropped. ONNX Runtime still runs them."""

from collections.abc import Sequence

import numpy as np

from jaxonnx._core.checks import flag, require, require_rank
from jaxonnx._core.dtypes import widened
from jaxonnx._core.registry import plain, register
from jaxonnx._core.values import Array, Ints, Tensor
from jaxonnx._kernels.named_activations import ACTIVATIONS
from jaxonnx.ops import _activations, _gathering, _normalization

register("ThresholdedRelu")(plain(_activations.thresholded_relu))


@register("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return (alpha * widened(x) + beta).astype(x.dtype)


@register("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Array:
    return (scale * widened(x)).astype(x.dtype)


@register("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Array:
    return ACTIVATIONS["scaledtanh"](widened(x), alpha=alpha, beta=beta).astype(x.dtype)


@register("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Array:
    return (alpha * plain(_activations.softplus)(beta * widened(x))).astype(x.dtype)


@register("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Array:
    """`scale * x + bias`, with one bias for each channel of `x`: (N, C, H, W)."""
    require_rank(x, "x", 4)
    require(len(bias) in (0, x.shape[1]), f"{len(bias)} biases", f"{x.shape[1]}, one for each channel")
    y = scale * widened(x)
    return (y + np.array(bias or [0], y.dtype).reshape(1, -1, 1, 1)).astype(x.dtype)


@register("Crop", folds=True)
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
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
def dynamic_slice(data: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None) -> Array:
    return plain(_gathering.slice)(data, starts, ends, axes)


@register("MeanVarianceNormalization")
def normalization_by_flags(x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1) -> Array:
    """Before opset 9, a flag chooses the axes."""
    require_rank(x, "x", 4)
    axes = (0, 1, 2, 3) if flag(across_channels, "across_channels") else (0, 2, 3)
    if flag(normalize_variance, "normalize_variance"):
        return plain(_normalization.mean_variance_normalization)(x, axes=axes)
    wide = widened(x)
    return (wide - wide.mean(axes, keepdims=True)).astype(x.dtype)
