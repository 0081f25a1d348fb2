"""Displacement fields for registration. A flow is (N, *spatial, rank), in pixels, ordered (x, y, z)."""

from typing import Literal, get_args

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, Tensor, compiled, one_of, plain, require
from jaxonnx.spatial._coordinates import as_coordinates, require_field, slopes
from jaxonnx.spatial._sampling import warp

FlowPadding = Literal["border", "zeros", "wrap"]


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
    return lax.fori_loop(0, steps, lambda _, flow: compose(flow, flow, padding_mode=padding_mode), start)


@compiled
def jacobian_determinant(flow: Tensor) -> Array:
    """The local change of volume under `p -> p + flow[p]`. At 0 and below, the flow folds.

    It is `det(I + d flow / d p)`. Derivatives are central differences, one-sided at the edges.

    Args:
        flow: (N, *spatial, rank), in pixels, ordered (x, y, z).

    Returns:
        (N, *spatial).

    >>> jacobian_determinant(identity_grid((2, 2))).tolist()  # p -> 2 * p
    [[[4.0, 4.0], [4.0, 4.0]]]
    """
    require_field(flow, "flow")
    (flow,) = as_coordinates(flow)
    unit = jnp.eye(flow.shape[-1], dtype=flow.dtype)
    return _determinant([jnp.unstack(slope + row, axis=-1) for slope, row in zip(slopes(flow), unit)])


def _determinant(rows: list[tuple[Array, ...]]) -> Array:
    """By cofactors: a polynomial, so it is smooth where the matrix is singular."""
    if len(rows) == 1:
        return rows[0][0]
    minors = ([row[:i] + row[i + 1 :] for row in rows[1:]] for i in range(len(rows)))
    return jnp.asarray(sum((-1) ** i * rows[0][i] * _determinant(minor) for i, minor in enumerate(minors)))
