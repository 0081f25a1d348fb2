"""Running sums along an axis. The definition is `lax.cumsum`."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_float, is_symbolic, opaque, varying_like, with_vjp

_BLOCK = 8
_FEWEST_ELEMENTS = 2**16


def sums_by_block(x: Array, axis: int, reverse: bool) -> Array:
    """Tuned: a loop adds up the totals of short blocks, and one vectorised pass adds each block's terms.

    XLA's own form gives every element a window, which it sums without vectors.
    """

    def total(parts: list[Array]) -> Array:
        return functools.reduce(lax.add, parts[::-1] if reverse else parts)

    length, ends = x.shape[axis], [(0, 0, 0)] * x.ndim
    ends[axis] = (0, -length % _BLOCK, 0)
    blocks = lax.pad(x, np.zeros((), x.dtype), ends)
    blocks = blocks.reshape(*x.shape[:axis], -1, _BLOCK, *x.shape[axis + 1 :])
    terms = [lax.index_in_dim(blocks, i, axis + 1) for i in range(_BLOCK)]
    place, zeros = lax.broadcasted_iota(np.int32, blocks.shape, axis + 1), jnp.zeros_like(blocks)
    shares = [
        lax.select(place <= i if reverse else place >= i, jnp.broadcast_to(term, blocks.shape), zeros)
        for i, term in enumerate(terms)
    ]
    y = total(shares) + _sums_before(total(terms), axis, reverse)
    return lax.slice_in_dim(lax.collapse(y, axis, axis + 2), 0, length, axis=axis)


def _sums_before(x: Array, axis: int, reverse: bool) -> Array:
    """Kahan's summation, so that the rounding error does not grow with the length."""

    def add(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        total, excess = state
        new = opaque(total + (row - excess))
        excess = (new - total) - (row - excess)
        return (new, lax.select(jnp.isfinite(excess), excess, zero)), total

    rows = jnp.moveaxis(x, axis, 0)
    zero = varying_like(jnp.zeros(rows.shape[1:], x.dtype), x)
    return jnp.moveaxis(lax.scan(add, (zero, zero), rows, reverse=reverse)[1], 0, axis)


def running_sums(x: Array, axis: int, reverse: bool) -> Array:
    """`lax.cumsum` of real numbers, by the formulation that suits their shape."""
    plainly, by_block = (
        functools.partial(f, axis=axis, reverse=reverse) for f in (lax.cumsum, sums_by_block)
    )
    if is_symbolic(x.shape) or x.size < _FEWEST_ELEMENTS or x.shape[axis] < 2 * _BLOCK:
        return plainly(x)

    def forward(x: Array) -> Array:
        return lax.platform_dependent(x, cpu=by_block, default=plainly)

    def vjp(arguments: Sequence[Array], wanted: tuple[int, ...], dy: Array) -> list[Array]:
        return [running_sums(dy, axis, not reverse)]

    return with_vjp(forward, vjp, None)(x) if is_float(x.dtype) else forward(x)
