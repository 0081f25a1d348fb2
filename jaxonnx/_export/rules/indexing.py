"""Gathers and scatters. ONNX refuses an index out of range; JAX clamps it, fills in a value or drops it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, UnsupportedError, index_type, is_float, on_host, surely
from jaxonnx._export.rules.nodes import emitted, merged, node
from jaxonnx._export.translating import Translator, rewrite
from jaxonnx._export.views import View, dense, view

_REDUCTIONS = {"scatter": "none", "scatter-add": "add", "scatter-mul": "mul", "scatter-min": "min"}
_REDUCTIONS |= {"scatter-max": "max", "scatter-sub": "sub"}


def take(x: Array, positions: Array, axis: int) -> Array:
    """`jnp.take` of positions that are in range, which keeps the layout of `x`."""
    count = positions.ndim
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])

    def emit(translator: Translator, x: View, positions: View) -> View:
        builder, layout = translator.builder, x.full_layout
        place = layout.index(axis)
        moved = [a if a is None or a < axis else a + count - 1 for a in layout]
        moved[place : place + 1] = range(axis, axis + count)
        sizes = [1 if a is None else shape[a] for a in moved]
        y = builder.like(
            "Gather", dense(builder, x, layout), dense(builder, positions), shape=sizes, axis=place
        )
        return view(y, moved, shape)

    return emitted(emit, x, positions, shape=shape, dtype=x.dtype)


def take_along(x: Array, positions: Array, axis: int) -> Array:
    """`jnp.take_along_axis` of positions that are in range."""

    def emit(translator: Translator, *operands: View) -> View:
        inputs = [dense(translator.builder, operand) for operand in operands]
        return view(translator.builder.like("GatherElements", *inputs, shape=positions.shape, axis=axis))

    return emitted(emit, x, positions, shape=positions.shape, dtype=x.dtype)


def _clamped(start: Tensor, last: Any) -> tuple[Array, Any]:
    """`start` clamped to 0..last, and whether it was in that range: plain True if it is known to be."""
    if on_host(start) and surely(lambda: start.min(initial=0) >= 0 and int(start.max(initial=0)) <= last):
        return jnp.asarray(start, index_type()), True
    if start.dtype.kind == "u" and start.dtype.itemsize >= 4:
        start = jnp.minimum(start, np.iinfo(np.int32).max)
    start = jnp.asarray(start).astype(index_type())
    inside = jnp.minimum(jnp.maximum(start, 0), jnp.asarray(last, start.dtype))
    return inside, inside == start


class _Windows:
    """The windows of `x` that a gather reads or a scatter writes, one for each index vector.

    Attributes:
        axes: Those of `x` along which a position must be given. The windows span the others whole.
        flat: The positions in those axes merged into one, as (*indices, *window along those axes).
        is_inside: Whether each window was in range, as (*indices), or just True.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        indices: Tensor,
        sizes: Sequence[Any],
        indexed: Any,
        batching: dict[int, int],
    ) -> None:
        grid, self.is_inside = indices.shape[:-1], True
        starts = {axis: lax.broadcasted_iota(index_type(), grid, source) for axis, source in batching.items()}
        for column, axis in enumerate(indexed):
            part = indices[..., column] if on_host(indices) else lax.index_in_dim(indices, column, -1, False)
            starts[axis], is_inside = _clamped(part, shape[axis] - sizes[axis])
            self.is_inside = is_inside if self.is_inside is True else self.is_inside & is_inside
        self.axes = [axis for axis, size in enumerate(shape) if sizes[axis] != size]
        self.others = [axis for axis in range(len(shape)) if axis not in self.axes]
        self.shape = (*grid, *(sizes[axis] for axis in self.axes))
        self.flat = jnp.zeros(self.shape, index_type())
        for place, axis in enumerate(self.axes, start=len(grid)):
            start = lax.broadcast_in_dim(starts[axis], self.shape, range(len(grid))) if axis in starts else 0
            position = start + lax.broadcasted_iota(index_type(), self.shape, place)
            self.flat = position if axis == self.axes[0] else self.flat * shape[axis] + position

    def rows(self, x: Array) -> Array:
        """`x` with the axes that `flat` counts merged, and first."""
        return merged(x.transpose(self.axes + self.others), 0, len(self.axes))


