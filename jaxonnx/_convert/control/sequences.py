"""Sequences and optionals. A sequence is a list or a `Stack`; an empty optional is None."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.control.tracing import first_break
from jaxonnx._convert.graph import GraphBreak, needing_value
from jaxonnx._convert.run import Body, Stack, TensorSequence, as_index, length_of, to_data
from jaxonnx._core import (
    Tensor,
    as_sizes,
    axis_of,
    check_bounds,
    describe,
    flag,
    ints,
    is_readable,
    is_symbolic,
    is_text,
    known,
    on_host,
    plain,
    register,
    require,
    scalar,
)
from jaxonnx.ops import gather


def _require_sequence(value: Any) -> None:
    require(isinstance(value, list | Stack), describe(value), "a sequence")


def _position(position: Any, length: int) -> int:
    index = scalar(known(position, "the position"), "position")
    check_bounds(index, length)
    return index


@register("SequenceEmpty", since=11, runs="graph", differentiable=False)
def sequence_empty(*, dtype: int = 1) -> TensorSequence:
    return []


@register("SequenceConstruct", since=11, runs="graph")
def sequence_construct(*inputs: Tensor) -> TensorSequence:
    return list(inputs)


@register("SequenceLength", since=11, runs="graph", metadata=("sequence",), differentiable=False)
def sequence_length(sequence: TensorSequence) -> np.ndarray:
    _require_sequence(sequence)
    return as_sizes(length_of(sequence))


@register("SequenceAt", since=11, runs="graph", best_known=("position",))
def sequence_at(sequence: TensorSequence, position: Tensor) -> Tensor | GraphBreak:
    _require_sequence(sequence)
    is_open = isinstance(position, jax.Array) or is_symbolic(position, length_of(sequence))
    if is_open and (stack := Stack.of(sequence)):
        return plain(gather)(stack.array, as_index(to_data(position)).reshape(()))
    if not is_readable(position):
        return needing_value("the position")
    return sequence[_position(position, len(sequence))]


@register("SequenceInsert", since=11, runs="graph", static=("position",))
def sequence_insert(
    sequence: TensorSequence, tensor: Tensor, position: Tensor | None = None
) -> TensorSequence:
    _require_sequence(sequence)
    items = list(sequence)
    at_end = position is None or scalar(known(position, "the position"), "position") == len(items)
    items.insert(len(items) if at_end else _position(position, len(items)), tensor)
    return items


@register("SequenceErase", since=11, runs="graph", static=("position",))
def sequence_erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    _require_sequence(sequence)
    items = list(sequence)
    del items[_position(-1 if position is None else position, len(items))]
    return items


@register("SplitToSequence", since=11, runs="graph", static=("split",))
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis]
    given = np.array(1) if split is None else known(split, "split")
    if split is None and is_symbolic(length):
        rows = jnp.moveaxis(x, axis, 0)
        return Stack(jnp.expand_dims(rows, axis + 1) if flag(keepdims, "keepdims") else rows)
    if given.ndim == 0:
        require(given > 0, f"split={given}", "a positive size")
        sizes = (int(given),) * (length // int(given)) + ((length % int(given),) if length % given else ())
    else:
        sizes = ints(given, "split")
        require(sum(sizes) == length and min(sizes, default=0) >= 0, f"split={sizes}", f"a total of {length}")
    drops_axis = split is None and not flag(keepdims, "keepdims")
    if not on_host(x) and len(set(sizes)) == 1:
        parts = (len(sizes),) if drops_axis else (len(sizes), sizes[0])
        return Stack(jnp.moveaxis(x.reshape(x.shape[:axis] + parts + x.shape[axis + 1 :]), axis, 0))
    ends = np.cumsum(sizes).tolist()
    items = [x[(slice(None),) * axis + (slice(end - size, end),)] for size, end in zip(sizes, ends)]
    return [item.squeeze(axis) for item in items] if drops_axis else items


@register("ConcatFromSequence", since=11, runs="graph")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor | GraphBreak:
    _require_sequence(sequence)
    require(sequence, "an empty sequence", "at least one tensor")
    stacks = flag(new_axis, "new_axis")
    if isinstance(sequence, Stack):
        axis = axis_of(axis, sequence.array.ndim - (not stacks))
        y = jnp.moveaxis(sequence.array, 0, axis)
        return y if stacks else jax.lax.collapse(y, axis, axis + 2)
    if all(map(on_host, sequence)):
        return (np.stack if stacks else np.concatenate)(sequence, axis)
    if any(map(is_text, sequence)):
        return GraphBreak("strings cannot be joined with traced values")
    return (jnp.stack if stacks else jnp.concatenate)([to_data(item) for item in sequence], axis)


@register("SequenceMap", since=17, runs="graph", outputs=None)
def sequence_map(
    sequence: TensorSequence, *others: Any, body: Body
) -> tuple[TensorSequence, ...] | GraphBreak:
    _require_sequence(sequence)
    count = len(sequence)
    columns = [value if isinstance(value, list | Stack) else [value] * count for value in (sequence, *others)]
    require(
        {len(c) for c in columns} == {count},
        f"sequences of {[len(c) for c in columns]} tensors",
        "one length",
    )
    rows: list[Any] = [body(*row, step=index) for index, row in enumerate(zip(*columns))]
    return first_break(*rows) or tuple([row[i] for row in rows] for i in range(len(body.graph.outputs)))


@register("Optional", since=15, runs="graph")
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@register("OptionalHasElement", since=15, runs="graph", metadata=("value",), differentiable=False)
def optional_has_element(value: Any = None) -> np.ndarray:
    return np.array(value is not None)


@register("OptionalGetElement", since=15, runs="graph")
def optional_get_element(value: Any) -> Any:
    require(value is not None, "an empty optional", "one with an element")
    return value
