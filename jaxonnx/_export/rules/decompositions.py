"""QR by Householder reflections, and `eigh` and `svd` by Jacobi rotations, for real matrices."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim

from jaxonnx._core import Array, UnsupportedError, is_symbolic, surely
from jaxonnx._export.rules.indexing import take
from jaxonnx._export.rules.solvers import at, in_steps, on_matrices, places


def _scale_of(a: Array) -> Array:
    """Dividing by it keeps squares from overflowing or vanishing."""
    largest = jnp.abs(a).max()
    return lax.stop_gradient(jnp.where(largest > 0, largest, 1))


@on_matrices("geqrf", on="real")
def _reflections(a: Array) -> tuple[Array, Array]:
    """R with the reflections' vectors below it, and their factors, all with LAPACK's signs."""
    (rows, columns), count, scale = map(places, a.shape), min_dim(*a.shape), _scale_of(a)

    def reflect(state: tuple[Array, Array], k: Array) -> tuple[Array, Array]:
        a, factors = state
        column = at(a, k, 1)
        head, tail = at(column, k), jnp.where(rows > k, column, 0)
        rest = ((tail / scale) ** 2).sum()
        is_done = rest == 0
        length = scale * jnp.sqrt(jnp.where(is_done, 1, (head / scale) ** 2 + rest))
        new_head = jnp.where(head < 0, length, -length)
        factor = jnp.where(is_done, 0, (new_head - head) / new_head)
        vector = jnp.where(rows == k, 1, tail / (head - new_head))
        reflected = a - factor * vector[:, None] * (vector @ a)
        a = jnp.where(
            columns < k, a, jnp.where((columns == k) & (rows > k)[:, None], vector[:, None], reflected)
        )
        return a, jnp.where(places(count) == k, factor, factors)

    return in_steps(count, reflect, (a, jnp.zeros(count, a.dtype)))


@on_matrices("ormqr", on="real")
def _reflected(
    vectors: Array, factors: Array, x: Array, *, left: bool = True, transpose: bool = False
) -> Array:
    """The product of `x` with the Q of some reflections."""
    if not left:
        return _reflected(vectors, factors, x.T, transpose=not transpose).T
    rows = places(vectors.shape[0])

    def reflect(x: Array, k: Array) -> Array:
        vector = jnp.where(rows > k, at(vectors, k, 1), rows == k)
        return x - at(factors, k) * vector[:, None] * (vector @ x)

    return in_steps(factors.shape[0], reflect, x, reverse=not transpose) if factors.shape != (0,) else x


@on_matrices("householder_product", on="real")
def _householder_product(vectors: Array, factors: Array) -> Array:
    return _reflected(vectors, factors, jnp.eye(vectors.shape[0], vectors.shape[1], dtype=vectors.dtype))


@on_matrices("qr", on="real")
def _qr(a: Array, *, full_matrices: bool, pivoting: bool = False, **_: Any) -> tuple[Array, Array]:
    if pivoting:
        raise UnsupportedError("QR with pivoting has no ONNX form. Leave the pivoting out, or use an SVD")
    vectors, factors = _reflections(a)
    count = a.shape[0] if full_matrices else min_dim(*a.shape)
    return _reflected(vectors, factors, jnp.eye(a.shape[0], count, dtype=a.dtype)), jnp.triu(vectors[:count])


def _jacobi(
    a: Array, block: Callable[[Array, Array], tuple[Array, Array]], rotates_rows: bool
) -> tuple[Array, Array]:
    """`a @ v`, or `v.T @ a @ v`, and the orthogonal `v` that makes the columns' symmetric matrix diagonal.

    `block(a, partners)` gives that matrix's diagonal, and each column's entry for its partner. In a step
    every column turns with its partner, and in a sweep of n steps each meets all the others.
    """
    size = a.shape[1]
    columns = places(size)
    # Convergence is quadratic, but takes about log2(n) sweeps to set in, and more for values that lie close.
    doublings = 10 if is_symbolic(size) else math.ceil(math.log2(size))
    sweeps = 2 if doublings < 2 else 5 + doublings if a.dtype == np.float32 else 5 + 3 * doublings

    def rotate(state: tuple[Array, Array], partners: Array) -> tuple[tuple[Array, Array], None]:
        a, v = state
        diagonal, coupling = block(a, partners)
        gap, coupling = take(diagonal, partners, 0) - diagonal, coupling + take(coupling, partners, 0)
        # Couplings whose squares would vanish are far below the rounding of the largest entry.
        is_done = (partners == columns) | (jnp.abs(coupling) < 4 * math.sqrt(jnp.finfo(a.dtype).tiny))
        coupling = jnp.where(is_done, 1, coupling)
        sign = jnp.where(gap == 0, jnp.sign(partners - columns), jnp.sign(gap))
        tangent = jnp.where(is_done, 0, sign * coupling / (sign * gap + jnp.sqrt(gap**2 + coupling**2)))
        cos = lax.rsqrt(1 + tangent**2)

        def turned(x: Array) -> Array:
            return cos * (x - tangent * take(x, partners, 1))

        return (turned(turned(a).T) if rotates_rows else turned(a), turned(v)), None

    def sweep(state: tuple[Array, Array], _: Array) -> tuple[Array, Array]:
        return lax.scan(rotate, state, (columns[:, None] - columns) % size)[0]

    a, v = in_steps(sweeps, sweep, (a, jnp.eye(size, dtype=a.dtype)))
    return a, v


def _lengths(x: Array) -> Array:
    squares = (x * x).sum(0)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _require_all(subset: Any, count: Any) -> None:
    if subset not in (None, (0, count)):
        raise UnsupportedError("`subset_by_index` has no ONNX form. Compute all, and slice the result")


@on_matrices("eigh", on="real")
def _eigh(a: Array, *, lower: bool, subset_by_index: Any, **_: Any) -> tuple[Array, Array]:
    _require_all(subset_by_index, a.shape[0])
    rows = places(a.shape[0])[:, None]
    a = jnp.where((rows > rows.T) == lower, a, a.T)
    scale = _scale_of(a)

    def block(a: Array, partners: Array) -> tuple[Array, Array]:
        return jnp.where(rows == rows.T, a, 0).sum(0), jnp.where(rows == partners, a, 0).sum(0)

    vectors = _jacobi(a / scale, block, rotates_rows=True)[1]
    vectors /= _lengths(vectors)  # which the rotations' rounding has moved away from 1
    values = (vectors * (a @ vectors)).sum(0)
    order = jnp.argsort(values)
    return take(vectors, order, 1), take(values, order, 0)


@on_matrices("svd", on="real")
def _svd(a: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any) -> list[Array]:
    """Rotate the columns until they are orthogonal. Their lengths are then the singular values."""
    _require_all(subset_by_index, min_dim(*a.shape))
    is_wide = not surely(lambda: a.shape[0] >= a.shape[1]) and a.shape[0] <= a.shape[1]
    a, scale = a.T if is_wide else a, _scale_of(a)
    a, v = _jacobi(a / scale, lambda a, partners: ((a * a).sum(0), (a * take(a, partners, 1)).sum(0)), False)
    values = _lengths(a) / _lengths(v)
    order = jnp.argsort(-values)
    values = take(values, order, 0) * scale
    if not compute_uv:
        return [values]
    # QR also finds directions for the columns of length 0, and for those that a full matrix adds.
    q, r = _qr(take(a, order, 1), full_matrices=full_matrices)
    v = take(v / _lengths(v), order, 1) * jnp.where(jnp.diagonal(r) < 0, -1, 1)
    return [values, v, q.T] if is_wide else [values, q, v.T]
