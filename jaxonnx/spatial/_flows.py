"""Displacement fields for registration. A flow is (N, *spatial, rank), in pixels, ordered (x, y, z)."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import Array, Ints, Tensor, compiled, divided, is_symbolic, one_of, plain, require
from jaxonnx._kernels import read_beyond
from jaxonnx._kernels.sampler import Sampling, interpolate
from jaxonnx.spatial._coordinates import (
    as_coordinates,
    central_difference,
    extents,
    grid_shape,
    pixel_centres,
    require_field,
)
from jaxonnx.spatial._sampling import sample, warp

FlowPadding = Literal["border", "zeros", "wrap"]
Differences = Literal["central", "corners"]
_MOST_AT_ONCE, _SLABS = 2**22, 16  # a velocity of more elements is integrated a slab at a time


@compiled
def compose(first: Tensor, second: Tensor, *, padding_mode: FlowPadding = "border") -> Array:
    """The one flow that warps by `first` and then by `second`: `second[p] + first[p + second[p]]`.

    Args:
        first, second: (N, *spatial, rank), in pixels, ordered (x, y, z). `first` is read linearly.
        padding_mode: How `first` continues outside: "border", "zeros" or "wrap". Static.

    Returns:
        (N, *spatial, rank).

    >>> compose(np.array([[[0.0], [2.0]]]), np.array([[[0.5], [0.0]]])).tolist()
    [[[1.5], [2.0]]]
    """
    one_of(padding_mode, "padding_mode", get_args(FlowPadding))
    require_field(first, "first")
    first, second = as_coordinates(first, second)
    return second + plain(warp)(first, second, padding_mode=padding_mode, channels_last=True)


@compiled
def integrate_velocity(velocity: Tensor, *, steps: int = 7, padding_mode: FlowPadding = "border") -> Array:
    """The flow after following a stationary velocity field for unit time, by scaling and squaring.

    `velocity / 2**steps` is composed with itself `steps` times. A smooth velocity gives a flow that
    does not fold, and `-velocity` gives its inverse.

    Args:
        velocity: (N, *spatial, rank), in pixels, ordered (x, y, z).
        steps: From 0 to 64. Static.
        padding_mode: As for `compose`. Static.

    Returns:
        (N, *spatial, rank).

    >>> integrate_velocity(np.array([[[0.0], [-1.0]]]), steps=1).tolist()  # -0.5, then -0.25 more
    [[[0.0], [-0.75]]]
    """
    one_of(padding_mode, "padding_mode", get_args(FlowPadding))
    require(isinstance(steps, int) and 0 <= steps <= 64, f"steps={steps!r}", "an integer from 0 to 64")
    require_field(velocity, "velocity")
    start = as_coordinates(velocity)[0] * 0.5**steps
    if is_symbolic(start.shape) or start.size <= _MOST_AT_ONCE:
        return lax.fori_loop(0, steps, lambda _, flow: compose(flow, flow, padding_mode=padding_mode), start)
    planes, how = jnp.moveaxis(start, -1, 1), Sampling(padding=padding_mode)
    return jnp.moveaxis(lax.fori_loop(0, steps, lambda _, flow: _squared_in_slabs(flow, how), planes), 1, -1)


def _squared_in_slabs(planes: Array, how: Sampling) -> Array:
    """`compose` of an (N, rank, *spatial) flow with itself, in a third of the memory for its gradient."""
    rank, size = planes.shape[1:3]
    depth = -(-size // _SLABS)

    def squared(first: Array) -> Array:
        slab = lax.dynamic_slice_in_dim(planes, first, depth, axis=2)
        pixels = [lax.broadcasted_iota(np.int32, slab[:, 0].shape, 1 + axis) for axis in range(rank)]
        pixels[0] += first
        points = [pixel.astype(slab.dtype) + slab[:, rank - 1 - axis] for axis, pixel in enumerate(pixels)]
        return slab + interpolate(planes, points, how)

    firsts = np.arange(0, size, depth, dtype=np.int32)
    slabs = lax.map(jax.checkpoint(squared), np.minimum(firsts, size - depth))  # the last one may overlap
    rows = lax.collapse(jnp.moveaxis(slabs, 0, 2), 2, 4)
    overlap = len(firsts) * depth - size
    return (
        jnp.concatenate([rows[:, :, : firsts[-1]], rows[:, :, firsts[-1] + overlap :]], 2)
        if overlap
        else rows
    )


@compiled
def resize_flow(flow: Tensor, *, shape: Ints) -> Array:
    """The same motion for a resized image, as between the levels of a pyramid.

    The flow is read linearly at the new pixels' centres, and each component grows as its axis does.

    Args:
        flow: (N, *spatial, rank), in pixels, ordered (x, y, z).
        shape: The new (H, W) or (D, H, W). Static.

    Returns:
        (N, *shape, rank), in the new pixels.

    >>> resize_flow(np.ones((1, 1, 1, 2)), shape=(1, 2)).tolist()
    [[[[2.0, 1.0], [2.0, 1.0]]]]
    """
    require_field(flow, "flow")
    (flow,), sizes = as_coordinates(flow), grid_shape(shape)
    require(len(sizes) == flow.shape[-1], f"shape={sizes}", f"{flow.shape[-1]} sizes, as the flow has")
    old, new = (lax.broadcast_to_rank(extents(n, flow.dtype), flow.ndim) for n in (flow.shape[1:-1], sizes))
    points = (pixel_centres(sizes, flow.dtype) + 0.5) * divided(old, new) - 0.5
    return plain(sample)(flow, points, padding_mode="border", channels_last=True) * divided(new, old)


@compiled
def jacobian_determinant(flow: Tensor, *, differences: Differences = "central") -> Array:
    """The local change of volume under `p -> p + flow[p]`. At 0 and below, the flow folds.

    It is `det(I + d flow / d p)`.

    Args:
        flow: (N, *spatial, rank), in pixels, ordered (x, y, z).
        differences: "central" measures a smooth flow best, but skips the pixel itself, and so misses a fold
            between neighbours. "corners" is the least over each choice of the forward or backward difference
            on each axis, and finds those. Both are one-sided at the edges. Static.

    Returns:
        (N, *spatial).

    >>> jacobian_determinant(identity_grid((2, 2))).tolist()  # p -> 2 * p
    [[[4.0, 4.0], [4.0, 4.0]]]
    """
    one_of(differences, "differences", get_args(Differences))
    require_field(flow, "flow")
    (flow,) = as_coordinates(flow)
    rank = flow.shape[-1]
    axes = range(rank, 0, -1)  # x, y, z
    choices = (
        [central_difference(flow, a)] if differences == "central" else _one_sided(flow, a) for a in axes
    )
    units = jnp.expand_dims(jnp.eye(rank, dtype=flow.dtype), range(1, flow.ndim))
    rows = [[jnp.unstack(side + unit, axis=-1) for side in sides] for sides, unit in zip(choices, units)]
    return functools.reduce(jnp.minimum, map(determinant, itertools.product(*rows)))


def _one_sided(flow: Array, axis: int) -> list[Array]:
    """The backward and the forward difference. At an edge both are the one that exists."""
    size = flow.shape[axis]
    starts = (jnp.clip(jnp.arange(size) + step, 0, max_dim(size - 2, 0)) for step in (-1, 0))
    return [read_beyond(flow, i + 1, "edge", axis) - read_beyond(flow, i, "edge", axis) for i in starts]


def determinant(rows: Sequence[tuple[Array, ...]]) -> Array:
    """By cofactors: a polynomial, so it is smooth where the matrix is singular."""
    if len(rows) == 1:
        return rows[0][0]
    minors = ([row[:i] + row[i + 1 :] for row in rows[1:]] for i in range(len(rows)))
    return jnp.asarray(sum((-1) ** i * rows[0][i] * determinant(minor) for i, minor in enumerate(minors)))
