"""Loops whose length is traced or symbolic, but which reverse mode can still differentiate."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core.values import Array

Carry = TypeVar("Carry")
_BRANCHING = 8


@jax.custom_batching.custom_vmap
def largest_of_batch(counts: Array) -> Array:
    return counts.max(initial=0)


@largest_of_batch.def_vmap
def _largest_of_all(axis_size: int, batched: list[bool], counts: Array) -> tuple[Array, bool]:
    # With one count for the whole batch, `cond` still skips work instead of running both branches.
    return largest_of_batch(counts), False


def bounded_loop(step: Callable[[Array, Carry], Carry], state: Carry, counts: Array, bound: int) -> Carry:
    """Run `state = step(i, state)` for `i` up to the largest of `counts`, which is at most `bound`.

    `step` must ignore an `i` past an element's own count. The steps run in nested, checkpointed scans
    that skip what is past the count. So time grows with the count, and memory with the bound's logarithm.
    Inside `shard_map`, `state` and all that `step` reads must be `varying_like` the counts.
    """
    total = largest_of_batch(counts)

    def run(first: Array, state: Carry, span: int) -> Carry:
        if span == 1:
            return step(first, state)
        part = span // _BRANCHING

        @jax.checkpoint
        def branch(state: Carry, start: Array) -> tuple[Carry, None]:
            return lax.cond(start < total, lambda s: run(start, s, part), lambda s: s, state), None

        return lax.scan(branch, state, first + part * jnp.arange(_BRANCHING, dtype=np.int32))[0]

    return run(jnp.int32(0), state, _BRANCHING ** math.ceil(math.log(max(bound, 2), _BRANCHING)))


def step_by_step(combine: Callable[..., Array], neutral: float, x: Array, axis: int) -> tuple[Array, Array]:
    """The total along `axis`, and the running totals. JAX's own derivatives need the length as a number."""
    rows = jnp.moveaxis(x, axis, 0)
    first = jnp.full(rows.shape[1:], neutral, x.dtype)
    total, running = lax.scan(lambda total, row: (combine(total, row),) * 2, first, rows)
    return total, jnp.moveaxis(running, 0, axis)
