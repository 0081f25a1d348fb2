"""Formulations for GPUs and TPUs, which launch few kernels, run no loop, and store little but the points.

Without the barriers XLA would store every tap, to share it between two results.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array
from jaxonnx._kernels.sampler.backward import add_rows, chosen_tap, derivative_along
from jaxonnx._kernels.sampler.definition import TAP_COUNT, Sampling, sample_plainly

_MOST_TAPS_A_SCATTER = 16  # XLA may store an index and a weight for each


def sample_stacked(how: Sampling, x: Array, *points: Array) -> Array:
    """One kernel computes all the positions, and one reads the image at them."""
    return sample_plainly(how, x, *jnp.unstack(_stored(points)))


def _stored(points: Sequence[Array]) -> Array:
    return lax.optimization_barrier(jnp.stack(points))


def point_gradients_by_axis(
    how: Sampling, x: Array, points: Sequence[Array], axes: list[int], dy: Array
) -> list[Array]:
    """The points' gradient. Each axis reads the taps again, so that none is stored."""
    derivatives, stack = [], _stored(points)
    for axis in axes:
        x, stack, dy = lax.optimization_barrier((x, stack, dy))
        derivatives.append(
            (derivative_along(functools.partial(sample_plainly, how, x), jnp.unstack(stack), axis) * dy).sum(
                1
            )
        )
    return derivatives


def scatter_at_once(how: Sampling, sizes: tuple[int, ...], points: Sequence[Array], dy: Array) -> Array:
    """The image's gradient, (N, C, pixels). All taps go into one scatter, or 16 at a time."""
    stack, dy = lax.optimization_barrier((_stored(points), dy))
    digits = np.indices((TAP_COUNT[how.mode],) * len(sizes), np.int32).reshape(len(sizes), 1, -1, 1)

    def add(total: Array, digits: Any) -> Array:
        index, weight = chosen_tap(how, sizes, digits, jnp.unstack(stack[:, :, None]))
        shares = dy[:, :, None] * weight[:, None]
        return jax.vmap(add_rows)(total, jnp.broadcast_to(index[:, None], shares.shape), shares)

    blank = jnp.zeros_like(dy, shape=(*dy.shape[:2], math.prod(sizes)))
    groups = np.stack(np.split(digits, max(digits.shape[2] // _MOST_TAPS_A_SCATTER, 1), axis=2))
    if len(groups) == 1:
        return add(blank, groups[0])
    return lax.scan(lambda total, group: (add(total, group), None), blank, groups)[0]
