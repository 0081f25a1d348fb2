"""Running the nodes after NonZero or NonMaxSuppression without compiling for each number of results.

Those that fold run in NumPy. Those that work element by element or row by row are compiled by themselves, for
an operand that is padded up to a power of two. Any other starts a stretch, which compiles for each shape.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.graph import Graph, Node, is_elementwise
from jaxonnx._convert.run.interpreter import evaluate
from jaxonnx._convert.run.scope import Scope
from jaxonnx._convert.run.wide_integers import to_data
from jaxonnx._core import is_float, is_readable, is_text, on_host

_SELECTING = ("NonZero", "NonMaxSuppression", "Compress", "Unique")
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
_FEWEST_ELEMENTS, _FEWEST_ROWS = 1024, 128  # that an operand is padded to


def release(value: Any) -> Any:
    """Turn a known value into data, so that the next stretch is not compiled anew for each such value."""
    return to_data(value) if on_host(value) and not is_text(value) else value


def find_tails(graph: Graph) -> frozenset[Node]:
    """The selections that have a tail: all but those whose results are only scattered back.

    What lies between such a mask and its scatter may be much of a network, which is faster in one stretch.
    """
    nodes, leading_out = list(graph.walk()), set(graph.outputs)
    leading_out.update(name for node in nodes for inner in node.subgraphs.values() for name in inner.outputs)
    for node in reversed(nodes):
        if node.builtin_type == "NonMaxSuppression":
            leading_out.update(node.outputs)
        if not leading_out.isdisjoint(node.outputs):
            leading_out.update(node.inputs[:1] if node.builtin_type in _SCATTERS else node.inputs)
    return frozenset(
        n for n in nodes if n.builtin_type in _SELECTING and not leading_out.isdisjoint(n.outputs)
    )


@dataclass
class Tail:
    """The values of one call that follow from a selection.

    Attributes:
        starts: The selections that `find_tails` gives.
        varying: Those whose shape, or whose known value, changes with the number of results.
        held: Those that are NumPy arrays for the moment, but are data to a stretch.
    """

    starts: frozenset[Node]
    varying: set[str] = field(default_factory=set)
    held: set[str] = field(default_factory=set)

    def is_read_by(self, node: Node) -> bool:
        return not self.varying.isdisjoint(node.reads)

    def end_of_stretch(self, nodes: Sequence[Node], start: int) -> int:
        """A stretch that reads no varying value at its start stops before the first node that does."""
        if not self.varying or self.is_read_by(nodes[start]):
            return len(nodes)
        return next((i for i in range(start, len(nodes)) if self.is_read_by(nodes[i])), len(nodes))

    def released(self, name: str, value: Any) -> Any:
        return jax.tree.map(release, value) if name in self.held else value

    def forget(self, names: Collection[str]) -> None:
        self.varying.difference_update(names)
        self.held.difference_update(names)

    def takes(self, node: Node, scope: Scope) -> bool:
        """Whether `node` selects by data or reads what was selected, and can run here."""
        if node.builtin_type in _SELECTING:
            deciding = node.inputs_for(node.operator.best_known) or node.reads
            is_new = node in self.starts and any(isinstance(scope[name], jax.Array) for name in deciding)
            return (is_new or self.is_read_by(node)) and is_readable([scope[name] for name in node.reads])
        if node.custom or not self.is_read_by(node):
            return False
        operands = [scope[name] for name in node.reads]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands)):
            return False  # NumPy would lose its gradient
        return _runs_in_numpy(node) or self._is_paddable(node, scope)

    def _is_paddable(self, node: Node, scope: Scope) -> bool:
        x, *others = (scope[name] for name in node.inputs)
        if not self.varying.isdisjoint(node.inputs[1:]) or not hasattr(x, "shape") or is_text(x):
            return False
        if is_elementwise(node):
            return not others
        if x.ndim < 2:
            return False
        match node.builtin_type:
            case "Softmax" | "LogSoftmax":
                return node.attributes.get("axis", 1) not in (0, -x.ndim)
            case "MatMul":
                return np.ndim(others[0]) <= 2
            case "Gemm":
                bias = np.shape(others[1]) if others[1:] else ()
                return not node.attributes.get("trans_a") and bias[:-1] in ((), (1,))
        return False

    def run(
        self, node: Node, scope: Scope, compiled: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> dict[str, Any]:
        """Add the outputs of a node that it `takes` to `scope`, and give any alarms.

        `compiled` runs that node alone, with some of its inputs replaced.
        """
        alarms: dict[str, Any] = {}
        if _runs_in_numpy(node):
            results = _in_numpy(node, scope, alarms)
        else:
            results = _padded(node, np.asarray(scope[node.inputs[0]]), compiled)
        values = set(node.reads).difference(node.inputs_for(node.operator.metadata))
        is_data = any(name in self.held or not on_host(scope[name]) for name in values)
        is_data |= not _runs_in_numpy(node)
        has_fixed_size = node.builtin_type in _SCATTERS and node.inputs[0] not in self.varying
        self.forget(results)
        for name, value in results.items():
            if is_data and (has_fixed_size or getattr(value, "ndim", None) == 0):
                scope[name] = release(value)
                continue
            scope[name] = value
            self.varying.add(name)
            self.held.update([name] * is_data)
        return alarms


def _runs_in_numpy(node: Node) -> bool:
    declared = node.operator
    return declared.folds or declared.runs == "host" or node.builtin_type in ("Identity", "If")


def _fetched(value: Any) -> Any:
    if _is_concrete(value):
        return np.asarray(value)
    # A broadcast would be repeated on the device, by a program for its shape.
    return value.copy() if isinstance(value, np.ndarray) and 0 in value.strides else value


def _in_numpy(node: Node, scope: Scope, alarms: dict[str, Any]) -> dict[str, Any]:
    context = replace(scope.context, wanted=frozenset(node.outputs), alarms=alarms)
    local = Scope({name: scope[name] for name in node.reads}, context, scope)
    for name in set(node.inputs).difference(node.inputs_for(node.operator.metadata)):
        local[name] = np.asarray(local[name]) if _is_concrete(local[name]) else local[name]
    for group in node.same_type or ():
        _harmonise([node.inputs[i] for i in group], local)
    evaluate(node, local)
    return {name: _fetched(local[name]) for name in node.outputs if name}


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _harmonise(names: list[str], scope: Scope) -> None:
    """Give one type to floats that must share it, as the interpreter does for data."""
    floats = {name: x for name in names if on_host(x := scope[name]) and is_float(x.dtype)}
    if len(types := {x.dtype for x in floats.values()}) > 1:
        dtype = scope.context.compute_type or max(types, key=lambda dtype: dtype.itemsize)
        limit = float(jax.numpy.finfo(dtype).max)
        for name, x in floats.items():
            wide = x.astype(np.float64)
            scope[name] = np.where(np.isfinite(wide), wide.clip(-limit, limit), wide).astype(dtype)


def _padded(
    node: Node, x: np.ndarray, compiled: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    by_element = is_elementwise(node)
    rows, fewest = (x.ravel(), _FEWEST_ELEMENTS) if by_element else (x, _FEWEST_ROWS)
    # Repeats of the rows, which give no NaN that the rows themselves do not.
    padded = np.resize(rows, (max(fewest, 1 << (len(rows) - 1).bit_length()), *rows.shape[1:]))
    with jax.ensure_compile_time_eval():
        y = np.asarray(compiled({node.inputs[0]: to_data(padded)})[node.outputs[0]])[: len(rows)]
    return {node.outputs[0]: y.reshape(x.shape) if by_element else y}
