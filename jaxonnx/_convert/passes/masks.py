"""`x[mask] = f(x[mask])` without a shape that depends on values, where `f` works element by element.

Exporters write it as NonZero, GatherND, `f` and ScatterND. Here `f` runs on every row instead, and the mask
chooses between its result and `x`. Whether that is the same depends on shapes, which only a trace has. So the
ScatterND becomes a node with two subgraphs: the dense form, and the file's own for where that does not hold.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import numpy as np
from onnx import TensorProto

from jaxonnx._convert.graph import Graph, GraphBreak, Node, derived
from jaxonnx._convert.passes.rewriting import Search, Settings, call, internal
from jaxonnx._core import Tensor, in_float32, is_float, known, namespace, on_host

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


class _Kind(Enum):
    """What a value is, given a mask with K elements set."""

    INDICES = auto()  # (rank, K), from NonZero
    TUPLES = auto()  # (K, rank)
    POSITIONS = auto()  # (K,)
    ABOUT_INDICES = auto()  # follows from the shape of one of those
    ROWS = auto()  # (K, ...), where each row follows from its own place in the mask
    RESHAPED = auto()  # the elements of such rows in their order, or some of them
    SIZES = auto()  # K, then sizes that do not depend on it
    PLAIN = auto()  # reads only the type of rows


class _Selected(NamedTuple):
    kind: _Kind
    mask: str
    dense: str = ""  # the value that stands for it, as if every element of the mask were set


def dense_masks(graph: Graph, settings: Settings) -> Graph:
    def rewrite(part: Graph) -> Graph:
        follower = _Follower(Search(part, settings.constants))
        return replace(part, nodes=tuple(map(follower.visit, part.nodes)))

    return graph.mapped(rewrite) if {"NonZero", "ScatterND"} <= graph.op_types else graph


class _Follower:
    """Follows selections through a graph, and writes the dense form of each node that reads one."""

    def __init__(self, search: Search) -> None:
        self.search, self.constants = search, search.constants
        self.selected: dict[str, _Selected] = {}
        self.exact: list[Node] = []
        self.dense: list[Node] = []
        self.numbers: dict[Any, int] = {}  # equal for values that are computed alike

    def visit(self, node: Node) -> Node:
        if node.custom or node.subgraphs or len(node.outputs) != 1 or not node.inputs:
            return node
        self.number_result(node)
        if node.builtin_type == "ScatterND":
            return self.update(node) or node
        if found := self.of_indices(node) or self.of_sizes(node) or self.of_rows(node):
            self.selected[node.outputs[0]] = found
            self.exact += _fetching(node) if node.builtin_type == "ReduceSum" else [node]
        return node

    def number_result(self, node: Node) -> None:
        """The TorchScript exporter computes a mask again each time that the source writes it."""
        is_simple = all(isinstance(value, int | float | str | tuple) for value in node.attributes.values())
        if is_simple and "key" not in node.operator.keywords:
            key = (node.operator, *node.attributes.items(), *map(self.number, node.inputs))
            self.numbers[node.outputs[0]] = self.numbers.setdefault(key, len(self.numbers))

    def number(self, name: str) -> int:
        value = self.constants.get(name)
        is_small = value is not None and value.size <= 8 and value.dtype != object
        key = (value.dtype, value.shape, value.tobytes()) if is_small else name  # type: ignore[union-attr]
        return self.numbers.setdefault(key, len(self.numbers))

    def source(self, name: str, *op_types: str) -> str:
        """The first input of the node that makes `name`, if that is of one of these types."""
        return (self.search.find(("|".join(op_types), "x", ...), name) or {}).get("x", "")

    def are_alike(self, *masks: str) -> bool:
        def bare(name: str) -> str:
            while (inner := self.source(name, "Identity", "Cast")) and self.keeps(name, TensorProto.BOOL):
                name = inner
            return name

        return len({self.number(bare(mask)) for mask in masks}) == 1

    def keeps(self, name: str, element_type: int) -> bool:
        """Whether the node that makes `name` casts to no other type than this."""
        return self.search.graph.producers[name].attributes.get("to", element_type) == element_type

    def kind(self, name: str) -> _Kind | None:
        return self.selected[name].kind if name in self.selected else None

    def setting(self, node: Node, name: str) -> list[Any] | None:
        """An attribute or a constant input, as a list. It is empty if absent, and None if not constant."""
        if given := node.inputs_for([name]):
            value = self.constants.get(given[0])
            return None if value is None else value.ravel().tolist()
        return np.ravel(node.attributes.get(name, ())).tolist()

    def add(self, node: Node, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = derived(node.outputs[0], "for every row", len(self.dense))
        self.dense.append(call(node, f"jaxonnx::{op_type}", inputs, output, **attributes))
        return output

    def copy(self, node: Node, inputs: list[str]) -> str:
        output = derived(node.outputs[0], "for every row", len(self.dense))
        self.dense.append(replace(node, inputs=tuple(inputs), outputs=(output,)))
        return output

    def densely(self, name: str) -> str:
        """What the dense form reads for an operand. One that it has no stand-in for comes from outside."""
        return self.selected[name].dense if self.kind(name) in (_Kind.ROWS, _Kind.PLAIN) else name

    def of_indices(self, node: Node) -> _Selected | None:
        op_type, first = node.builtin_type, self.selected.get(node.inputs[0])
        if op_type == "NonZero":
            return _Selected(_Kind.INDICES, node.inputs[0])
        if first is None or first.dense:
            return None
        if op_type == "Shape" or (
            first.kind is _Kind.ABOUT_INDICES and op_type in ("Gather", "Slice", "Cast", *_RESHAPES)
        ):
            return first._replace(kind=_Kind.ABOUT_INDICES)
        if op_type in ("Identity", "Cast", "Max", "Concat") and len(node.inputs) == 1:
            return first if self.keeps(node.outputs[0], TensorProto.INT64) else None
        if op_type == "Expand":  # to its own shape, as the indices of several axes would be to a common one
            measured = self.selected.get(self.source(node.inputs[1], "Shape"))
            return first if measured == first and first.kind is _Kind.POSITIONS else None
        if op_type == "Transpose" and first.kind is _Kind.INDICES:
            return first._replace(kind=_Kind.TUPLES) if self.setting(node, "perm") in ([], [1, 0]) else None
        steps = {("Squeeze", _Kind.TUPLES): _Kind.POSITIONS, ("Unsqueeze", _Kind.POSITIONS): _Kind.TUPLES}
        if (op_type, first.kind) in steps and self.setting(node, "axes") in ([1], [-1]):
            return first._replace(kind=steps[op_type, first.kind])
        return None

    def of_sizes(self, node: Node) -> _Selected | None:
        op_type, first = node.builtin_type, self.selected.get(node.inputs[0])
        if op_type == "ReduceSum" and (flags := self.source(node.inputs[0], "Cast")):
            is_total = self.setting(node, "axes") == [] and not node.attributes.get("noop_with_empty_axes")
            if is_total and self.keeps(node.inputs[0], TensorProto.INT64):
                count = self.add(node, "MaskSize", flags, keepdims=node.attributes.get("keepdims", 1))
                return _Selected(_Kind.SIZES, self.source(flags, "Reshape") or flags, count)
        if first is None:
            return None
        is_whole = not node.attributes.get("start") and node.attributes.get("end") is None
        is_shape = first.kind is _Kind.ROWS and op_type == "Shape" and is_whole
        keeps_count_first = first.kind is _Kind.SIZES and (
            op_type in ("Concat", "Identity", *_RESHAPES)
            or (op_type == "Cast" and self.keeps(node.outputs[0], TensorProto.INT64))
        )
        if is_shape or keeps_count_first:
            return _Selected(_Kind.SIZES, first.mask, self.copy(node, [first.dense, *node.inputs[1:]]))
        return None

    def of_rows(self, node: Node) -> _Selected | None:
        op_type, first = node.builtin_type, self.selected.get(node.inputs[0])
        last = self.selected.get(node.inputs[-1])
        indices = {"GatherND": _Kind.TUPLES, "Gather": _Kind.POSITIONS}.get(op_type)
        if last and last.kind is indices and not any(node.attributes.values()):
            flags = self.add(node, "MaskFlags", last.mask)
            return _Selected(_Kind.ROWS, last.mask, self.add(node, "AllRows", node.inputs[0], flags))
        if last and last.kind is _Kind.SIZES and op_type in ("Expand", "ConstantOfShape"):
            operands = [self.aligned(node, name, last) for name in node.inputs[:-1]]
            return _Selected(_Kind.ROWS, last.mask, self.copy(node, [*operands, last.dense]))
        if node.is_elementwise:
            return self.of_elements(node)
        if first is None or first.kind not in (_Kind.ROWS, _Kind.RESHAPED):
            return None
        if first.kind is _Kind.ROWS and self.leaves_first_axis(node):
            return first._replace(dense=self.copy(node, [first.dense, *node.inputs[1:]]))
        # These only drop elements. If ScatterND then gets as many as there were, they have done nothing.
        steps = self.setting(node, "steps")
        is_cut = op_type == "Slice" and steps is not None and set(steps) <= {1}
        return first._replace(kind=_Kind.RESHAPED) if is_cut or op_type in _RESHAPES else None

    def leaves_first_axis(self, node: Node) -> bool:
        if node.builtin_type == "Unsqueeze":
            axes = self.setting(node, "axes") or [0]
            return axes == [-1] or min(axes) > 0
        return node.builtin_type == "Transpose" and (self.setting(node, "perm") or [])[:1] == [0]

    def of_elements(self, node: Node) -> _Selected | None:
        inputs = list(map(self.densely, node.inputs))
        if inputs == list(node.inputs):
            return None
        # The bounds of a Clip are scalars, and CastLike reads only a type.
        count = 1 if node.builtin_type in ("Clip", "CastLike") else len(inputs)
        rows = [self.selected[name] for name in node.inputs[:count] if self.kind(name) is _Kind.ROWS]
        if not rows:
            is_plain = _Kind.ROWS not in map(self.kind, node.inputs) or node.builtin_type == "CastLike"
            return _Selected(_Kind.PLAIN, "", self.copy(node, inputs)) if is_plain else None
        inputs[:count] = [self.aligned(node, name, rows[0]) for name in node.inputs[:count]]
        return rows[0]._replace(dense=self.copy(node, inputs))

    def aligned(self, node: Node, name: str, like: _Selected) -> str:
        is_rows = self.kind(name) is _Kind.ROWS and self.are_alike(self.selected[name].mask, like.mask)
        operand = self.densely(name) if is_rows or self.kind(name) is _Kind.PLAIN else name
        flags, by_sizes = self.add(node, "MaskFlags", like.mask), like.kind is _Kind.SIZES
        return self.add(node, "RowOperand", operand, flags, like.dense, is_rows=is_rows, by_sizes=by_sizes)

    def update(self, node: Node) -> Node | None:
        data, indices, updates = node.inputs
        is_masked = self.kind(indices) is _Kind.TUPLES and self.kind(updates) in (_Kind.ROWS, _Kind.RESHAPED)
        if not is_masked or node.attributes.get("reduction", "none") != "none":
            return None
        # A mask of rows is first spread over their elements.
        rows, masks = self.selected[updates], [self.selected[indices].mask]
        while not self.are_alike(masks[0], rows.mask):
            if not (inner := self.source(masks[0], "Expand", "Identity", *_RESHAPES)):
                return None
            masks.insert(0, inner)
        flags = self.add(node, "MaskFlags", *masks)
        merged = call(node, "jaxonnx::MergeRows", (data, rows.dense, flags, masks[-1]), *node.outputs)
        forms = {
            "dense": Graph((), node.outputs, (*self.dense, replace(merged, same_type=((0, 1),)))).pruned(),
            "exact": Graph((), node.outputs, (*self.exact, node)).pruned(),
        }
        return call(node, "jaxonnx::MaskedUpdate", [rows.mask], *node.outputs, **forms)


def _fetching(count: Node) -> list[Node]:
    summed = derived(count.outputs[0], "on the device")
    return [replace(count, outputs=(summed,)), call(count, "jaxonnx::Fetch", [summed], *count.outputs)]


_NOT_DENSE = GraphBreak(
    "these shapes make a masked element depend on how many others there are, so the mask must be known. "
    "Call the model outside jit, vmap and scan"
)


@internal("MaskedUpdate", runs="graph")
def _update(mask: Tensor, *, dense: Callable[[], Any], exact: Callable[[], Any], context: Any) -> Any:
    results = (exact if context.run_in_segments or on_host(mask) else dense)()
    return results if isinstance(results, GraphBreak) else results[0]


@internal("Fetch", runs="host")
def _fetch(count: Tensor) -> np.ndarray:
    return known(count, "a count")


@internal("MaskFlags", folds=True)
def _flags(mask: Tensor, *spread: Tensor) -> Tensor | GraphBreak:
    """The mask as booleans. Each of `spread` must repeat the one before it, along new last axes only."""
    are_repeats = all(
        (before.ndim == after.ndim or before.size == after.size) and after.shape[: mask.ndim] == mask.shape
        for before, after in zip((mask, *spread), spread)
    )
    return mask.astype(bool) if mask.ndim and are_repeats else _NOT_DENSE


@internal("MaskSize", metadata=("flags",), runs="graph")
def _size(flags: Tensor, *, keepdims: int) -> np.ndarray | GraphBreak:
    return np.array(flags.size).reshape((1,) * flags.ndim * keepdims) if flags.dtype == bool else _NOT_DENSE


@internal("AllRows", folds=True)
def _rows(x: Tensor, flags: Tensor) -> Tensor | GraphBreak:
    fits = x.shape[: flags.ndim] == flags.shape
    return x.reshape(math.prod(flags.shape), *x.shape[flags.ndim :]) if fits else _NOT_DENSE


@internal("RowOperand", metadata=("like",), runs="graph")
def _operand(x: Tensor, flags: Tensor, like: Tensor, *, is_rows: bool, by_sizes: bool) -> Tensor | GraphBreak:
    """An operand of `f`, which takes no gradient from a row that is not selected, where that may be NaN."""
    rank = like.size if by_sizes else like.ndim
    if not (x.ndim == rank if is_rows else x.ndim < rank or (x.ndim == rank and x.shape[0] == 1)):
        return _NOT_DENSE
    if on_host(x) or not is_float(x.dtype):
        return x
    by_row = flags.reshape(flags.size, *(1,) * (rank - 1))
    return in_float32(lambda x: jax.numpy.where(by_row, x, jax.lax.stop_gradient(x)), x)


@internal("MergeRows", metadata=("spread",), folds=True)
def _merged(data: Tensor, rows: Tensor, flags: Tensor, spread: Tensor) -> Tensor | GraphBreak:
    if data.shape[: spread.ndim] != spread.shape or rows.size != data.size:
        return _NOT_DENSE
    chosen = flags.reshape(flags.shape + (1,) * (data.ndim - flags.ndim))
    return namespace(data, rows, flags).where(chosen, rows.reshape(data.shape), data)
