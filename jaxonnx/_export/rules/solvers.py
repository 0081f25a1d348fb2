"""Linear systems: LU, Cholesky and triangular solves, as loops with one step for each column.

Each rule is written for one matrix. A step updates all of it under a mask, so all steps have one shape.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim

from jaxonnx._core import Array, widened
from jaxonnx._export.rules.indexing import take
from jaxonnx._export.translating import Decorator, Operands, rewrite


def on_matrices(name: str, rank: int = 2, on: Operands = "both") -> Decorator:
    """Register a function of single matrices, whose first operand has `rank` axes, for batches of them."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @rewrite(name, on=on)
        def batched(*operands: Array, out: Any, **params: Any) -> Any:
            mapped: Any = functools.partial(function, **params)
            for _ in range(operands[0].ndim - rank):
                mapped = jax.vmap(mapped)
            results = jax.tree.leaves(mapped(*map(widened, operands)))
            return [y.astype(type_.dtype) for y, type_ in zip(results, jax.tree.leaves(out), strict=True)]

        return function

    return decorate


def in_steps(count: Any, step: Callable[[Any, Array], Any], state: Any, reverse: bool = False) -> Any:
    """The state after `step(state, k)` for each k below `count`."""
    return lax.scan(lambda state, k: (step(state, k), None), state, places(count), reverse=reverse)[0]


def places(count: Any) -> Array:
    return lax.iota(np.int32, count)


def at(x: Array, position: Array, axis: int = 0) -> Array:
    """`x[position]` along an axis, for a position that is known to be in range."""
    return x.at[(slice(None),) * axis + (position,)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _swapped(count: Any, i: Array, j: Array) -> Array:
    """The positions below `count`, with i and j exchanged."""
    return jnp.where(places(count) == i, j, jnp.where(places(count) == j, i, places(count)))


@on_matrices("lu")
def _lu(a: Array) -> tuple[Array, ...]:
    """Gaussian elimination with LAPACK's choice of pivots."""
    rows, columns = map(places, a.shape)
    count = min_dim(*a.shape)

    def eliminate(state: tuple[Array, ...], k: Array) -> tuple[Array, ...]:
        a, pivots, permutation = state
        column = at(a, k, 1)
        sizes = jnp.abs(column.real) + jnp.abs(column.imag) if jnp.iscomplexobj(a) else jnp.abs(column)
        best = jnp.where(rows >= k, sizes, -1).argmax().astype(np.int32)
        a, column, permutation = (at(x, _swapped(a.shape[0], k, best)) for x in (a, column, permutation))
        pivot = at(column, k)
        factors = (column / jnp.where(pivot == 0, 1, pivot))[:, None]
        reduced = jnp.where(columns == k, factors, a - factors * at(a, k))
        a = jnp.where((rows > k)[:, None] & (columns >= k), reduced, a)
        return a, jnp.where(places(count) == k, best, pivots), permutation

    return in_steps(count, eliminate, (a, places(count), rows))


@on_matrices("lu_pivots_to_permutation", rank=1)
def _permutation(pivots: Array, *, permutation_size: Any) -> Array:
    def swap(permutation: Array, k: Array) -> Array:
        return take(permutation, _swapped(permutation_size, k, at(pivots, k)), 0)

    return in_steps(pivots.shape[0], swap, places(permutation_size))


@on_matrices("triangular_solve")
def _substitute(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    a = a.conj() if conjugate_a else a
    if transpose_a == left_side:  # x @ a = b is a.T @ x.T = b.T
        a, lower = a.T, not lower
    rows = places(a.shape[0])[:, None]

    def solve_row(x: Array, k: Array) -> Array:
        column = at(a, k, 1)
        row = at(x, k) if unit_diagonal else at(x, k) / at(column, k)
        return jnp.where(
            rows == k, row, jnp.where(rows > k if lower else rows < k, x - column[:, None] * row, x)
        )

    x = in_steps(a.shape[0], solve_row, b if left_side else b.T, reverse=not lower)
    return x if left_side else x.T


@on_matrices("cholesky")
def _cholesky(a: Array) -> Array:
    """All NaN unless the matrix is positive definite, as in JAX."""
    rows = places(a.shape[0])

    def eliminate(a: Array, k: Array) -> Array:
        column = at(a, k, 1)
        pivot = at(column, k).real
        column = jnp.where(rows >= k, column, 0) * lax.rsqrt(jnp.where(pivot > 0, pivot, np.nan))
        return jnp.where(
            rows == k, column[:, None], a - column[:, None] * jnp.where(rows > k, column.conj(), 0)
        )

    return in_steps(a.shape[0], eliminate, a)


@on_matrices("cholesky_update", on="real")
def _cholesky_update(r: Array, w: Array) -> Array:
    """The upper factor of `r.T @ r + outer(w, w)`, by one rotation for each row."""
    rows = places(r.shape[0])

    def rotate(state: tuple[Array, Array], k: Array) -> tuple[Array, Array]:
        r, w = state
        row = at(r, k)
        length = jnp.hypot(at(row, k), at(w, k))
        cos, sin = (
            jnp.where(length == 0, 1, at(row, k) / length),
            jnp.where(length == 0, 0, at(w, k) / length),
        )
        return jnp.where((rows == k)[:, None] & (rows >= k), cos * row + sin * w, r), cos * w - sin * row

    return in_steps(r.shape[0], rotate, (r, w))[0]


@on_matrices("tridiagonal_solve", rank=1)
def _tridiagonal_solve(below: Array, diagonal: Array, above: Array, b: Array, **_: Any) -> Array:
    """Elimination that exchanges neighbouring rows for the larger pivot. A row is (3 coefficients, *b)."""
    above = jnp.where(places(above.shape[0]) == above.shape[0] - 1, 0, above)
    rows = jnp.concatenate([jnp.stack([below, diagonal, above], 1), b], 1)

    def without_first(row: Array) -> Array:
        return jnp.concatenate([row[1:3], jnp.zeros(1, row.dtype), row[3:]])

    def eliminate(upper: Array, lower: Array) -> tuple[Array, Array]:
        swaps = jnp.abs(lower[0]) > jnp.abs(upper[0])
        pivot, other = jnp.where(swaps, lower, upper), jnp.where(swaps, upper, lower)
        return without_first(other - other[0] / pivot[0] * pivot), pivot

    def substitute(later: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        x = (row[3:] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    last, reduced = lax.scan(eliminate, without_first(rows[0]), rows[1:])
    zeros = jnp.zeros_like(b[0])
    return lax.scan(substitute, (zeros, zeros), jnp.concatenate([reduced, last[None]]), reverse=True)[1]


rewrite("symmetric_product")(lambda a, c, *, alpha, beta, **_: alpha * a @ a.mT + beta * c)
