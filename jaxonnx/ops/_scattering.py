"""Operators that write at indices.

An index out of range is an error where it is known on the host. Where it is data, its write is dropped.
"""

import functools
import math
from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Tensor,
    axis_of,
    check_bounds,
    check_positions,
    converted,
    is_float,
    is_half,
    is_integer,
    namespace,
    on_host,
    one_of,
    operator,
    plain,
    require,
    require_integers,
    revision_of,
    widened,
)
from jaxonnx._kernels import integer_mean
from jaxonnx.ops._gathering import check_elements, reachable_corner

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
CacheMode = Literal["linear", "circular"]
Index = tuple[Tensor, ...]
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _written(data: Any, index: Index, updates: Any, reduction: str) -> Array:
    """Merge row i of `updates` into `data` at `tuple(axis[i] for axis in index)`."""
    if reduction == "mean":
        return _averaged(data, index, updates)
    if data.dtype == np.bool_:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if (reduction in ("add", "mul") or is_half(data)) and (wide := widened(data)).dtype != data.dtype:
        return _written(wide, index, widened(updates), reduction).astype(data.dtype)
    if on_host(data):
        result = data.copy()
        if reduction == "none":
            result[index] = updates
        else:
            _UFUNCS[reduction].at(result, index, updates)
        return result
    if reduction == "mul" and is_float(data.dtype):
        return _multiplied(data, index, updates)
    method = {"none": "set", "mul": "multiply"}.get(reduction, reduction)
    return getattr(data.at[index], method)(updates, mode="drop")


def _by_row(values: Array, rank: int) -> Array:
    return values.reshape(values.shape + (1,) * (rank - values.ndim))


def _averaged(data: Any, index: Index, updates: Any) -> Array:
    xp, dtype = namespace(data), data.dtype
    require(is_float(dtype) or is_integer(dtype), f"data of type {dtype}", "numbers for reduction='mean'")
    counts = _written(xp.ones(data.shape[: len(index)], np.int32), index, np.ones((), np.int32), "add")
    if is_integer(dtype):

        def add_up(data: Array, updates: Array, *index: Array) -> Array:
            return _written(data, index, updates, "add")

        return integer_mean(add_up, [data, updates], _by_row(counts, data.ndim), *index, floor=True)
    data, updates = widened(data), widened(updates)
    here, there = (_by_row(n, x.ndim).astype(x.dtype) for n, x in ((counts, data), (counts[index], updates)))
    # The sum may overflow where the mean does not. Dividing first avoids that, but rounds more.
    total = _written(data, index, updates, "add")
    divided = _written(data / here, index, updates / there, "add")
    return xp.where(xp.isfinite(total), total / here, divided).astype(dtype)


