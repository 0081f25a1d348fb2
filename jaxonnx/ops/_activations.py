"""Activations, their gated forms, and the Softmax family. At a kink, the derivative is PyTorch's."""

import math
from collections.abc import Callable
from typing import Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    Tensor,
    axis_of,
    in_float32,
    one_of,
    operator,
    plain,
    recomputing,
    register,
    require,
    require_broadcast,
    revision_of,
    type_of,
    widened,
    working_type,
)
from jaxonnx._kernels import ELEMENTWISE, softmax_or_nan
from jaxonnx.ops._shapes import flatten

Approximation = Literal["none", "tanh"]


@operator("Relu", since=6, channels_last=ELEMENTWISE)
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`, with derivative 0 at 0.

    Elementwise: the result has the shape of `x`.
    """
    # Not `max`: on a CPU, XLA hands that and a sum after it to a library that drops NaN.
    x = cast(Array, x)
    return jnp.where(x <= 0, jnp.zeros((), x.dtype), x)


@operator("LeakyRelu", since=6, channels_last=ELEMENTWISE)
def leaky_relu(x: ArrayLike, *, alpha: float = 0.01) -> Array:
    """`x` where it is positive, and `alpha * x` elsewhere.

    Elementwise: the result has the shape of `x`. The derivative at 0 is `alpha`.
    """
    x = cast(Array, x)
    return jnp.where(x > 0, x, (alpha * widened(x)).astype(x.dtype))


@operator("PRelu", since=7, learned=("slope",), channels_last=ELEMENTWISE)
def prelu(x: ArrayLike, slope: ArrayLike) -> Array:
    """`x` where it is positive, and `slope * x` elsewhere. `slope` broadcasts from the last axis.

    The result has the shape of `x`. For one slope a channel of (N, C, H, W), give `slope` the shape
    (C, 1, 1).
    """
    require_broadcast(slope, "slope", np.shape(x))
    return in_float32(lambda x, slope: jnp.where(x > 0, x, slope * x), x, slope)


@operator("ThresholdedRelu", since=10, channels_last=ELEMENTWISE)
def thresholded_relu(x: ArrayLike, *, alpha: float = 1.0) -> Array:
    """`x` where it is above `alpha`, and 0 elsewhere.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.where(widened(x) > alpha, cast(Array, x), 0)


revision_of(thresholded_relu)(plain(thresholded_relu))  # experimental before opset 10


@operator("Shrink", since=9)
def shrink(x: ArrayLike, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    """`x + bias` below `-lambd`, `x - bias` above `lambd`, and 0 between.

    Elementwise: the result has the shape of `x`.
    """
    x = cast(Array, x)
    wide = x.astype(working_type(x.dtype))
    return jnp.where(wide < -lambd, wide + bias, jnp.where(wide > lambd, wide - bias, 0)).astype(x.dtype)


def _exponential_unit(x: ArrayLike, alpha: float, width: float = 1.0) -> Array:
    x = widened(x)
    # The inner `where` keeps the unused branch from overflowing, which would make the gradient NaN.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / width))


@operator("Elu", since=6, channels_last=ELEMENTWISE)
def elu(x: ArrayLike, *, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Elementwise: the result has the shape of `x`. The derivative at 0 is `alpha`.
    """
    return _exponential_unit(x, alpha).astype(type_of(x))


@operator("Selu", since=6, channels_last=ELEMENTWISE)
def selu(x: ArrayLike, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    """`gamma * x` where `x` is positive, and `gamma * alpha * (exp(x) - 1)` elsewhere.

    Elementwise: the result has the shape of `x`.
    """
    return (gamma * _exponential_unit(x, alpha)).astype(type_of(x))


@operator("Celu", since=12, channels_last=ELEMENTWISE)
def celu(x: ArrayLike, *, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere.

    Elementwise: the result has the shape of `x`.
    """
    require(alpha != 0, "alpha=0", "any other number")
    return _exponential_unit(x, alpha, alpha).astype(type_of(x))


@operator("Sigmoid", since=6, channels_last=ELEMENTWISE)
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`.

    Elementwise: the result has the shape of `x`.
    """
    return lax.logistic(widened(x)).astype(type_of(x))


def _ramp(x: Array, alpha: float, beta: float) -> Array:
    line = alpha * x + beta
    return jnp.where(line <= 0, 0, jnp.where(line >= 1, 1, line))


@operator("HardSigmoid", since=6, channels_last=ELEMENTWISE)
def hard_sigmoid(x: ArrayLike, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    """`alpha * x + beta`, limited to [0, 1]. The derivative at both corners is 0.

    Elementwise: the result has the shape of `x`.
    """
    return _ramp(widened(x), alpha, beta).astype(type_of(x))


@operator("HardSwish", since=14, channels_last=ELEMENTWISE)
def hard_swish(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x, alpha=1/6, beta=1/2)`. The derivative is 0 at -3 and 1 at 3.

    Elementwise: the result has the shape of `x`.
    """
    x, wide = cast(Array, x), widened(x)
    return jnp.where(x <= -3, 0, jnp.where(x >= 3, x, (wide * (wide + 3) / 6).astype(x.dtype)))


