"""Operators that read at indices.

An index out of range is an error where it is known on the host. Where it is data, it reads NaN
(an integer type's extreme value), so that the fault shows.
"""

import builtins
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    ArrayLike,
    Ints,
    Tensor,
    axis_of,
    check_bounds,
    in_float32,
    ints,
    is_symbolic,
    namespace,
    operator,
    require,
    require_integers,
    slice_layout,
    surely,
)

_PAST_EVERY_END = 10**9  # what tf2onnx writes for "to the end"; other exporters write more


def _check_gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> None:
    check_bounds(indices, np.shape(data)[axis_of(axis, np.ndim(data))])


@operator("Gather", folds=True, check=_check_gather)
def gather(data: Tensor, indices: ArrayLike, *, axis: int = 0) -> Array:
    """Take the slices of `data` along `axis` that `indices` names. Negative indices count from the end.

    The result has the shape `data.shape[:axis] + indices.shape + data.shape[axis + 1:]`. An index out of
    range is an error if it is given on the host; in a JAX array it reads NaN, or an integer type's extreme
    value.

    >>> gather(np.array([[1, 2, 3], [4, 5, 6]]), np.array([-1, 0]), axis=1).tolist()
    [[3, 1], [6, 4]]
    """
    require_integers(indices)
    xp, axis, indices = namespace(data, indices), axis_of(axis, data.ndim), cast(Array, indices)
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    if indices.size == 0:  # `jnp.take` gets this shape wrong for an empty axis
        return xp.zeros(shape, data.dtype)
    if data.shape[axis] == 0:
        return _out_of_range(shape, data.dtype)
    return in_float32(lambda data: xp.take(data, signed(indices), axis), data)


