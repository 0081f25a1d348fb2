"""Softmax and standardisation. Their derivatives follow from their results, so training keeps only those."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, unfused
from jaxonnx._kernels.means import mean_over

Axes = tuple[int, ...]


def centred_moments(x: Array, axes: Axes) -> tuple[Array, Array, Array]:
    """`x - mean`, the mean and the population variance, by the corrected two-pass algorithm.

    The first mean has a rounding error. In flat data that would be all that is left, and the division would
    blow it up. It is the mean of the differences, so the second pass finds it, and takes it out.
    """
    mean = x.mean(axes, keepdims=True)
    differences = x - mean
    error = mean_over(lax.stop_gradient(differences), axes)
    variance = jnp.square(differences).mean(axes, keepdims=True) - jnp.square(error)
    return differences - error, mean + error, jnp.where(variance < 0, 0, variance)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def standardized(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """`(x - mean) * inverse`, the mean, and `inverse`, which is `1 / sqrt(variance + epsilon)`."""
    centred, mean, variance = centred_moments(x, axes)
    inverse = lax.rsqrt(variance + epsilon)
    return centred * inverse, mean, inverse


@standardized.defjvp
def _standardized_jvp(axes: Axes, epsilon: float, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    (dx,) = tangents
    # If it were fused into its readers, they would keep `x` besides `y`.
    y, mean, inverse = unfused(lambda x: standardized(x, axes, epsilon), *primals)
    shift, stretch = dx.mean(axes, keepdims=True), (dx * y).mean(axes, keepdims=True)
    return (y, mean, inverse), ((dx - shift - y * stretch) * inverse, shift, -stretch * inverse * inverse)


def _with_softmax_derivative(function: Callable[[Array, int], Array]) -> Callable[[Array, int], Array]:
    wrapped = jax.custom_jvp(function, nondiff_argnums=(1,))

    @wrapped.defjvp
    def jvp(axis: int, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
        y = wrapped(primals[0], axis)
        return y, _softmax_tangent(y, tangents[0], axis)

    return wrapped


@_with_softmax_derivative
def softmax_or_zeros(x: Array, axis: int) -> Array:
    """Softmax, in which a row of nothing but -inf gives zeros."""
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    is_empty = peak == -np.inf
    weights = jnp.exp(x - jnp.where(is_empty, 0, peak))
    return weights / jnp.where(is_empty, 1, weights.sum(axis, keepdims=True))


@_with_softmax_derivative
def softmax_without_nan(x: Array, axis: int) -> Array:
    """Softmax, with zeros in place of any NaN."""
    y = softmax_or_nan(x, axis)
    return jnp.where(jnp.isnan(y), 0, y)


def softmax_or_nan(x: Array, axis: int) -> Array:
    """Softmax, in which a row whose maximum is infinite gives NaN, and has derivative 0."""
    return _softmax_or_nan(x, lax.stop_gradient(x).max(axis, keepdims=True, initial=-np.inf), axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _softmax_or_nan(x: Array, peak: Array, axis: int) -> Array:
    weights = jnp.exp(x - peak)
    return weights / weights.sum(axis, keepdims=True)


@_softmax_or_nan.defjvp
def _softmax_or_nan_jvp(axis: int, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    y, is_nan = _softmax_or_nan(*primals, axis), jnp.isinf(primals[1])
    # Masked before and after, so that neither forward nor reverse mode passes the NaN on.
    return y, jnp.where(is_nan, 0, _softmax_tangent(y, jnp.where(is_nan, 0, tangents[0]), axis))


def _softmax_tangent(y: Array, dx: Array, axis: int) -> Array:
    weighted = y * dx
    return weighted - y * weighted.sum(axis, keepdims=True)
