"""Primitives that move elements about, or make them from sizes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._convert.graph import STOP_GRADIENT
from jaxonnx._core import Array, is_float, is_symbolic, surely
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Tensor, words
from jaxonnx._export.pairs import Value
from jaxonnx._export.rules.nodes import emitted, merged
from jaxonnx._export.rules.resizing import as_depth_to_space
from jaxonnx._export.source import is_called_from
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, arranged, constant_view, dense, in_layout, leader, view

_LONGEST_TABLE = 2**12
_BEFORE_THE_START = -(2**63)
_JAX_FUNCTIONS = r"jax/\w+/(nn|numpy|ops|random|scipy|third_party)\b"


@rule(*words("copy copy_p name pvary sharding_constraint reshard mesh_cast"), folds=False, on="both")
@rule(*words("layout_constraint xla_metadata_value random_clone"), folds=False, on="both")
def _same(translator: Translator, x: Value, **_: Any) -> Value:
    return x


@rule("device_put", "optimization_barrier", "nonbatchable", folds=False, on="both")
def _all_same(translator: Translator, *operands: Value, out: Any, **_: Any) -> Any:
    return operands if isinstance(out, list) else operands[0]


@rule("stop_gradient", folds=False)
def _stop_gradient(translator: Translator, x: View, *, out: Any) -> View:
    """An Identity with a note that `load` honours, and other runtimes ignore.

    JAX's own functions stop gradients only to save work, or because a custom rule takes over.
    """
    builder, tensor = translator.builder, x.tensor
    if not is_float(x.dtype) or not _has_gradient(tensor) or is_called_from(builder.origin, _JAX_FUNCTIONS):
        return x
    stopped = builder.like("Identity", tensor)
    assert stopped.node
    stopped.node.metadata = {STOP_GRADIENT: "1"}
    return dataclasses.replace(x, tensor=stopped)


def _has_gradient(x: Tensor) -> bool:
    """Whether it may depend on the values of an input or a parameter."""
    pending, seen = [x], set()
    while pending:
        x = pending.pop()
        if not x.node and x.group in ("", "param"):
            return True
        if (
            x.node
            and x.node not in seen
            and x.node.op_type != "Shape"
            and STOP_GRADIENT not in x.node.metadata
        ):
            seen.add(x.node)
            pending += x.node.reads
    return False


@rule("transpose", folds=False)
def _transpose(translator: Translator, x: View, *, out: Any, permutation: Sequence[int]) -> View:
    return x.with_axes(permutation, out.shape)


@rule("broadcast_in_dim", folds=False)
def _broadcast(translator: Translator, x: View, *, out: Any, broadcast_dimensions: Any, **_: Any) -> View:
    sources = {int(axis): source for source, axis in enumerate(broadcast_dimensions)}
    return x.with_axes([sources.get(axis) for axis in range(out.ndim)], out.shape)


@rule("squeeze", folds=False)
def _squeeze(translator: Translator, x: View, *, out: Any, dimensions: Sequence[int]) -> View:
    return x.with_axes([axis for axis in range(len(x.shape)) if axis not in dimensions], out.shape)


@rule("reshape", folds=False)
def _reshape(translator: Translator, x: View, *, out: Any, dimensions: Any, **_: Any) -> View:
    if dimensions is not None:
        x = x.with_axes(dimensions, [x.shape[axis] for axis in dimensions])
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    if not x.varying:
        return x.with_axes([None] * out.ndim, out.shape)
    if [x.shape[axis] for axis in long] == [size for size in out.shape if size != 1]:
        return x.with_axes([None if size == 1 else long.pop(0) for size in out.shape], out.shape)
    builder = translator.builder
    return as_depth_to_space(builder, x, out.shape) or view(builder.reshape(dense(builder, x), out.shape))


@rule("iota")
def _iota(translator: Translator, *, out: Any, dimension: int, **_: Any) -> View:
    builder, count = translator.builder, out.shape[dimension]
    if is_symbolic(count) or count > _LONGEST_TABLE:
        steps = builder.node("Range", list(map(builder.sizes.scalar, (0, count, 1))), np.int64, (count,))
    else:
        steps = builder.constant(np.arange(count))
    return view(builder.cast(steps, out.dtype), [dimension], out.shape)


@rule("dim_as_value")
def _size(translator: Translator, *, out: Any, dim: Any) -> View:
    return view(translator.builder.cast(translator.builder.sizes.scalar(dim), out.dtype))


@rule("empty", "empty2", on="both")
def _empty(translator: Translator, *, out: Any, **_: Any) -> Value:
    return translator.zeros(out)


def _sliced(builder: Builder, x: View, cuts: dict[int, tuple[Any, Any, int]], shape: Sequence[Any]) -> View:
    """`x` cut to (start, end, step) along some axes. Axes that are broadcast need no node."""
    if any(size == 0 for size in shape) and not is_symbolic(shape):
        return constant_view(builder, np.zeros(shape, x.dtype))
    cuts = {axis: cut for axis, cut in cuts.items() if axis in x.varying}
    if not cuts:
        return dataclasses.replace(x, shape=tuple(shape))
    starts, ends, steps = zip(*cuts.values())
    bounds = map(builder.sizes.vector, (starts, ends, [x.axes[axis] for axis in cuts], steps))
    sizes = [shape[axis] if axis in cuts else size for axis, size in zip(x.layout, x.tensor.shape)]
    return View(builder.like("Slice", x.tensor, *bounds, shape=sizes), x.axes, tuple(shape))


def leading_part(x: Array, shape: Sequence[Any]) -> Array:
    """`x` cut to a shape, where JAX could not prove that the free sizes allow it."""
    cuts = {axis: (0, size, 1) for axis, size in enumerate(shape) if size != x.shape[axis]}
    return emitted(
        lambda translator, x: _sliced(translator.builder, x, cuts, shape), x, shape=shape, dtype=x.dtype
    )


@rule("slice")
def _slice(
    translator: Translator, x: View, *, out: Any, start_indices: Any, limit_indices: Any, strides: Any
) -> View:
    cuts = {}
    for axis, (start, end, size) in enumerate(zip(start_indices, limit_indices, x.shape)):
        if out.shape[axis] != size:
            end = np.iinfo(np.int64).max if end == size else _from_the_end(end, size)
            cuts[axis] = (_from_the_end(start, size), end, strides[axis] if strides else 1)
    return _sliced(translator.builder, x, cuts, out.shape)


def _from_the_end(position: Any, size: Any) -> Any:
    """A position such as `size - 2` as -2, which is a constant."""
    return (
        position - size
        if is_symbolic(position) and not is_symbolic(position - size) and position != size
        else position
    )


@rule("rev")
def _reverse(translator: Translator, x: View, *, out: Any, dimensions: Sequence[int]) -> View:
    return _sliced(translator.builder, x, dict.fromkeys(dimensions, (-1, _BEFORE_THE_START, -1)), out.shape)


@rule("split")
def _split(translator: Translator, x: View, *, out: Any, sizes: Sequence[Any], axis: int) -> list[View]:
    builder = translator.builder
    if axis not in x.varying or len(sizes) == 1:
        return [dataclasses.replace(x, shape=part.shape) for part in out]
    shapes = [[n if a == axis else size for a, size in zip(x.layout, x.tensor.shape)] for n in sizes]
    inputs, types = [x.tensor, builder.sizes.vector(sizes)], [(x.dtype, tuple(shape)) for shape in shapes]
    parts = builder.nodes("Split", inputs, types, axis=x.axes[axis])
    return [View(tensor, x.axes, part.shape) for tensor, part in zip(parts, out)]


@rule("concatenate")
def _concatenate(translator: Translator, *parts: View, out: Any, dimension: int) -> View:
    builder = translator.builder
    parts = tuple(part for part in parts if part.shape[dimension] != 0) or parts[:1]
    if len(parts) == 1:
        return parts[0]
    layout = _joining_layout(leader(parts), dimension)
    tensors, axis = [dense(builder, part, layout) for part in parts], layout.index(dimension)
    return view(builder.concatenate(tensors, axis), layout, out.shape)


def _joining_layout(lead: View, dimension: int) -> list[int | None]:
    layout = lead.layout
    if dimension not in layout and layout.count(None) == 1:  # as when stacking what was unstacked
        layout[layout.index(None)] = dimension
    return layout if set(layout) >= set(range(len(lead.shape))) else lead.full_layout


@rewrite("stack", on="both")
def _stack(*parts: Array, out: Any, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


@rewrite("unstack", on="both")
def _unstack(x: Array, *, out: Any, axis: int) -> list[Array]:
    return [lax.squeeze(part, [axis]) for part in lax.split(x, [1] * len(out), axis)]


@rule("tile")
def _tile(translator: Translator, x: View, *, out: Any, reps: Sequence[Any]) -> View:
    builder, layout = translator.builder, x.full_layout
    counts = builder.sizes.vector(in_layout(reps, layout))
    tiled = builder.like("Tile", dense(builder, x, layout), counts, shape=in_layout(out.shape, layout))
    return view(tiled, layout, out.shape)


@rule("pad")
def _pad(translator: Translator, x: View, fill: View, *, out: Any, padding_config: Any) -> View:
    builder, layout = translator.builder, x.full_layout
    if any(gap != 0 or surely(lambda: min(a, b) < 0) for a, b, gap in padding_config):  # noqa: B023
        return translator.call(_pad_in_steps, x, fill, padding_config)[0]
    widths = [size for side in list(zip(*padding_config))[:2] for size in in_layout(side, layout, 0)]
    if all(width == 0 for width in widths):
        return x
    if math.prod(x.shape) == 0:
        return fill.with_axes([None] * out.ndim, out.shape)
    inputs = dense(builder, x, layout), builder.sizes.vector(widths), arranged(builder, fill, [])
    return view(builder.like("Pad", *inputs, shape=in_layout(out.shape, layout)), layout, out.shape)


def _pad_in_steps(x: Array, fill: Array, config: Sequence[tuple[Any, Any, int]]) -> Array:
    """Interior padding first, then positive padding at the edges, then negative."""
    for axis, (_, _, gap) in enumerate(config):
        if gap != 0 and (size := x.shape[axis]) != 0:
            widths = [(0, gap * (a == axis + 1), 0) for a in range(x.ndim + 1)]
            spread = merged(lax.pad(jnp.expand_dims(x, axis + 1), fill, widths), axis, axis + 2)
            x = lax.slice_in_dim(spread, 0, size * (gap + 1) - gap, axis=axis)
    cuts = [[-n if surely(lambda: n < 0) else 0 for n in sides[:2]] for sides in config]  # noqa: B023
    x = lax.pad(x, fill, [(a + before, b + after, 0) for (a, b, _), (before, after) in zip(config, cuts)])
    return lax.slice(x, [before for before, _ in cuts], [n - after for n, (_, after) in zip(x.shape, cuts)])
