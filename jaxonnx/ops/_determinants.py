"""Det, with first and second derivatives that hold at singular matrices too."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, operator, require, widened


@operator("Det", since=11)
def det(x: Tensor) -> Array:
    """The determinant of each matrix: (..., M, M) -> (...).

    First and second derivatives hold at singular matrices too.

    >>> det(np.array([[1.0, 2.0], [3.0, 4.0]])).tolist()
    -2.0
    """
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], f"x of shape {x.shape}", "square matrices")
    return (_written_out if x.shape[-1] in (1, 2, 3) else _determinant)(widened(x)).astype(x.dtype)


def _written_out(x: Array) -> Array:
    """As a polynomial, so every derivative is right."""
    if x.shape[-1] == 1:
        return x[..., 0, 0]
    if x.shape[-1] == 2:
        return x[..., 0, 0] * x[..., 1, 1] - x[..., 0, 1] * x[..., 1, 0]
    return (x[..., 0, :] * jnp.cross(x[..., 1, :], x[..., 2, :])).sum(-1)


@jax.custom_jvp
def _determinant(x: Array) -> Array:
    return jnp.linalg.det(x)


@_determinant.defjvp
def _determinant_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX's own rule gives 0 for some singular matrices."""
    (x,), (dx,) = primals, tangents
    return _determinant(x), (_cofactors(x) * dx).sum((-2, -1))


@jax.custom_jvp
def _cofactors(x: Array) -> Array:
    value = _determinant(x)[..., None, None]
    u, s, vt = jnp.linalg.svd(x, full_matrices=False)
    others = _product_without(s, lambda terms: terms)
    singular = _orientation(u, vt) * ((u * others[..., None, :]) @ vt)
    return jnp.where(value == 0, singular, value * jnp.linalg.inv(x).mT)


@_cofactors.defjvp
def _cofactors_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The inverse's terms cancel as a matrix nears singularity, so there the SVD takes over."""
    (x,), (dx,) = primals, tangents
    size, fixed = x.shape[-1], lax.stop_gradient(x)
    condition = _largest_row_sum(fixed) * _largest_row_sum(jnp.linalg.inv(fixed))
    is_regular = condition < float(jnp.finfo(x.dtype).eps) ** -0.4
    # Where a formula is not used, it gets a matrix at which its own derivatives are finite.
    harmless = jnp.broadcast_to(np.diag(np.linspace(0.9, 1.1, size)).astype(x.dtype), x.shape)
    regular = _change_by_inverse(jnp.where(is_regular, x, harmless), dx)
    singular = _change_by_svd(jnp.where(is_regular, harmless, x), dx)
    return _cofactors(x), jnp.where(is_regular, regular, singular)


def _largest_row_sum(x: Array) -> Array:
    return jnp.abs(x).sum(-1, keepdims=True).max(-2, keepdims=True)


def _change_by_inverse(x: Array, dx: Array) -> Array:
    inverse = jnp.linalg.inv(x).mT
    trace = (inverse * dx).sum((-2, -1), keepdims=True)
    return _determinant(x)[..., None, None] * (trace * inverse - _chain(inverse, dx.mT, inverse))


def _change_by_svd(x: Array, dx: Array) -> Array:
    """In the singular vectors' bases `x` is diagonal, and each term lacks two of its singular values."""
    rows = _excess(x, -1)
    columns = _excess(x / rows, -2)
    u, s, vt = jnp.linalg.svd(x / rows / columns, full_matrices=False)
    log_scale = jnp.log(rows[..., 0]).sum(-1) + jnp.log(columns[..., 0, :]).sum(-1)
    eye = jnp.broadcast_to(np.eye(x.shape[-1], dtype=bool), x.shape)
    pairs = _product_without(s, lambda terms: terms[..., None] + terms[..., None, :], log_scale)
    pairs = jnp.where(eye, 0, pairs)
    step = _chain(u.mT, dx / rows / columns, vt.mT)
    diagonal = (pairs * jnp.where(eye, step, 0).sum(-2, keepdims=True)).sum(-1, keepdims=True)
    change = jnp.where(eye, diagonal, -pairs * step.mT)
    return _orientation(u, vt) * _chain(u, change, vt) / rows / columns


def _excess(x: Array, axis: int) -> Array:
    """How many times larger each row or column is than the median. A large one costs the SVD its digits."""
    heights = jnp.abs(lax.stop_gradient(x)).max(axis, keepdims=True)
    usual = jnp.median(heights, (-2, -1), keepdims=True)
    return jnp.where((heights > usual) & (usual > 0), heights / usual, 1)


def _product_without(s: Array, left_out: Callable[[Array], Array], log_scale: Array | float = 0.0) -> Array:
    """Products of all singular values but some, for which `left_out` adds up the terms that it is given.

    As sums of logarithms, so that a large matrix's do not overflow halfway.
    """
    is_zero = s == 0
    zeros, logs = is_zero.astype(s.dtype), jnp.log(jnp.where(is_zero, 1, s))

    def rest(total: Array, terms: Array) -> Array:
        some = left_out(terms)
        return jnp.expand_dims(total, tuple(range(total.ndim, some.ndim))) - some

    return jnp.exp(jnp.where(rest(zeros.sum(-1), zeros) > 0, -np.inf, rest(logs.sum(-1) + log_scale, logs)))


def _orientation(u: Array, vt: Array) -> Array:
    return jnp.sign(jnp.linalg.det(lax.stop_gradient(u @ vt)))[..., None, None]


def _chain(a: Array, b: Array, c: Array) -> Array:
    return jnp.matmul(jnp.matmul(a, b, precision="highest"), c, precision="highest")