def _multiplied(data: Array, index: Index, updates: Array) -> Array:
    """JAX has no derivative for a product scattered at repeated indices, so multiply the repeats first."""
    wrapped = [jnp.where(i < 0, i + size, i) for i, size in zip(index, data.shape)]
    *targets, order = lax.sort([*wrapped, jnp.arange(updates.shape[0])], num_keys=len(index))
    changes = functools.reduce(jnp.logical_or, [target[1:] != target[:-1] for target in targets])
    first, last = jnp.append(True, changes), jnp.append(changes, True)

    def extend(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(_by_row(right[0], updates.ndim), 1, left[1]) * right[1]

    _, products = lax.associative_scan(extend, (first, updates[order]))
    kept = tuple(jnp.where(last & (target >= 0), target, size) for target, size in zip(targets, data.shape))
    return data * jnp.ones_like(data).at[kept].set(products, mode="drop")


def _checked_operands(
    data: Tensor, indices: Tensor, updates: Tensor, shape: tuple[int, ...]
) -> tuple[Array, Tensor]:
    require_integers(indices)
    require(updates.shape == shape, f"updates of shape {updates.shape}", f"{shape}")
    if getattr(updates, "weak_type", False):
        updates = updates.astype(data.dtype)
    same = updates.dtype == data.dtype or on_host(data)
    require(same, f"updates of type {updates.dtype}", f"{data.dtype}, as data")
    return converted(indices, np.int64), updates


@operator("ScatterElements", since=11, folds=True, check=check_elements)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    """A copy of `data` where, for `axis=1`, `y[i, indices[i, j, k], k] = updates[i, j, k]`.

    A `reduction` of "add", "mul", "max", "min" or "mean" merges all the updates of an element with its old
    value. Under "none", it is undefined which of several updates wins. `indices` and `updates` have one
    shape, of the rank of `data` and no longer on any other axis. An index out of range is an error if it is
    given on the host; in a JAX array its write is dropped.

    >>> scatter_elements(np.array([1, 1, 1]), np.array([2, 2]), np.array([3, 4]), reduction="add").tolist()
    [1, 1, 8]
    """
    one_of(reduction, "reduction", get_args(Reduction))
    axis = axis_of(axis, data.ndim)
    indices, updates = _checked_operands(data, indices, updates, indices.shape)
    if updates.size == 0 or data.size == 0:
        return cast(Array, data)
    if on_host(data):
        index = [indices if i == axis else grid for i, grid in enumerate(np.indices(indices.shape))]
        return _written(data, tuple(index), updates, reduction)

    def write(row: Array, positions: Array, values: Array) -> Array:
        return _written(row, (positions,), values, reduction)

    # vmap keeps the other axes batching dimensions of the scatter, which sharding needs.
    batched: Any = write
    for other in [1] * (data.ndim - 1 - axis) + [0] * axis:
        batched = jax.vmap(batched, other, other)
    corner = batched(data[reachable_corner(indices, axis)], indices, updates)
    return corner if corner.shape == data.shape else lax.dynamic_update_slice(data, corner, (0,) * data.ndim)


@revision_of(scatter_elements, since=9, op_type="Scatter")
def scatter(data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0) -> Array:
    return plain(scatter_elements)(data, indices, updates, axis=axis)


def _check_scatter_nd(data: Tensor, indices: Tensor, *_: Tensor, **__: str) -> None:
    shape, outer = np.shape(data), np.shape(indices)
    fits = shape and outer and outer[-1] <= len(shape)
    require(fits, f"indices of shape {outer}", f"a last axis of tuples that index data of shape {shape}")
    check_bounds(indices, shape[: outer[-1]])


@operator("ScatterND", since=11, folds=True, check=_check_scatter_nd)
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Array:
    """A copy of `data` with `updates` in the slices that the tuples along the last axis of `indices` name.

    `updates` has the shape `indices.shape[:-1] + data.shape[indices.shape[-1]:]`. For `reduction`, see
    `scatter_elements`. An index out of range is an error if it is given on the host; in a JAX array its
    write is dropped.

    >>> scatter_nd(np.ones(3), np.array([[0], [0]]), np.array([2.0, 3.0]), reduction="mul").tolist()
    [6.0, 1.0, 1.0]
    """
    one_of(reduction, "reduction", get_args(Reduction))
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    indices, updates = _checked_operands(data, indices, updates, indices.shape[:-1] + data.shape[depth:])
    if updates.size == 0 or data.size == 0:
        return cast(Array, data)
    rows = updates.reshape(count, *data.shape[depth:])
    if depth == 0:
        return _written(data[None], (namespace(data).zeros(count, np.int32),), rows, reduction)[0]
    return _written(data, tuple(indices[..., i].ravel() for i in range(depth)), rows, reduction)


def _check_cache(
    past_cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: CacheMode = "linear",
) -> None:
    one_of(mode, "mode", get_args(CacheMode))
    room, new = np.shape(past_cache), np.shape(update)
    axis = axis_of(axis, len(room))
    require(axis > 0, "the batch axis as axis", "a later one")
    fits = len(new) == len(room) and all(
        n <= room[i] if i == axis else n == room[i] for i, n in enumerate(new)
    )
    require(fits, f"update of shape {new}", f"{room}, or shorter along axis {axis}")
    if write_indices is not None:
        found = np.shape(write_indices)
        require(found == room[:1], f"write_indices of shape {found}", f"{room[:1]}")
        if mode == "linear":
            check_positions(write_indices, room[axis] - new[axis] + 1, "write index")


@operator("TensorScatter", since=24, check=_check_cache)
def tensor_scatter(
    past_cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: CacheMode = "linear",
) -> Array:
    """Write `update` into a key or value cache along `axis`, from each batch item's write index on.

    Args:
        past_cache: (batch, ..., capacity, ...), with the capacity on `axis`. The result has this shape.
        update: The same shape, but it may be shorter along `axis`.
        write_indices: (batch,), by default zeros. They may be traced.
        mode: "linear", or "circular", in which positions past the end wrap around.

    >>> tensor_scatter(np.array([[0, 0, 0]]), np.array([[7, 8]]), np.array([1]), axis=1).tolist()
    [[0, 7, 8]]
    """
    if write_indices is None or update.size == 0:
        return lax.dynamic_update_slice_in_dim(past_cache, update, 0, axis)
    require_integers(write_indices, "write_indices")
    positions = converted(write_indices, np.int64)[:, None] + jnp.arange(update.shape[axis])
    if mode == "circular":
        positions %= past_cache.shape[axis]
    before = (slice(None),) * (axis % past_cache.ndim - 1)

    def write(cache: Any, at: Array, values: Tensor) -> Array:
        return cache.at[(*before, at)].set(
            values, mode="drop", unique_indices=True, wrap_negative_indices=False
        )

    return jax.vmap(write)(past_cache, positions, update)
