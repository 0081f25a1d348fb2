"""Steering XLA's loop fusion on CPUs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def apart(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, compiled by itself on a CPU: neither fused with its neighbours nor sharing work.

    A fused loop with a short inner axis does not vectorise, and a gather that two loops share is
    stored with all its indices. JAX 0.10 fuses across an optimization barrier, but not across a branch.
    """
    # Axes are merged at the border, or XLA would carry an operand's layout into the loop.
    flat, structure = jax.tree.flatten(operands)
    function = jax.jit(function)
    results = jax.eval_shape(function, *operands)

    @jax.jit
    def on_merged(*merged: Any) -> Any:
        restored = [x.reshape(jnp.shape(original)) for x, original in zip(merged, flat)]
        return jax.tree.map(_merged, function(*jax.tree.unflatten(structure, restored)))

    def never(*merged: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, on_merged(*merged))

    def in_branch(*merged: Any) -> Any:
        return lax.cond(lax.optimization_barrier(True), on_merged, never, *merged)

    merged = lax.platform_dependent(*map(_merged, flat), cpu=in_branch, default=on_merged)
    return jax.tree.map(lambda y, result: y.reshape(result.shape), merged, results)


def _merged(x: Any) -> Any:
    return lax.collapse(x, 1) if jnp.ndim(x) > 2 else x
