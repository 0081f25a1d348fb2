"""The correlation of two images within a window around each pixel.

The usual `mean(a * a) - mean(a) ** 2` cancels in float32 where values are large and nearly flat, as in a CT
scan. Here the windows grow along one axis at a time, and only differences between neighbours are squared.
"""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, computed_once

_FLAT = 1e-6  # of an image's largest value. A smaller spread is what rounding leaves after a warp


def squared_correlations(a: Array, b: Array, weights: Array | None, window: Sequence[int]) -> Array:
    """(N, C, *spatial), from two images of that shape. `weights` says which pixels set their scale."""
    unit_a, unit_b = (_largest(x, weights) for x in (a, b))
    aa, bb, ab = _moments(a, b, window)
    aa, bb, ab = aa / unit_a**2 + _FLAT**2, bb / unit_b**2 + _FLAT**2, ab / (unit_a * unit_b)
    return (ab / aa) * (ab / bb)


def _largest(x: Array, weights: Array | None) -> Array:
    size = jnp.abs(lax.stop_gradient(x))
    size = (size if weights is None else jnp.where(weights == 0, 0, size)).max(
        range(2, x.ndim), keepdims=True
    )
    return jnp.where(size < 1e-15, 1, size)


def _moments(a: Array, b: Array, window: Sequence[int]) -> list[Array]:
    """The variances of `a` and `b`, and their covariance, in the window around each pixel."""
    state = [a, b]
    for axis, length in enumerate(window, start=2):
        state = _merged(axis, length, *state)
    return state[2:]


def _merged(axis: int, length: int, mean_a: Array, mean_b: Array, *moments: Array) -> list[Array]:
    """The means and moments of `length` neighbouring windows together, from those of each.

    By the law of total variance, that is the mean of their variances plus the variance of their means.
    """
    is_inside = _shifted(
        jnp.ones([n if i == axis else 1 for i, n in enumerate(mean_a.shape)], bool), axis, length
    )
    share = 1 / sum(inside.astype(mean_a.dtype) for inside in is_inside)

    def mean(terms: Iterable[Array]) -> Array:
        return computed_once(functools.reduce(jnp.add, terms) * share)

    def from_centre(x: Array) -> list[Array]:
        return [jnp.where(inside, y - x, 0) for inside, y in zip(is_inside, _shifted(x, axis, length))]

    steps = from_centre(mean_a), from_centre(mean_b)
    shifts = [mean(step) for step in steps]
    new = [
        mean(map(jnp.multiply, steps[i], steps[j])) - shifts[i] * shifts[j]
        for i, j in ((0, 0), (1, 1), (0, 1))
    ]
    if moments:
        new = [between + mean(_shifted(within, axis, length)) for between, within in zip(new, moments)]
    return [computed_once(x) for x in (mean_a + shifts[0], mean_b + shifts[1], *new)]


def _shifted(x: Array, axis: int, length: int) -> list[Array]:
    """For each place in a window, what lies there. Beyond the image that is 0."""
    padded = jnp.pad(x, [(length // 2,) * 2 if i == axis else (0, 0) for i in range(x.ndim)])
    return [lax.slice_in_dim(padded, k, k + x.shape[axis], axis=axis) for k in range(length)]
