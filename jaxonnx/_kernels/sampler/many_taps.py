"""A CPU's formulations for four taps on each axis. LLVM vectorises no loop with that many gathers.

Each has a forward pass, and the points' gradient along some `axes` for the cotangent `dy`.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, in_parts, unfused_squeezed
from jaxonnx._kernels.sampler.backward import Points, derivative_along
from jaxonnx._kernels.sampler.definition import (
    Sampling,
    Tap,
    all_taps,
    blend,
    first_tap,
    read_planes,
    take,
    tap_weights,
)
from jaxonnx._kernels.sampler.spline import extended

MARGIN = 5  # the farthest that a tap of a folded point lies outside the image
_OUTER_ROWS, _MIDDLE_ROWS = (0, 3), (1, 2)


# With many channels, a tap reads them all as one vector: 2 to 5 times faster, transposes included.


def blend_vectors(how: Sampling, x: Array, *points: Array) -> Array:
    loop = functools.partial(_blend_vectors, how, x.shape[2:])
    table = lax.collapse(x, 2).mT

    def of_some(*points: Array) -> Array:
        return unfused_squeezed(loop, table, *points).mT

    return in_parts(of_some, *points, axis=-1, cost=x.shape[1])


def point_gradients_of_vectors(
    how: Sampling, x: Array, points: Points, axes: list[int], dy: Array
) -> list[Array]:
    table = lax.collapse(x, 2).mT

    def loop(axis: int, table: Array, dy: Array, *points: Array) -> Array:
        return derivative_along(functools.partial(_blend_vectors, how, x.shape[2:], table), points, axis) * dy

    def of_some(dy: Array, *points: Array) -> Array:
        products = (unfused_squeezed(functools.partial(loop, a), table, dy.mT, *points) for a in axes)
        return jnp.stack([product.sum(2) for product in products])

    return [*jnp.unstack(in_parts(of_some, dy, *points, axis=-1, cost=len(axes)))]


def _blend_vectors(how: Sampling, sizes: tuple[int, ...], table: Array, *points: Array) -> Array:
    """From (N, pixels, C) to (N, P, C)."""
    taps = all_taps([c[..., None] for c in points], sizes, how)
    return blend(lambda index: take(table, index[..., 0]), taps, sizes, how)


# With few channels, a 2-D image gets a margin, so that no tap needs a bounds check. One loop reads the outer
# two rows of taps, and another the middle two. That is twice as fast.


def blend_row_pairs(how: Sampling, x: Array, *points: Array) -> Array:
    of_some = functools.partial(_both_pairs, functools.partial(_row_pair, how), _with_margin(how, x))
    return in_parts(of_some, *points, axis=-1, cost=x.shape[1])


def point_gradients_of_row_pairs(
    how: Sampling, x: Array, points: Points, axes: list[int], dy: Array
) -> list[Array]:
    x = _with_margin(how, x)

    def derivative_of_pair(axis: int, rows: Sequence[int], x: Array, corner: Array, *rest: Array) -> Array:
        return sum(
            rest[2:], derivative_along(functools.partial(_row_pair, how, rows, x, corner), rest[:2], axis)
        )

    def of_some(dy: Array, *points: Array) -> Array:
        derivatives = (_both_pairs(functools.partial(derivative_of_pair, a), x, *points) for a in axes)
        return jnp.stack([sum(jnp.unstack(along_axis * dy, axis=1)) for along_axis in derivatives])

    return [*jnp.unstack(in_parts(of_some, dy, *points, axis=-1, cost=len(axes)))]


def _with_margin(how: Sampling, x: Array) -> Array:
    for axis in range(2):
        x = extended(x, MARGIN, axis + 2, how.along(axis))
    return x


def _both_pairs(pair: Callable[..., Array], x: Array, down: Array, across: Array) -> Array:
    row, column = (first_tap(c, "cubic")[0] + MARGIN for c in (down, across))
    operands = (x, (row * x.shape[3] + column).astype(np.uint32), down, across)
    outer = unfused_squeezed(functools.partial(pair, _OUTER_ROWS), *operands)
    return unfused_squeezed(functools.partial(pair, _MIDDLE_ROWS), *operands, outer)


def _row_pair(how: Sampling, rows: Sequence[int], x: Array, corner: Array, *rest: Array) -> Array:
    """`rest` is the two coordinates, and then what the other rows gave, if they came first."""
    down, across = (tap_weights(first_tap(c, how.mode)[1], how.mode) for c in rest[:2])
    taps = [
        [Tap(jnp.uint32(i), jnp.ones(corner.shape, bool), weights[i]) for i in places]
        for weights, places in ((down, rows), (across, range(4)))
    ]
    planes, (height, width) = lax.collapse(x, 2), x.shape[2:]
    corner = jnp.minimum(corner, (height - 3) * width - 4)  # removes bounds checks
    how = how if rest[2:] else Sampling(how.mode)  # only the middle rows can copy a whole position
    return blend(lambda offset: read_planes(planes, corner + offset), taps, (height, width), how, *rest[2:])
