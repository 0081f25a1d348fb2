"""Operators that make a tensor from a description of it."""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    ElementType,
    Ints,
    Tensor,
    as_data,
    axis_of,
    canonical,
    converted,
    element_type,
    in_float32,
    is_integer,
    is_symbolic,
    namespace,
    one_of,
    operator,
    plain,
    require,
    require_rank,
    revision_of,
    scalar,
    sizes_of,
    type_of,
    working_type,
)

_RANGE_INPUTS = ("start", "limit", "delta")


@operator("ConstantOfShape", since=9, static=("shape", "value"), folds=True, differentiable=False)
def constant_of_shape(shape: Ints, *, value: ArrayLike | None = None) -> Array:
    """A tensor of `shape` that is filled with `value`, by default a float32 zero.

    `shape` is static. `value` is one element, and gives the result its type.

    >>> constant_of_shape([1, 2], value=np.int32(7)).tolist()
    [[7, 7]]
    """
    fill = np.zeros((), np.float32) if value is None else np.asarray(value)
    require(fill.size == 1, f"value of shape {fill.shape}", "one element")
    if is_symbolic(sizes := sizes_of(shape, "shape")):
        return jnp.broadcast_to(as_data(fill.reshape(())), sizes)
    return cast(Array, np.broadcast_to(fill.reshape(()), sizes))


def _range_derivatives(y: Array, start: ArrayLike, limit: ArrayLike, delta: ArrayLike) -> Array:
    """`start` and `delta` decide the length, but also move every element."""
    if is_integer(y.dtype):
        return y
    dtype = working_type(canonical(y.dtype))
    first, step = (jnp.asarray(x, dtype).reshape(()) for x in (start, delta))
    moved = first + jnp.arange(y.shape[0], dtype=dtype) * step
    return y + (moved - lax.stop_gradient(moved)).astype(canonical(y.dtype))


@operator(
    "Range",
    since=11,
    static=_RANGE_INPUTS,
    folds=True,
    differentiable=False,
    static_derivatives=_range_derivatives,
)
def range(start: ArrayLike, limit: ArrayLike, delta: ArrayLike, *, stash_type: int = 1) -> Array:
    """`start + i * delta` for i = 0, 1, ..., up to but not including `limit`.

    All three are static, and one element each. Under `jax.grad` they are known, and `start` and `delta` get
    gradients. The result has `max(ceil((limit - start) / delta), 0)` elements.

    >>> range(10, 3, -3).tolist()
    [10, 7, 4]
    """
    one_of(stash_type, "stash_type", (1, 10, 11, 16))
    first, last, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if is_symbolic(first, last, step):
        return _range_of_sizes(first, last, step, canonical(type_of(np.asarray(limit))))
    dtype = np.result_type(start, limit, delta)
    finite = all(map(math.isfinite, (first, last, step)))
    require(finite and step != 0, f"a range from {first} to {last} by {step}", "one that ends")
    count = -((first - last) // step) if is_integer(dtype) else math.ceil((last - first) / step)
    return (first + np.arange(max(count, 0)) * step).astype(dtype)


def _range_of_sizes(first: int, last: int, step: int, dtype: np.dtype) -> Array:
    are_whole = all(is_symbolic(n) or float(n).is_integer() for n in (first, last, step))
    require(
        are_whole and step != 0, f"a range from {first} to {last} by {step}", "whole numbers with a free size"
    )
    first, last, step = (n if is_symbolic(n) else int(n) for n in (first, last, step))
    length, stride = (last - first, step) if step > 0 else (first - last, -step)
    count = jax.core.max_dim((length + stride - 1) // stride, 0)
    return (jnp.asarray(first) + jnp.arange(count) * jnp.asarray(step)).astype(dtype)


@operator("EyeLike", since=9, metadata=("x",), differentiable=False)
def eye_like(x: Tensor, *, dtype: ElementType | None = None, k: int = 0) -> Array:
    """A matrix shaped like `x`, with ones on the diagonal that lies `k` above the main one.

    Only the shape of `x`, (rows, columns), is read, and its type unless there is a `dtype`.

    >>> eye_like(np.zeros((2, 3), np.int32), k=1).tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    require_rank(x, "x", 2)
    rows, columns = x.shape
    result_type = canonical(x.dtype if dtype is None else element_type(dtype))
    return (jnp.arange(columns) - jnp.arange(rows)[:, None] == np.clip(k, -(2**31), 2**31 - 1)).astype(
        result_type
    )


def _class_count(depth: ArrayLike) -> int:
    return count if is_symbolic(count := scalar(depth, "depth")) else int(count)


@operator("OneHot", since=11, static=("depth",), folds=True, fixed=("values",))
def one_hot(indices: ArrayLike, depth: ArrayLike, values: Tensor, *, axis: int = -1) -> Array:
    """Add an axis of `depth` classes, with `values[1]` at each index and `values[0]` elsewhere.

    Negative indices count from the end. One outside `[-depth, depth)` marks no class. `indices` has any
    shape, `values` is (2,), and `axis` is the new axis's place in the result. `depth` is static.

    >>> one_hot(np.array([0, -1]), 3, np.array([0, 5])).tolist()
    [[5, 0, 0], [0, 0, 5]]
    """
    xp, count = namespace(indices, values), _class_count(depth)
    axis = axis_of(axis, np.ndim(indices) + 1)
    require(count >= 0, f"depth={count}", "0 or more")
    require(values.shape == (2,), f"values of shape {values.shape}", "(2,): the off and the on value")
    chosen = xp.expand_dims(converted(indices, np.int64), axis)
    classes = xp.arange(count, dtype=chosen.dtype).reshape((count,) + (1,) * (np.ndim(indices) - axis))
    is_hot = xp.where(chosen < 0, chosen + count, chosen) == classes
    return in_float32(lambda values: xp.where(is_hot, values[1:], values[:1]), values)


@revision_of(one_hot, since=9)
def one_hot_without_wrapping(indices: Tensor, depth: ArrayLike, values: Tensor, *, axis: int = -1) -> Array:
    """Before opset 11, a negative index marks no class."""
    whole = converted(indices, np.int64)
    outside = namespace(indices).where(whole < 0, _class_count(depth), whole)
    return plain(one_hot)(outside, depth, values, axis=axis)
