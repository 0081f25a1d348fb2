"""The correlation of two images within a window around each pixel.

The usual `mean(a * a) - mean(a) ** 2` cancels in float32 where values are large and nearly flat, as in a CT
scan. Here the windows grow along one axis at a time, and only differences between neighbours are multiplied.
"""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, computed_once, with_vjp

_FLAT = 1e-6  # of an image's largest value; a smaller spread is what rounding leaves after a warp
Window = tuple[int, ...]


def squared_correlations(a: Array, b: Array, weights: Array | None, window: Window) -> Array:
    """(N, C, *spatial), from two images of that shape. Pixels of weight 0 do not set their scale."""
    forward, gradients = (
        functools.partial(_squared_correlations, window),
        functools.partial(_gradients, window),
    )
    return with_vjp(forward, gradients, (0,) * 5)(a, b, _scale(a, weights), _scale(b, weights))


def _scale(x: Array, weights: Array | None) -> Array:
    """1 over each channel's largest value. In those units the derivatives cannot overflow."""
    size = jnp.abs(lax.stop_gradient(x))
    size = size if weights is None else jnp.where(weights == 0, 0, size)
    largest = size.max(range(2, x.ndim), keepdims=True)
    return 1 / jnp.where(largest < 1e-15, 1, largest)


def _squared_correlations(window: Window, *images_and_scales: Array) -> Array:
    _, _, variance_a, variance_b, covariance = _statistics(window, *images_and_scales)
    return (covariance / variance_a) * (covariance / variance_b)


def _statistics(window: Window, a: Array, b: Array, scale_a: Array, scale_b: Array) -> list[Array]:
    """Each window's two means, and then its two variances and its covariance after scaling."""
    state = [a, b]
    for axis, length in enumerate(window, start=2):
        state = _merged(axis, length, *state)
    mean_a, mean_b, aa, bb, ab = state
    return [mean_a, mean_b, aa * scale_a**2 + _FLAT**2, bb * scale_b**2 + _FLAT**2, ab * (scale_a * scale_b)]


def _merged(axis: int, length: int, mean_a: Array, mean_b: Array, *moments: Array) -> list[Array]:
    """The means and second moments of `length` neighbouring windows together, from those of each.

    By the law of total variance, that is the mean of their variances plus the variance of their means.
    """
    is_inside, share = _shifted(_ones_along(axis, mean_a) > 0, axis, length), _share(axis, length, mean_a)

    def from_centre(x: Array) -> list[Array]:
        return [jnp.where(inside, y - x, 0) for inside, y in zip(is_inside, _shifted(x, axis, length))]

    steps = from_centre(mean_a), from_centre(mean_b)
    shifts = [computed_once(_sum(step) * share) for step in steps]
    merged = [mean_a + shifts[0], mean_b + shifts[1]]
    for place, (i, j) in enumerate([(0, 0), (1, 1), (0, 1)]):
        within = _shifted(moments[place], axis, length) if moments else []
        total = _sum([*map(jnp.multiply, steps[i], steps[j]), *within])
        merged.append(computed_once(total * share - shifts[i] * shifts[j]))
    return merged


def _gradients(window: Window, arguments: Sequence[Array], wanted: tuple[int, ...], dy: Array) -> list[Array]:
    """The reverse pass, in a fraction of the time and memory that JAX's own takes.

    A window gives its pixel `p` of image `x` the gradient `pull * (y[p] - mean y) - push * (x[p] - mean x)`,
    where `y` is the other image. Those are summed one axis at a time, again from differences alone.
    """
    images, scales = arguments[:2], arguments[2:]
    *means, variance_a, variance_b, covariance = _statistics(window, *arguments)
    for axis, length in enumerate(window, start=2):
        dy = dy * _share(axis, length, dy)
    common = 2 * dy * (covariance / variance_a) / variance_b

    def gradient(own: int) -> Array:
        x, y = images[own], images[1 - own]
        pull = common * (scales[0] * scales[1])
        push = common * (covariance / (variance_a, variance_b)[own]) * scales[own] ** 2
        total = pull * (y - means[1 - own]) - push * (x - means[own])
        for axis, length in enumerate(window, start=2):
            stored = (*map(computed_once, (total, pull, push)), x, y)
            totals, pulls, pushes, xs, ys = (_shifted(v, axis, length) for v in stored)
            total = _sum(totals[k] + pulls[k] * (y - ys[k]) - pushes[k] * (x - xs[k]) for k in range(length))
            pull, push = _sum(pulls), _sum(pushes)
        return computed_once(total)

    return [gradient(i) if i < 2 else jnp.zeros_like(arguments[i]) for i in wanted]


def _shifted(x: Array, axis: int, length: int) -> list[Array]:
    """For each place in a window along an axis, what lies there. Beyond the image that is 0."""
    padded = jnp.pad(x, [(length // 2,) * 2 if i == axis else (0, 0) for i in range(x.ndim)])
    return [lax.slice_in_dim(padded, k, k + x.shape[axis], axis=axis) for k in range(length)]


def _share(axis: int, length: int, like: Array) -> Array:
    """1 over how many of a window's places along an axis lie within the image."""
    return 1 / _sum(_shifted(_ones_along(axis, like), axis, length))


def _ones_along(axis: int, like: Array) -> Array:
    return jnp.ones([size if i == axis else 1 for i, size in enumerate(like.shape)], like.dtype)


def _sum(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)