@operator("Softplus", channels_last=ELEMENTWISE)
def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow.

    Elementwise: the result has the shape of `x`.
    """
    return jax.nn.softplus(widened(x)).astype(type_of(x))


@operator("Softsign", channels_last=ELEMENTWISE)
def softsign(x: ArrayLike) -> Array:
    """`x / (1 + |x|)`.

    Elementwise: the result has the shape of `x`.
    """
    return jax.nn.soft_sign(widened(x)).astype(type_of(x))


@operator("Mish", since=18, channels_last=ELEMENTWISE)
def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`.

    Elementwise: the result has the shape of `x`.
    """
    wide = widened(x)
    # With e = exp(x), the tanh is n / (n + 2) for n = e * (e + 2). From 20 on that rounds to 1.
    e = jnp.exp(jnp.where(wide > 20, 20, wide))
    n = e * (e + 2)
    return (wide * (n / (n + 2))).astype(type_of(x))


def _swish(x: ArrayLike, alpha: float) -> Array:
    return recomputing(lambda x: x * lax.logistic(alpha * x))(widened(x))


@operator("Swish", since=24, channels_last=ELEMENTWISE)
def swish(x: ArrayLike, *, alpha: float = 1.0) -> Array:
    """`x * sigmoid(alpha * x)`.

    Elementwise: the result has the shape of `x`. With `alpha=1` it is SiLU.
    """
    return _swish(x, alpha).astype(type_of(x))


def _gelu(x: ArrayLike, approximate: Approximation) -> Array:
    one_of(approximate, "approximate", get_args(Approximation))
    return recomputing(_gelu_by_erf if approximate == "none" else _gelu_by_tanh)(widened(x))


def _gelu_by_erf(x: Array) -> Array:
    return x * (0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)))


def _gelu_by_tanh(x: Array) -> Array:
    near = jnp.clip(x, -30, 30)  # saturated by then, and the cube cannot overflow
    return x * lax.logistic(math.sqrt(8 / math.pi) * (near + 0.044715 * near**3))


@operator("Gelu", since=20, channels_last=ELEMENTWISE)
def gelu(x: ArrayLike, *, approximate: Approximation = "none") -> Array:
    """`x * (1 + erf(x / sqrt(2))) / 2`: `x` times the normal distribution function of `x`.

    Elementwise: the result has the shape of `x`. With `approximate="tanh"`,
    `tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))` stands in for the `erf`.
    """
    return _gelu(x, approximate).astype(type_of(x))


def _gated(gate: Array, value: Tensor) -> Array:
    require(gate.shape == value.shape, f"shapes {gate.shape} and {value.shape}", "equal shapes")
    return (gate * widened(value)).astype(value.dtype)


@operator("SwiGLU", since=28)
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Array:
    """`swish(a, alpha) * b`, for equal shapes.

    Elementwise, with no broadcasting. `a` is the gate, and the result has the type of `b`.
    """
    return _gated(_swish(a, alpha), b)


@operator("GeGLU", since=29)
def geglu(a: Tensor, b: Tensor, *, approximate: Approximation = "none") -> Array:
    """`gelu(a, approximate) * b`, for equal shapes.

    Elementwise, with no broadcasting. `a` is the gate, and the result has the type of `b`.
    """
    return _gated(_gelu(a, approximate), b)


@register("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return (alpha * widened(x) + beta).astype(x.dtype)


@register("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return (alpha * jnp.tanh(beta * widened(x))).astype(x.dtype)


def below_peak(x: Array, axes: int | tuple[int, ...]) -> tuple[Array, Array]:
    """`x` less its maximum over `axes`, and that maximum. Under an infinite one the difference is 0."""
    peak = jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=-np.inf)
    return jnp.where(jnp.isinf(peak) & ~jnp.isnan(x), 0, x - peak), peak


def log_total(shifted: Array, axes: int | tuple[int, ...]) -> Array:
    """`log(sum(exp(shifted)))` for a result of `below_peak`."""
    # The peak's own 1 stays out of the sum, where it would round away the small terms of a confident row.
    top = (shifted == 0).astype(shifted.dtype)
    rest = (jnp.exp(shifted) - top).sum(axes, keepdims=True)
    return jnp.log1p(rest + (top.sum(axes, keepdims=True) - 1))


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`. A row of nothing but -inf gives NaN, and has gradient 0.

    The result has the shape and type of `x`.

    >>> softmax(np.array([0.0, 0.0, -np.inf])).tolist()
    [0.5, 0.5, 0.0]
    """
    return softmax_or_nan(widened(x), axis_of(axis, x.ndim)).astype(x.dtype)


@operator("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Array:
    """`x - log(sum(exp(x)))` along `axis`. A row of nothing but -inf gives NaN, and has gradient 0.

    The result has the shape and type of `x`.

    >>> log_softmax(np.array([3.0, -np.inf])).tolist()
    [0.0, -inf]
    """
    shifted, peak = below_peak(widened(x), axis_of(axis, x.ndim))
    return jnp.where(jnp.isinf(peak), np.nan, shifted - log_total(shifted, axis)).astype(x.dtype)


@operator("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Array:
    """1 at the first maximum along `axis`, and 0 elsewhere.

    The result has the shape and type of `x`.

    >>> hardmax(np.array([1.0, 3.0, 3.0])).tolist()
    [0.0, 1.0, 0.0]
    """
    axis = axis_of(axis, x.ndim)
    if x.size == 0:
        return cast(Array, x)
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


def _register_opset_1(function: Callable[..., Array]) -> None:
    @revision_of(function)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Array:
        """Before opset 13, all the axes from `axis` on make one row."""
        if axis in (-1, x.ndim - 1):
            return plain(function)(x)
        return plain(function)(plain(flatten)(x, axis=axis)).reshape(x.shape)


_register_opset_1(softmax)
_register_opset_1(log_softmax)
_register_opset_1(hardmax)
