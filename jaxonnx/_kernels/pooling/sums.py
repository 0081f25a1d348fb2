"""The sum of each window of (N, C, *spatial). JAX differentiates every formulation by itself."""

import functools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_symbolic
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
    if not is_symbolic(window.size):
        return _sum_by_axis(window.pad(x, 0), window)
    # JAX cannot transpose a strided read that might be empty, so each axis gets one window too many.
    ends = [(0, 0, 0)] * 2 + [(before, after + 1, 0) for before, after in decidable_reach(window)]
    roomy = replace(window, output=tuple(count + 1 for count in window.output))
    y = _sum_by_axis(lax.pad(x, np.zeros((), x.dtype), ends), roomy)
    return lax.slice(y, [0] * y.ndim, x.shape[:2] + window.output)


def _sum_by_axis(x: Array, window: Window) -> Array:
    for axis, taps in enumerate(window.kernel):
        x = (sum_plainly if taps <= _MOST_SLICES else sum_by_reduction)(x, window, axis)
    return x


def decidable_reach(window: Window) -> tuple[tuple[int, int], ...]:
    """`window.reach`. A symbolic axis gets all that adds no window, from which JAX can tell their number."""
    axes = zip(window.size, window.kernel, window.strides, window.dilations, window.reach, window.output)
    return tuple(
        (lo, o * s + (k - 1) * d - lo - n if is_symbolic(window.size) else hi)
        for n, k, s, d, (lo, hi), o in axes
    )
