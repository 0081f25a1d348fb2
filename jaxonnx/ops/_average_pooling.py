"""Pooling by sums, and pooling over the whole image."""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    divided,
    flag,
    is_integer,
    is_symbolic,
    operator,
    require,
    require_rank,
    working_type,
)
from jaxonnx._kernels import GLOBAL_MEAN, POOLING, AutoPad, Window, integer_mean, mean_over, sliding_window
from jaxonnx._kernels.pooling import window_sum


@operator("AveragePool", channels_last=POOLING)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Array:
    """The mean of each window of `x`: `y[n, c, i] = mean(x[n, c, i * stride + k * dilation - pad])`.

    Half precision is summed in float32. Integers are exact, and round towards zero. The keywords are
    static.

    Args:
        x: (N, C, *spatial), with any number of spatial axes.
        kernel_shape, strides, pads, dilations, auto_pad, ceil_mode: As for `max_pool`.
        count_include_pad: The padding counts, as zeros. What `ceil_mode` adds beyond it never counts.

    Returns:
        (N, C, *output), in the type of `x`.

    >>> average_pool(np.array([[[1.0, 3.0, 8.0]]]), kernel_shape=[2], strides=[2], ceil_mode=True).tolist()
    [[[2.0, 8.0]]]
    """
    require_rank(x, "x", 3, or_more=True)
    window = sliding_window(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    counts_padding = flag(count_include_pad, "count_include_pad")
    if is_integer(x.dtype):
        counts = _tap_counts(window, counts_padding, np.dtype(np.int32))
        add_up = functools.partial(window_sum, window=window)
        return integer_mean(add_up, [x], counts, most=math.prod(window.kernel))
    y = window_sum(_floats(x), window)
    return divided(y, _tap_counts(window, counts_padding, y.dtype)).astype(x.dtype)


def _tap_counts(window: Window, counts_padding: bool, dtype: np.dtype) -> Array:
    """What each window's sum is divided by, (1, 1, *output)."""
    margins = window.pads if counts_padding else ((0, 0),) * window.rank
    if is_symbolic(window.size):
        size = tuple(n + sum(ends) for n, ends in zip(window.size, margins))
        counted = replace(window, size=size, pads=((0, 0),) * window.rank) if counts_padding else window
        return jnp.maximum(window_sum(jnp.ones((1, 1, *size), dtype), counted), 1)
    count = jnp.ones((), dtype)
    for axis, (n, (before, after)) in enumerate(zip(window.size, margins)):
        count = count[..., None] * np.maximum(window.taps_between(axis, -before, n + after), 1).astype(dtype)
    return count[None, None]


@operator("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Array:
    """The `p`-norm of each window of `x`: `sum(abs(x) ** p) ** (1 / p)`.

    Padding adds nothing, and the derivative at 0 is 0. The keywords are static.

    Args:
        x: (N, C, *spatial), with any number of spatial axes.
        kernel_shape, strides, pads, dilations, auto_pad, ceil_mode: As for `max_pool`.
        p: Positive.

    Returns:
        (N, C, *output), in the type of `x`.

    >>> lp_pool(np.array([[[3.0, -4.0, 0.0]]]), kernel_shape=[2]).tolist()
    [[[5.0, 4.0]]]
    """
    require_rank(x, "x", 3, or_more=True)
    window = sliding_window(x.shape[2:], kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return _root(window_sum(_powers(x, p), window), p).astype(x.dtype)


@operator("GlobalAveragePool", channels_last=GLOBAL_MEAN)
def global_average_pool(x: Tensor) -> Array:
    """The mean of each channel of `x`: (N, C, *spatial) becomes (N, C, 1, ..., 1).

    Half precision is summed in float32. Integers are exact, and round towards zero.

    >>> global_average_pool(np.array([[[1.0, 3.0], [0.0, 8.0]]])).tolist()
    [[[2.0], [4.0]]]
    """
    planes = _planes(x)
    return _pooled(mean_over(planes, range(2, planes.ndim)), x)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Array:
    """The `p`-norm of each channel of `x`: (N, C, *spatial) becomes (N, C, 1, ..., 1).

    It is `sum(abs(x) ** p) ** (1 / p)`, whose derivative at 0 is 0. `p` is positive and static.

    >>> global_lp_pool(np.array([[[3.0, -4.0]]])).tolist()
    [[[5.0]]]
    """
    planes = _planes(_powers(x, p))
    return _pooled(_root(planes.sum(range(2, planes.ndim)), p), x)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Array:
    """The maximum of each channel of `x`: (N, C, *spatial) becomes (N, C, 1, ..., 1).

    The first of tied maxima takes the whole gradient.

    >>> global_max_pool(np.array([[[1.0, 3.0], [8.0, 0.0]]])).tolist()
    [[[3.0], [8.0]]]
    """
    require(0 not in x.shape[2:], f"x of shape {x.shape}", "at least one pixel")
    y = _planes(x)
    for axis in reversed(range(2, y.ndim)):
        y = jnp.take_along_axis(y, y.argmax(axis, keepdims=True), axis)
    return _pooled(y, x)


def _floats(x: Tensor) -> Array:
    return jnp.asarray(x, working_type(x.dtype))


def _planes(x: Tensor) -> Array:
    """The spatial axes as one, unless they are symbolic: JAX cannot flatten sizes like (h - 2, w - 2)."""
    require_rank(x, "x", 2, or_more=True)
    return jnp.reshape(x, x.shape if is_symbolic(x.shape[2:]) else (*x.shape[:2], math.prod(x.shape[2:])))


def _pooled(y: Array, x: Tensor) -> Array:
    return y.reshape(x.shape[:2] + (1,) * (x.ndim - 2)).astype(x.dtype)


def _powers(x: Tensor, p: int) -> Array:
    require(p > 0, f"p={p}", "a positive number")
    x = _floats(x)
    return x**p if p % 2 == 0 else (x * jnp.sign(x)) ** p


def _root(total: Array, p: int) -> Array:
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))
