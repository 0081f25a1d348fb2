"""Where the largest and smallest elements are."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    Tensor,
    axis_of,
    converted,
    flag,
    index_type,
    namespace,
    on_host,
    operator,
    require,
    scalar,
    widened,
)
from jaxonnx._kernels import leading_places


def _index_of_extreme(name: str, data: Tensor, axis: int, keepdims: int, select_last_index: int) -> Array:
    xp, axis, last = namespace(data), axis_of(axis, data.ndim), flag(select_last_index, "select_last_index")
    require(data.shape[axis], f"data of shape {data.shape}", f"at least one element along axis {axis}")
    searched = xp.flip(data, axis) if last else data
    found = getattr(xp, name)(searched, axis, keepdims=flag(keepdims, "keepdims"))
    return converted(data.shape[axis] - 1 - found if last else found, np.int64)


@operator("ArgMax", folds=True, differentiable=False)
def arg_max(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the first, or last, maximum along `axis`. NaN counts as the maximum.

    The result has the shape of `data`, with size 1 along `axis`, or with `keepdims=0` without that axis.

    >>> arg_max(np.array([[1, 5, 5]]), axis=1).tolist()
    [[1]]
    """
    return _index_of_extreme("argmax", data, axis, keepdims, select_last_index)


@operator("ArgMin", folds=True, differentiable=False)
def arg_min(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    """The index of the first, or last, minimum along `axis`. NaN counts as the minimum.

    The result has the shape of `data`, with size 1 along `axis`, or with `keepdims=0` without that axis.

    >>> arg_min(np.array([2, 7, 2]), keepdims=0, select_last_index=1).tolist()
    2
    """
    return _index_of_extreme("argmin", data, axis, keepdims, select_last_index)


@operator("TopK", static=("k",), outputs=2, folds=True)
def top_k(
    x: Tensor, k: ArrayLike, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """The `k` largest, or smallest, elements along `axis`, and their indices.

    The result is always sorted. Of equal elements the earlier comes first, and NaN is above every number.
    `k` is static. Both results have the shape of `x`, with `k` along `axis`.

    >>> [y.tolist() for y in top_k(np.array([3, 9, 5]), 2)]
    [[9, 5], [1, 2]]
    """
    axis, count, descending = axis_of(axis, x.ndim), scalar(k, "k"), flag(largest, "largest")
    flag(sorted, "sorted")
    require(0 <= count <= x.shape[axis], f"k={count}", f"0 to {x.shape[axis]}")
    if on_host(x):
        # Backwards, so that of equal elements the earlier comes first from the top too.
        order = np.argsort(widened(np.flip(x, axis) if descending else x), axis, stable=True)
        order = (x.shape[axis] - 1 - np.flip(order, axis) if descending else order).take(
            np.arange(count), axis
        )
        return cast(tuple[Array, Array], (np.take_along_axis(x, order, axis), order))
    rows = jnp.moveaxis(x, axis, -1)
    indices = leading_places(lax.stop_gradient(rows), count, descending)
    values = jnp.take_along_axis(rows, indices, -1, mode="promise_in_bounds")
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis).astype(index_type())
