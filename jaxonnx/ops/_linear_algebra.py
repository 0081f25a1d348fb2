"""Matrix products. They follow JAX's `default_matmul_precision`."""

import functools
import re
from collections import Counter

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Tensor,
    canonical,
    check_positions,
    in_float32,
    is_float,
    is_half,
    is_symbolic,
    operator,
    require,
    require_broadcast,
    require_integers,
    require_rank,
    widened,
)
from jaxonnx._kernels import WIDENED_WEIGHTS, times_transposed


@operator("MatMul", learned=("b",), preparation=WIDENED_WEIGHTS)
def matmul(a: Tensor, b: Tensor) -> Array:
    """`a @ b`, with NumPy's rules for vectors and batches.

    (..., M, K) and (..., K, N) give (..., M, N), and the leading axes broadcast. The precision is JAX's
    `default_matmul_precision`.

    >>> matmul(np.array([[1.0, 2.0]]), np.array([[3.0], [4.0]])).tolist()
    [[11.0]]
    """
    if a.ndim > 2 and b.ndim == 2:  # for the gradient of `b`, XLA would transpose an `a` of more axes
        return jnp.matmul(lax.collapse(jnp.asarray(a), 0, -1), b).reshape(*a.shape[:-1], b.shape[1])
    return jnp.matmul(a, b)


@operator("Gemm", since=7, learned=("b", "c"), preparation=WIDENED_WEIGHTS)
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
    """`alpha * a @ b + beta * c`, for a: (..., K) and b: (K, N) once they are transposed as asked.

    `trans_a` and `trans_b` ask for that. The result is (..., N), in the type of `a`, and `c` broadcasts to
    it.

    >>> gemm(np.array([[1.0, 2.0]]), np.array([[3.0, 4.0]]), np.array([0.5]), trans_b=1).tolist()
    [[11.5]]
    """
    require_rank(a, "a", 1, or_more=True)
    require_rank(b, "b", 2)
    wide = widened(a).dtype
    rows = a.mT if trans_a and a.ndim > 1 else a
    product = times_transposed(rows, b, wide) if trans_b else jnp.matmul(rows, b, preferred_element_type=wide)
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
    """Sums of products in Einstein's notation, such as `"bij,bjk->bik"`.

    Each input has a term with a letter for each axis, and "..." stands for axes that broadcast. Letters
    that the result lacks are summed. Without "->", it has those that occur once, in alphabetical order.

    >>> einsum(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1.0, 10.0]), equation="ij,j->i").tolist()
    [21.0, 43.0]
    """
    terms = equation.replace(" ", "")
    term = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
    valid = re.fullmatch(f"{term}(,{term})*(->{term})?", terms) and terms.count(",") + 1 == len(inputs)
    require(valid, f"equation={equation!r}", f"one term of letters for each of the {len(inputs)} inputs")
    # A matrix product adds up in float32 by itself, but a plain sum does not.
    if any(map(is_half, inputs)) and _sums_one_operand(terms, [np.shape(x) for x in inputs]):
        return in_float32(functools.partial(jnp.einsum, terms), *inputs)
    return jnp.einsum(terms, *inputs).astype(jnp.result_type(*inputs))


def _sums_one_operand(terms: str, shapes: list[tuple[int, ...]]) -> bool:
    """Whether an axis is summed that only one operand has, or that the others broadcast."""
    operands, arrow, result = terms.partition("->")
    if not arrow:
        result = "." + "".join(letter for letter in operands if operands.count(letter) == 1)
    owners: Counter[tuple[str, int]] = Counter()
    for term, shape in zip(operands.split(","), shapes):
        before, _, after = term.partition("...")
        unnamed = [(".", place) for place in range(len(shape) - len(before + after), 0, -1)]
        axes = [*((letter, 0) for letter in before), *unnamed, *((letter, 0) for letter in after)]
        owners.update({axis for axis, size in zip(axes, shape) if size > 1})
    return any(count == 1 and letter not in result for (letter, _), count in owners.items())


def _check_groups(x: Tensor, weights: Tensor, group_indices: Tensor, *_: Tensor, **__: int) -> None:
    require(np.ndim(weights) == 3, f"weights of shape {np.shape(weights)}", "rank 3")
    check_positions(group_indices, np.shape(weights)[0], "group")


@operator("GroupedMatMul", since=29, check=_check_groups)
def grouped_matmul(
    x: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor | None = None, *, trans_b: int = 0
) -> Array:
    """`y[m, s] = x[m] @ weights[g] + bias[g]` for `g = group_indices[m, s]`, as in a mixture of experts.

    Shapes: x (M, K), weights (G, K, N) or with `trans_b` (G, N, K), group_indices (M, S), bias (G, N). The
    result is (M, S, N). `group_indices` may be traced.

    >>> grouped_matmul(np.array([[2.0]]), np.array([[[10.0]], [[100.0]]]), np.array([[1, 0]])).tolist()
    [[[200.0], [20.0]]]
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
    slots, owners, block = _blocks_by_group(jnp.ravel(group_indices).astype(np.int32), groups)
    # Copies are made in float32, where their cotangents add up; the product keeps the operands' types.
    copies = widened(x).repeat(choices, 0)
    rows = jnp.zeros((owners.shape[0] * block, depth), copies.dtype).at[slots].set(copies, mode="drop")
    blocks = rows.reshape(owners.shape[0], block, depth).astype(x.dtype)
    y = jnp.matmul(blocks, widened(weights)[owners].astype(weights.dtype), preferred_element_type=rows.dtype)
    if bias is not None:
        y += widened(bias)[owners, None]
    y = y.reshape(rows.shape[0], width).at[slots].get(mode="fill")
    return y.reshape(tokens, choices, width).astype(x.dtype)


def _blocks_by_group(chosen: Array, groups: int) -> tuple[Array, Array, int]:
    """Pack rows into equal blocks of one group each: a slot for each row, a group for each block, its size.

    However uneven the groups are, about half of the slots at most stay empty.
    """
    block = (chosen.shape[0] + groups - 1) // groups
    count = 2 * groups if is_symbolic(block) else min(len(chosen), groups + len(chosen) // block)
    arrivals = jnp.cumsum(chosen[:, None] == jnp.arange(groups, dtype=np.int32), 0, dtype=np.int32)
    needed = -(-arrivals[-1] // block)
    ends = jnp.cumsum(needed, dtype=np.int32)
    slots = (ends - needed)[chosen] * block + arrivals[jnp.arange(chosen.shape[0]), chosen] - 1
    owners = jnp.searchsorted(ends[:-1], jnp.arange(count, dtype=np.int32), "right", method="compare_all")
    return jnp.where((chosen >= 0) & (chosen < groups), slots, count * block), owners, block
