"""Removing rounding errors from values that should be whole, without touching their derivatives."""

import jax
import jax.numpy as jnp

from jaxonnx._core.values import Array


@jax.custom_jvp
def corrected(y: Array, where: Array, exact: Array) -> Array:
    """`y` with some entries replaced by the `exact` values that they round, with the derivatives of `y`."""
    return jnp.where(where, exact, y)


@corrected.defjvp
def _corrected_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return corrected(*primals), tangents[0]


def snapped(x: Array, tolerance: Array | float, together: tuple[int, ...] = ()) -> Array:
    """Round the entries within `tolerance` of a whole number. Along the axes `together`, all or none."""
    whole = jnp.round(x)
    return corrected(x, (jnp.abs(x - whole) <= tolerance).all(together, keepdims=True), whole)
