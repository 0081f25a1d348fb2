"""Activation functions. At a kink, the slope is the one that PyTorch takes."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Tensor,
    axis_of,
    in_float32,
    one_of,
    operator,
    plain,
    register,
    require,
    require_broadcast,
    revision_of,
    widened,
    working_type,
)
from jaxonnx._kernels import ELEMENTWISE
from jaxonnx.ops._shapes import flatten


@operator("Relu", since=6, channels_last=ELEMENTWISE)
def relu(x: Tensor) -> Array:
    """`max(x, 0)`, with slope 0 at 0."""
    # Not `max`: on a CPU, XLA hands that and a sum after it to a library that drops NaN.
    return jnp.where(x <= 0, jnp.zeros((), x.dtype), x)


@operator("LeakyRelu", since=6, channels_last=ELEMENTWISE)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Array:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return jnp.where(x > 0, x, (alpha * widened(x)).astype(x.dtype))


@operator("PRelu", since=7, learned=("slope",), channels_last=ELEMENTWISE)
def prelu(x: Tensor, slope: Tensor) -> Array:
    """`x` where it is positive, and `slope * x` elsewhere. `slope` broadcasts from the last axis."""
    require_broadcast(slope, "slope", x.shape)
    return in_float32(lambda x, slope: jnp.where(x > 0, x, slope * x), x, slope)


@operator("ThresholdedRelu", since=10, channels_last=ELEMENTWISE)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Array:
    """`x` where it is above `alpha`, and 0 elsewhere."""
    return jnp.where(widened(x) > alpha, x, 0)


@operator("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    """`x + bias` below `-lambd`, `x - bias` above `lambd`, and 0 between."""
    wide = x.astype(working_type(x.dtype))
    return jnp.where(wide < -lambd, wide + bias, jnp.where(wide > lambd, wide - bias, 0)).astype(x.dtype)


def _exponential_unit(x: Array, alpha: float, width: float = 1.0) -> Array:
    x = widened(x)
    # The inner `where` keeps the unused branch from overflowing, which would make the gradient NaN.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / width))


@operator("Elu", since=6, channels_last=ELEMENTWISE)
def elu(x: Tensor, *, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _exponential_unit(x, alpha).astype(x.dtype)


@operator("Selu", since=6, channels_last=ELEMENTWISE)
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    """`gamma * elu(x, alpha)`."""
    return (gamma * _exponential_unit(x, alpha)).astype(x.dtype)


@operator("Celu", since=12, channels_last=ELEMENTWISE)
def celu(x: Tensor, *, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    require(alpha != 0, "alpha=0", "any other number")
    return _exponential_unit(x, alpha, alpha).astype(x.dtype)


@operator("Sigmoid", since=6, channels_last=ELEMENTWISE)
def sigmoid(x: Tensor) -> Array:
    """`1 / (1 + exp(-x))`."""
    return lax.logistic(widened(x)).astype(x.dtype)


def _ramp(x: Array, alpha: float, beta: float) -> Array:
    line = alpha * x + beta
    return jnp.where(line <= 0, 0, jnp.where(line >= 1, 1, line))


@operator("HardSigmoid", since=6, channels_last=ELEMENTWISE)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    """`alpha * x + beta`, limited to [0, 1]. The slope at both corners is 0."""
    return _ramp(widened(x), alpha, beta).astype(x.dtype)


@operator("HardSwish", since=14, channels_last=ELEMENTWISE)
def hard_swish(x: Tensor) -> Array:
    """`x * hard_sigmoid(x, alpha=1/6, beta=1/2)`. The slope is 0 at -3 and 1 at 3."""
    wide = widened(x)
    return jnp.where(x <= -3, 0, jnp.where(x >= 3, x, (wide * (wide + 3) / 6).astype(x.dtype)))


@operator("Softplus", channels_last=ELEMENTWISE)
def softplus(x: Tensor) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return jax.nn.softplus(widened(x)).astype(x.dtype)


@operator("Softsign", channels_last=ELEMENTWISE)
def softsign(x: Tensor) -> Array:
    """`x / (1 + |x|)`."""
    return jax.nn.soft_sign(widened(x)).astype(x.dtype)


@operator("Mish", since=18, channels_last=ELEMENTWISE)
def mish(x: Tensor) -> Array:
    """`x * tanh(softplus(x))`."""
    wide = widened(x)
    # With e = exp(x), the tanh is n / (n + 2) for n = e * (e + 2). From 20 on that rounds to 1.
    e = jnp.exp(jnp.where(wide > 20, 20, wide))
    n = e * (e + 2)
    return (wide * (n / (n + 2))).astype(x.dtype)


def _swish(x: Array, alpha: float) -> Array:
    x = widened(x)
    return x * lax.logistic(alpha * x)


@operator("Swish", since=24, channels_last=ELEMENTWISE)
def swish(x: Tensor, *, alpha: float = 1.0) -> Array:
    """`x * sigmoid(alpha * x)`."""
    return _swish(x, alpha).astype(x.dtype)


def _gelu(x: Array, approximate: str) -> Array:
    one_of(approximate, "approximate", ("none", "tanh"))
    x = widened(x)
    if approximate == "none":
        return x * (0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)))
    near = jnp.clip(x, -30, 30)  # saturated by then, and the cube cannot overflow
    return x * lax.logistic(math.sqrt(8 / math.pi) * (near + 0.044715 * near**3))


@operator("Gelu", since=20, channels_last=ELEMENTWISE)
def gelu(x: Tensor, *, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, exactly ("none") or by its "tanh" approximation."""
    return _gelu(x, approximate).astype(x.dtype)


