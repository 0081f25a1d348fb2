"""The sum of each window of (N, C, *spatial)."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_symbolic, with_vjp
from jaxonnx._kernels import AxisMap, Window, apply_maps

_MOST_SLICES = 8
# `gradient_by_reading` is faster if a kernel has this many taps for each window that reads a given pixel.
_FEWEST_TAPS_A_READER = 3.5
_LARGEST_TABLE = 2**20  # entries in a host table of the pixel that each tap of each window reads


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
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, kernel, strides, "VALID")


def gradient_by_reading(dy: Array, window: Window) -> Array:
    """Tuned: each pixel reads the few windows that it is in, where JAX would sum zeros between strides."""
    maps = {}
    for axis in reversed(range(window.rank)):
        size, pixels = window.size[axis], window.positions(axis)
        windows, is_inside = np.arange(len(pixels))[:, None], (pixels >= 0) & (pixels < size)
        maps[2 + axis] = AxisMap.of_entries(pixels, windows, is_inside, (size, len(pixels)))
    return apply_maps(dy, maps)


def _has_few_readers(window: Window) -> bool:
    axes = list(zip(window.kernel, window.strides, window.dilations, window.output))
    ratios = [k / min(-(-k * d // s), o) for k, s, d, o in axes if k > 1]
    largest = max(*window.size, *(k * o for k, *_, o in axes))
    return min(ratios, default=0) >= _FEWEST_TAPS_A_READER and largest <= _LARGEST_TABLE


def window_sum(x: Array, window: Window) -> Array:
    """Sum along one axis after another, each by the formulation that suits its kernel."""
    if 0 in (*x.shape, *window.output):
        return jnp.zeros(x.shape[:2] + window.output, x.dtype)
    if is_symbolic(window.size):
        return _sum_of_free_sizes(x, window)

    def forward(x: Array) -> Array:
        return _sum_by_axis(window.pad(x, 0), window)

    def vjp(arguments: Sequence[Array], wanted: tuple[int, ...], dy: Array) -> list[Array]:
        by_reading, plainly = (
            functools.partial(gradient_by_reading, window=window),
            jax.vjp(forward, *arguments)[1],
        )
        return [lax.platform_dependent(dy, cpu=by_reading, default=lambda dy: plainly(dy)[0])]

    return with_vjp(forward, vjp, (0, 0))(x) if _has_few_readers(window) else forward(x)


def _sum_of_free_sizes(x: Array, window: Window) -> Array:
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
    """`window.reach`. A symbolic axis is padded to just short of one more window, so JAX can count them."""
    axes = zip(window.size, window.kernel, window.strides, window.dilations, window.reach, window.output)
    return tuple(
        (lo, o * s + (k - 1) * d - lo - n if is_symbolic(window.size) else hi)
        for n, k, s, d, (lo, hi), o in axes
    )
