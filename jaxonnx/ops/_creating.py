"""Operators that make a tensor from a description of it."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    axis_of,
    canonical,
    converted,
    element_type,
    in_float32,
    is_integer,
    namespace,
    one_of,
    operator,
    plain,
    require,
    require_rank,
    revision_of,
    scalar,
    sizes_of,
    working_type,
)


@operator("ConstantOfShape", since=9, static=("shape", "value"), folds=True, differentiable=False)
def constant_of_shape(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    """A tensor of `shape` that is filled with `value`, by default a float32 zero."""
    fill = np.zeros((), np.float32) if value is None else np.asarray(value)
    require(fill.size == 1, f"value of shape {fill.shape}", "one element")
    return np.broadcast_to(fill.reshape(()), sizes_of(shape, "shape"))


def _range_slopes(y: Tensor, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """`start` and `delta` decide the length, but also move every element."""
    if is_integer(y.dtype):
        return y
    dtype = working_type(canonical(y.dtype))
    first, step = (jnp.asarray(x, dtype).reshape(()) for x in (start, delta))
    moved = first + jnp.arange(len(y), dtype=dtype) * step
    return y + (moved - lax.stop_gradient(moved)).astype(canonical(y.dtype))


@operator(
    "Range",
    since=11,
    static=("start", "limit", "delta"),
    folds=True,
    differentiable=False,
    static_slopes=_range_slopes,
)
def range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """`start + i * delta` for i = 0, 1, ..., up to but not including `limit`.

    All three must be known. Under `jax.grad` they are, and `start` and `delta` get gradients.
    """
    one_of(stash_type, "stash_type", (1, 10, 11, 16))
    dtype = np.result_type(start, limit, delta)
    first, last, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    finite = all(map(math.isfinite, (first, last, step)))
    require(finite and step != 0, f"a range from {first} to {last} by {step}", "one that ends")
    count = -((first - last) // step) if is_integer(dtype) else math.ceil((last - first) / step)
    return (first + np.arange(max(count, 0)) * step).astype(dtype)


@operator("EyeLike", since=9, metadata=("x",), differentiable=False)
def eye_like(x: Tensor, *, dtype: Any = None, k: int = 0) -> Array:
    """A matrix shaped like `x`, with ones on the diagonal that lies `k` above the main one."""
    require_rank(x, "x", 2)
    rows, columns = x.shape
    result_type = canonical(x.dtype if dtype is None else element_type(dtype))
    return jnp.eye(rows, columns, min(max(k, -rows), columns), result_type)


@operator("OneHot", since=11, static=("depth",), folds=True, fixed=("values",))
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Array:
    """Add an axis of `depth` classes, with `values[1]` at each index and `values[0]` elsewhere.

    Negative indices count from the end. One outside `[-depth, depth)` marks no class.
    """
    xp, count = namespace(indices, values), int(scalar(depth, "depth"))
    axis = axis_of(axis, indices.ndim + 1)
    require(count >= 0, f"depth={count}", "0 or more")
    require(values.shape == (2,), f"values of shape {values.shape}", "(2,): the off and the on value")
    chosen = xp.expand_dims(converted(indices, np.int64), axis)
    classes = xp.arange(count, dtype=chosen.dtype).reshape((count,) + (1,) * (indices.ndim - axis))
    is_hot = xp.where(chosen < 0, chosen + count, chosen) == classes
    return in_float32(lambda values: xp.where(is_hot, values[1:], values[:1]), values)


@revision_of(one_hot, since=9)
def one_hot_without_wrapping(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Array:
    """Before opset 11, a negative index marks no class."""
    whole = converted(indices, np.int64)
    outside = namespace(indices).where(whole < 0, int(scalar(depth, "depth")), whole)
    return plain(one_hot)(outside, depth, values, axis=axis)
