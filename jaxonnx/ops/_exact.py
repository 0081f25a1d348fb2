"""Arithmetic that XLA's simplifier cannot turn into something else."""

import jax.numpy as jnp

from jaxonnx.ops._values import Array, Tensor


def divided(x: Array, divisor: Tensor) -> Array:
    """`x / divisor`, correctly rounded.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, which moves ties to the
    wrong side. A divisor that depends on `x` is neither, and still fuses.
    """
    return x / jnp.where(jnp.isnan(x), x, divisor)
