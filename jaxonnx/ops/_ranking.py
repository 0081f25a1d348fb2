"""Where the largest and smallest elements are."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Tensor,
    axis_of,
    converted,
    flag,
    index_type,
    is_float,
    namespace,
    operator,
    require,
    scalar,
)


def _position(name: str, data: Tensor, axis: int, keepdims: int, select_last_index: int) -> Tensor:
    xp, axis, last = namespace(data), axis_of(axis, data.ndim), flag(select_last_index, "select_last_index")
    require(data.shape[axis], f"data of shape {data.shape}", f"at least one element along axis {axis}")
    found = getattr(xp, name)(
        xp.flip(data, axis) if last else data, axis, keepdims=flag(keepdims, "keepdims")
    )
    return converted(data.shape[axis] - 1 - found if last else found, np.int64)


@operator("ArgMax", folds=True, differentiable=False)
def arg_max(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the first, or last, maximum along `axis`. NaN counts as the maximum."""
    return _position("argmax", data, axis, keepdims, select_last_index)


@operator("ArgMin", folds=True, differentiable=False)
def arg_min(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the first, or last, minimum along `axis`. NaN counts as the minimum."""
    return _position("argmin", data, axis, keepdims, select_last_index)


@operator("TopK", static=("k",), outputs=2)
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """The `k` largest, or smallest, elements along `axis`, and their indices.

    The result is always sorted. Of equal elements the earlier comes first, and NaN is above every number.
    """
    axis, count, descending = axis_of(axis, x.ndim), scalar(k, "k"), flag(largest, "largest")
    flag(sorted, "sorted")
    require(0 <= count <= x.shape[axis], f"k={count}", f"0 to {x.shape[axis]}")
    rows = jnp.moveaxis(x, axis, -1)
    keys = lax.stop_gradient(rows)
    if is_float(x.dtype):
        # XLA orders by bit pattern, which tells apart the signs of zero and of NaN.
        nan = np.copysign(np.nan, 1 if descending else -1).astype(x.dtype)
        keys = jnp.where(jnp.isnan(keys), nan, jnp.where(keys == 0, 0, keys if descending else -keys))
    elif not descending:
        keys = ~keys
    indices = lax.top_k(keys, count)[1]
    values = jnp.take_along_axis(rows, indices, -1, mode="promise_in_bounds")
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis).astype(index_type())