@rewrite("gather", known=[1])
def _gather(
    x: Array,
    indices: Tensor,
    *,
    out: Any,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Array:
    numbers, grid = dimension_numbers, indices.shape[:-1]
    if any(size == 0 for size in (*out.shape, *x.shape)):
        return jnp.full(out.shape, fill_value or 0, x.dtype)
    batching = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    windows = _Windows(x.shape, indices, slice_sizes, numbers.start_index_map, batching)
    if not grid:
        starts = dict(zip(numbers.start_index_map, indices))
        y = _dynamic_slice(x, *(starts.get(a, np.int32(0)) for a in range(x.ndim)), slice_sizes=slice_sizes)
    elif len(windows.axes) == 1:  # an embedding, or one axis resampled: nothing need move
        (axis,) = windows.axes
        flat = windows.flat[..., 0] if slice_sizes[axis] == 1 else windows.flat
        y = jnp.moveaxis(take(x, flat, axis), range(axis, axis + len(grid)), range(len(grid)))
    else:
        order = (len(grid) + np.argsort(windows.axes + windows.others)).tolist()
        y = take(windows.rows(x), windows.flat, 0).transpose([*range(len(grid)), *order])
    y = y.reshape((*grid, *(out.shape[axis] for axis in numbers.offset_dims)))
    if mode == lax.GatherScatterMode.FILL_OR_DROP and windows.is_inside is not True:
        is_inside = lax.broadcast_in_dim(windows.is_inside, y.shape, range(len(grid)))
        y = jnp.where(is_inside, y, np.array(fill_value, x.dtype))
    return jnp.moveaxis(y, range(len(grid), y.ndim), numbers.offset_dims)


@rewrite("dynamic_slice", known=range(1, 33))
def _dynamic_slice(x: Array, *starts: Any, slice_sizes: Sequence[Any], **_: Any) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes)):
        if size != x.shape[axis]:
            first, is_inside = _clamped(start, x.shape[axis] - size)
            if is_inside is True:
                x = lax.slice_in_dim(x, int(start), int(start) + size, axis=axis)
            else:
                x = take(x, first + lax.iota(first.dtype, size), axis)
    return x


@rewrite("dynamic_update_slice")
def _dynamic_update(x: Array, update: Array, *starts: Array, out: Any) -> Array:
    is_new = jnp.ones(x.shape, bool)
    for axis, (start, size) in enumerate(zip(starts, update.shape)):
        if size == 0:
            return x
        if size != x.shape[axis]:
            offsets = lax.iota(index_type(), x.shape[axis]) - _clamped(start, x.shape[axis] - size)[0]
            positions, is_inside = _clamped(offsets, size - 1)
            update = update if size == 1 else take(update, positions, axis)
            is_new &= lax.broadcast_in_dim(is_inside, x.shape, [axis])
    return jnp.where(is_new, update, x)


def _scatter(
    reduction: str,
    x: Array,
    indices: Tensor,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **given: Any,
) -> Array:
    numbers, grid = dimension_numbers, indices.shape[:-1]
    if reduction == "none" and given.get("update_jaxpr") is not None:
        raise UnsupportedError("`at[...].apply` has no ONNX form. Write `x.at[i].set(f(x[i]))`")
    if any(size == 0 for size in (*updates.shape, *x.shape)):
        return x
    if reduction == "sub":
        reduction, updates = "add", -updates
    spans = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(spans) for axis in range(x.ndim)]
    batching = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    windows = _Windows(x.shape, indices, sizes, numbers.scatter_dims_to_operand_dims, batching)
    order = windows.axes + windows.others
    updates = jnp.moveaxis(updates, numbers.update_window_dims, range(len(grid), updates.ndim))
    updates = updates.reshape((*grid, *sizes)).transpose([*range(len(grid)), *(len(grid) + a for a in order)])
    rows, flat = windows.rows(x), windows.flat
    count = rows.shape[0]
    if mode != lax.GatherScatterMode.CLIP and windows.is_inside is not True:
        rows = jnp.pad(rows, [(0, 1)] + [(0, 0)] * (rows.ndim - 1))  # a spare row takes what is dropped
        flat = jnp.where(lax.broadcast_in_dim(windows.is_inside, flat.shape, range(len(grid))), flat, count)
    updates = merged(updates, 0, flat.ndim)
    rows = _scattered(rows, lax.broadcast_in_dim(flat.ravel(), updates.shape, [0]), updates, reduction)
    rows = lax.slice_in_dim(rows, 0, count).reshape([x.shape[axis] for axis in order])
    return rows.transpose(np.argsort(order).tolist())


def _scattered(x: Array, positions: Array, updates: Array, reduction: str) -> Array:
    """Not ScatterND, whose updates a runtime may share among threads even if several go to one place."""
    y = node("ScatterElements", x, positions, updates, shape=x.shape, reduction=reduction)
    if reduction in ("max", "min") and is_float(x.dtype):  # a runtime may drop NaN there, but not in a sum
        x, updates = (jnp.where(jnp.isnan(v), v, 0) for v in (x, updates))
        y = jnp.where(jnp.isnan(_scattered(x, positions, updates, "add")), np.nan, y)
    return y


for _name, _reduction in _REDUCTIONS.items():
    rewrite(_name, _name.replace("-", "_"), known=[1])(functools.partial(_scatter, _reduction))