def _out_of_range(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """What any index reads on an empty axis. JAX would raise, even in a loop that never runs."""
    return jnp.take(jnp.zeros(1, dtype), jnp.ones(shape, np.int32))


def signed(indices: Tensor) -> Array:
    """Widen narrow indices, in which counting from the end of a long axis would overflow."""
    return cast(Array, indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices)


def check_elements(data: Tensor, indices: Tensor, *_: Tensor, axis: int = 0, **__: str) -> None:
    shape, outer = np.shape(data), np.shape(indices)
    axis = axis_of(axis, len(shape))
    fits = len(outer) == len(shape) and all(outer[i] <= n for i, n in enumerate(shape) if i != axis)
    require(fits, f"indices of shape {outer}", f"one that fits into {shape} except along axis {axis}")
    check_bounds(indices, shape[axis])


def reachable_corner(indices: Tensor, axis: int) -> tuple[builtins.slice, ...]:
    """The part of the data that elementwise `indices` can reach, which is as large as they are off `axis`."""
    return tuple(builtins.slice(None if i == axis else n) for i, n in enumerate(indices.shape))


def taken_along(data: Tensor, indices: Tensor, axis: int) -> Array:
    if (xp := namespace(data, indices)) is np:
        return xp.take_along_axis(data, indices, axis)
    if data.shape[axis] == 0:
        return _out_of_range(indices.shape, data.dtype)
    return in_float32(lambda data: jnp.take_along_axis(data, signed(indices), axis, mode="fill"), data)


@operator("GatherElements", since=11, folds=True, check=check_elements)
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Array:
    """For `axis=1`, `y[i, j, k] = data[i, indices[i, j, k], k]`. The result has the shape of `indices`.

    `indices` has the rank of `data`, and is no longer on any other axis. Negative indices count from the
    end. An index out of range is an error if it is given on the host; in a JAX array it reads NaN, or an
    integer type's extreme value.

    >>> gather_elements(np.array([[1, 2], [3, 4]]), np.array([[1], [0]]), axis=1).tolist()
    [[2], [3]]
    """
    require_integers(indices)
    return taken_along(data[reachable_corner(indices, axis % data.ndim)], indices, axis)


def _check_gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> None:
    shape, outer = np.shape(data), np.shape(indices)
    most = min(len(shape), len(outer)) - 1
    require(most >= 0, f"shapes {shape} and {outer}", "data and indices of rank 1 or more")
    require(0 <= batch_dims <= most, f"batch_dims={batch_dims}", f"0 to {most}")
    depth, rank = outer[-1], len(shape) - batch_dims
    require(1 <= depth <= rank, f"index tuples of length {depth}", f"1 to {rank} for data of shape {shape}")
    batch = shape[:batch_dims]
    require(outer[:batch_dims] == batch, f"indices of shape {outer}", f"the batch axes {batch} of data")
    check_bounds(indices, shape[batch_dims : batch_dims + outer[-1]])


@operator("GatherND", since=11, folds=True, check=_check_gather_nd)
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Array:
    """Take the slices of `data` that the tuples along the last axis of `indices` name.

    The first `batch_dims` axes are shared by both. The result has the shape
    `indices.shape[:-1] + data.shape[batch_dims + indices.shape[-1]:]`. An index out of range is an error if
    it is given on the host; in a JAX array it reads NaN, or an integer type's extreme value.

    >>> gather_nd(np.array([[1, 2], [3, 4]]), np.array([[-1], [0]]), batch_dims=1).tolist()
    [2, 3]
    """
    require_integers(indices)
    depth = indices.shape[-1]
    xp = namespace(data, indices)
    shape = indices.shape[:-1] + data.shape[batch_dims + depth :]
    if math.prod(shape) == 0:
        return xp.zeros(shape, data.dtype)
    if data.size == 0:
        return _out_of_range(shape, data.dtype)
    if xp is np:
        batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
        return data[(*batch, *xp.moveaxis(indices, -1, 0))]

    def read(item: Array, tuples: Array) -> Array:
        return item.at[tuple(tuples[..., i] for i in range(depth))].get(mode="fill")

    # vmap keeps the batch a batching dimension of the gather, which sharding needs.
    batched: Any = read
    for _ in range(batch_dims):
        batched = jax.vmap(batched)
    return in_float32(lambda data: batched(data, signed(indices)), data)


@operator("Slice", static=("starts", "ends", "axes", "steps"), folds=True, rearranges=True)
def slice(
    data: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Array:
    """Cut `data` from `starts` up to `ends` in `steps`, along `axes`.

    Negative bounds count from the end, and bounds past either end are clamped, so INT64_MAX and INT64_MIN
    mean "all the way" in JAX's 32-bit mode too. All four lists are static, and of one length. By default
    `axes` are the first ones, and `steps` are 1.

    >>> slice(np.arange(5), [-1], [-(2**63)], [0], [-2]).tolist()
    [4, 2, 0]
    """
    first, last = ints(starts, "starts"), ints(ends, "ends")
    cut, strides = slice_layout(data.ndim, len(first), len(last), axes, steps)
    index = [builtins.slice(None)] * data.ndim
    for axis, start, end, step in zip(cut, first, last, strides):
        clamp = _left_to_jax if is_symbolic(data.shape[axis], start, end) else _clamped
        index[axis] = clamp(data.shape[axis], start, end, step)
    return cast(Array, data[tuple(index)])


def _clamped(size: int, start: int, end: int, step: int) -> builtins.slice:
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    backwards = step < 0
    start = min(max(start, 0), size - backwards)
    end = min(max(end, -backwards), size - backwards)
    count = len(range(start, end, step))
    if count <= 1:
        return builtins.slice(max(start, 0), max(start, 0) + count)  # a huge step must not reach XLA
    return builtins.slice(start, end if end >= 0 else None, step)


def _left_to_jax(size: int, start: int, end: int, step: int) -> builtins.slice:
    """With a symbolic size JAX clamps the bounds, but it cannot know that a huge one is past every end."""

    def bound(given: int, on_the_left: int | None, on_the_right: int | None) -> int | None:
        if surely(lambda: given >= _PAST_EVERY_END):
            return on_the_right
        return on_the_left if surely(lambda: given <= -_PAST_EVERY_END) else given

    if step > 0:
        return builtins.slice(bound(start, None, size), bound(end, 0, None), step)
    # Unlike Python's, a slice that runs backwards from before the first element still takes it.
    first = bound(start, 0, None)
    first = jax.core.max_dim(first + size, 0) if first is not None and first < 0 else first
    return builtins.slice(first, bound(end, None, size), step)
