"""Displacement fields for registration. A flow is (N, *spatial, rank), in pixels, ordered (x, y, z)."""

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, Tensor, compiled, one_of, plain, require
from jaxonnx.spatial._coordinates import as_coordinates, require_field, slopes
from jaxonnx.spatial._sampling import warp

_PADDINGS = ("border", "zeros", "wrap")


@compiled
def compose(first: Tensor, second: Tensor, *, padding_mode: str = "border") -> Array:
    """The one flow that warps by `first` and then by `second`: `second[p] + first[p + second[p]]`.

    `first` is read linearly, and `padding_mode` continues it outside: "border", "zeros" or "wrap".
    """
    one_of(padding_mode, "padding_mode", _PADDINGS)
    require_field(first, "first")
    first, second = as_coordinates(first, second)
    return second + plain(warp)(first, second, padding_mode=padding_mode, channels_last=True)


@compiled
def integrate_velocity(velocity: Tensor, *, steps: int = 7, padding_mode: str = "border") -> Array:
    """The flow after following a stationary velocity field for unit time, by scaling and squaring.

    `velocity / 2**steps` is composed with itself `steps` times. A smooth velocity gives a flow that
    does not fold, and `-velocity` gives its inverse. `padding_mode` is as for `compose`.
    """
    one_of(padding_mode, "padding_mode", _PADDINGS)
    require(isinstance(steps, int) and 0 <= steps <= 64, f"steps={steps!r}", "an integer from 0 to 64")
    require_field(velocity, "velocity")
    start = as_coordinates(velocity)[0] * 0.5**steps
    return lax.fori_loop(0, steps, lambda _, flow: compose(flow, flow, padding_mode=padding_mode), start)


@compiled
def jacobian_determinant(flow: Tensor) -> Array:
    """The local change of volume under `p -> p + flow[p]`, as (N, *spatial). At 0 and below, it folds.

    Derivatives are central differences, one-sided at the edges.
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
