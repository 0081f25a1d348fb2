"""The sum of each window of (N, C, *spatial). JAX differentiates every formulation by itself."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array
from jaxonnx._kernels import Window

_MOST_SLICES = 8


def sum_plainly(padded: Array, window: Window, axis: int) -> Array:
    """The definition, along one spatial axis: add up what each tap reads."""
    return functools.reduce(jnp.add, (window.shifted(padded, axis, k) for k in range(window.kernel[axis])))


def sum_by_reduction(padded: Array, window: Window, axis: int) -> Array:
    """Tuned for long kernels: the program does not grow with the taps."""
    taps, dilation, at = window.kernel[axis], window.dilations[axis], 2 + axis
    if dilation == 1:
        return _running_sum(padded, at, taps, window.strides[axis])
    # reduce_window cannot be differentiated with a dilation. In rows of that length, taps are neighbours.
    rows, config = -(-padded.shape[at] // dilation), [(0, 0, 0)] * padded.ndim
    config[at] = (0, rows * dilation - padded.shape[at], 0)
    x = lax.pad(padded, np.zeros((), padded.dtype), config)
    x = _running_sum(x.reshape(*x.shape[:at], rows, dilation, *x.shape[at + 1 :]), at, taps, 1)
    return window.shifted(lax.collapse(x, at, at + 2), axis, 0)


def _running_sum(x: Array, axis: int, taps: int, stride: int) -> Array:
    kernel, strides = ([n if other == axis else 1 for other in range(x.ndim)] for n in (taps, stride))
    return lax.reduce_window(x, 0.0, lax.add, kernel, strides, "VALID")


def window_sum(x: Array, window: Window) -> Array:
    """Sum along one axis after another, each by the formulation that suits its kernel."""
    if 0 in (*x.shape, *window.output):
        return jnp.zeros(x.shape[:2] + window.output, x.dtype)
    x = window.pad(x, 0)
    for axis, taps in enumerate(window.kernel):
        x = (sum_plainly if taps <= _MOST_SLICES else sum_by_reduction)(x, window, axis)
    return x
