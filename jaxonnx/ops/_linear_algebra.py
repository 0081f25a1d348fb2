"""Matrix products and determinants. Products follow JAX's `default_matmul_precision`."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx.ops._activations import require_broadcast
from jaxonnx.ops._checks import require, require_integers, require_rank
from jaxonnx.ops._dtypes import canonical, is_float, widened
from jaxonnx.ops._gathering import check_positions
from jaxonnx.ops._registry import operator
from jaxonnx.ops._values import Array, Tensor


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Array:
    """`a @ b`, with NumPy's rules for vectors and batches."""
    return jnp.matmul(a, b)


@operator("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Array:
    """`alpha * a @ b + beta * c`, for a: (..., K) and b: (K, N) once they are transposed as asked."""
    require_rank(a, "a", 1, or_more=True)
    require_rank(b, "b", 2)
    wide = widened(a).dtype
    product = jnp.matmul(
        a.mT if trans_a and a.ndim > 1 else a, b.T if trans_b else b, preferred_element_type=wide
    )
    if not is_float(wide) and not (float(alpha).is_integer() and float(beta).is_integer()):
        wide = canonical(np.float64)
    y = product.astype(wide) * np.array(alpha).astype(wide)
    if c is not None:
        require_broadcast(c, "c", y.shape)
        if beta != 0:
            y += c.astype(wide) * np.array(beta).astype(wide)
    return y.astype(a.dtype)


@operator("Einsum", since=12)
def einsum(*inputs: Tensor, equation: str) -> Array:
    """Sums of products in Einstein's notation, such as `"bij,bjk->bik"`."""
    terms = equation.replace(" ", "")
    term = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
    valid = re.fullmatch(f"{term}(,{term})*(->{term})?", terms) and terms.count(",") + 1 == len(inputs)
    require(valid, f"equation={equation!r}", f"one term of letters for each of the {len(inputs)} inputs")
    return jnp.einsum(terms, *inputs).astype(jnp.result_type(*inputs))


@operator("Det", since=11)
def det(x: Tensor) -> Array:
    """The determinant of each matrix: (..., M, M) -> (...)."""
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], f"x of shape {x.shape}", "square matrices")
    closed_form = x.shape[-1] in (0, 2, 3)
    return (jnp.linalg.det if closed_form else _determinant)(widened(x)).astype(x.dtype)


@jax.custom_jvp
def _determinant(x: Array) -> Array:
    return jnp.linalg.det(x)


@_determinant.defjvp
def _determinant_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX's own rule gives 0 for some singular matrices. Their cofactors come from the SVD instead."""
    (x,), (tangent,) = primals, tangents
    value, eye = _determinant(x), np.eye(x.shape[-1], dtype=x.dtype)
    scale = value[..., None, None]
    regular = scale * jnp.linalg.inv(jnp.where(scale == 0, eye, x)).mT
    u, s, vt = jnp.linalg.svd(jax.lax.stop_gradient(x), full_matrices=False)
    others = jnp.where(eye == 1, 1, s[..., None, :]).prod(-1)
    singular = jnp.linalg.det(u @ vt)[..., None, None] * ((u * others[..., None, :]) @ vt)
    return value, (jnp.where(scale == 0, singular, regular) * tangent).sum((-2, -1))


def _check_groups(x: Tensor, weights: Tensor, group_indices: Tensor, *_: Tensor, **__: int) -> None:
    require(np.ndim(weights) == 3, f"weights of shape {np.shape(weights)}", "rank 3")
    check_positions(group_indices, np.shape(weights)[0], "group")


@operator("GroupedMatMul", since=29, check=_check_groups)
def grouped_matmul(
    x: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor | None = None, *, trans_b: int = 0
) -> Array:
    """`y[m, s] = x[m] @ weights[g] + bias[g]` for `g = group_indices[m, s]`, as in a mixture of experts.

    Shapes: x (M, K), weights (G, K, N) or with `trans_b` (G, N, K), group_indices (M, S), bias (G, N).
    """
    weights = weights.swapaxes(1, 2) if trans_b else weights
    groups, depth, width = weights.shape
    require_rank(group_indices, "group_indices", 2)
    require_integers(group_indices, "group_indices")
    tokens, choices = group_indices.shape
    require(x.shape == (tokens, depth), f"x of shape {x.shape}", f"{(tokens, depth)}")
    if bias is not None:
        require(bias.shape == (groups, width), f"bias of shape {bias.shape}", f"{(groups, width)}")
    if group_indices.size == 0:
        return jnp.zeros((tokens, choices, width), x.dtype)
    require(groups, "no groups", "at least one")
    slots, owners, block = _blocks_by_group(group_indices.ravel().astype(np.int32), groups)
    rows = jnp.zeros((len(owners) * block, depth), x.dtype).at[slots].set(x.repeat(choices, 0), mode="drop")
    blocks = rows.reshape(len(owners), block, depth)
    y = jnp.matmul(blocks, weights[owners], preferred_element_type=widened(x).dtype)
    if bias is not None:
        y += widened(bias)[owners, None]
    y = y.reshape(len(rows), width).at[slots].get(mode="fill")
    return y.reshape(tokens, choices, width).astype(x.dtype)


def _blocks_by_group(chosen: Array, groups: int) -> tuple[Array, Array, int]:
    """Pack rows into equal blocks of one group each: a slot for each row, a group for each block, its size.

    However uneven the groups are, about half of the slots at most stay empty.
    """
    block = -(-len(chosen) // groups)
    count = min(len(chosen), groups + len(chosen) // block)
    arrivals = jnp.cumsum(chosen[:, None] == jnp.arange(groups, dtype=np.int32), 0, dtype=np.int32)
    needed = -(-arrivals[-1] // block)
    ends = jnp.cumsum(needed, dtype=np.int32)
    slots = (ends - needed)[chosen] * block + arrivals[jnp.arange(len(chosen)), chosen] - 1
    owners = jnp.searchsorted(ends[:-1], jnp.arange(count, dtype=np.int32), "right", method="compare_all")
    return jnp.where((chosen >= 0) & (chosen < groups), slots, count * block), owners, block