def _gated(gate: Array, value: Array) -> Array:
    require(gate.shape == value.shape, f"shapes {gate.shape} and {value.shape}", "equal shapes")
    return (gate * widened(value)).astype(value.dtype)


@operator("SwiGLU", since=28)
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Array:
    """`swish(a, alpha) * b`, for equal shapes."""
    return _gated(_swish(a, alpha), b)


@operator("GeGLU", since=29)
def geglu(a: Tensor, b: Tensor, *, approximate: str = "none") -> Array:
    """`gelu(a, approximate) * b`, for equal shapes."""
    return _gated(_gelu(a, approximate), b)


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
    """`exp(x) / sum(exp(x))` along `axis`. A row of nothing but -inf gives NaN, and has gradient 0."""
    shifted, peak = below_peak(widened(x), axis_of(axis, x.ndim))
    weights = jnp.exp(shifted)
    shares = weights / weights.sum(axis, keepdims=True)
    return jnp.where(jnp.isinf(peak), np.nan, shares).astype(x.dtype)


@operator("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Array:
    """`x - log(sum(exp(x)))` along `axis`. A row of nothing but -inf gives NaN, and has gradient 0."""
    shifted, peak = below_peak(widened(x), axis_of(axis, x.ndim))
    return jnp.where(jnp.isinf(peak), np.nan, shifted - log_total(shifted, axis)).astype(x.dtype)


@operator("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Array:
    """1 at the first maximum along `axis`, and 0 elsewhere."""
    axis = axis_of(axis, x.ndim)
    if x.size == 0:
        return x
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


revision_of(thresholded_relu)(plain(thresholded_relu))


@register("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return (alpha * widened(x) + beta).astype(x.dtype)


@register("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return (alpha * jnp.tanh(beta * widened(x))).astype(x.dtype)


def _register_flattening(function: Callable[..., Array]) -> None:
    @revision_of(function)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Array:
        """Before opset 13, all the axes from `axis` on make one row."""
        if axis in (-1, x.ndim - 1):
            return plain(function)(x)
        return plain(function)(plain(flatten)(x, axis=axis)).reshape(x.shape)


_register_flattening(softmax)


_register_flattening(log_softmax)


_register_flattening(hardmax)
