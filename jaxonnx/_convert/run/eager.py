"""Running the nodes after a selection, such as NonZero, one by one, so that no number of results compiles.

Those that fold run in NumPy. Those that work element by element or row by row are compiled by themselves, for
an operand that is padded up to a power of two. Any other starts a segment, which compiles for each shape.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.graph import Graph, GraphBreak, Node
from jaxonnx._convert.run.interpreter import SELECTIONS, evaluate
from jaxonnx._convert.run.precision import harmonised
from jaxonnx._convert.run.scope import Scope
from jaxonnx._convert.run.wide_integers import to_data
from jaxonnx._core import is_readable, is_text, on_host

_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
_FEWEST_ELEMENTS, _FEWEST_ROWS = 1024, 128  # that an operand is padded to
_MOST_PADDING = 2**17  # elements. Long rows are padded to fewer


def release(value: Any) -> Any:
    """Turn a known value into data, so that the next segment is not compiled anew for each such value."""
    return to_data(value) if on_host(value) and not is_text(value) else value


def find_selections(graph: Graph) -> frozenset[Node]:
    """The selections whose readers run eagerly: all but those whose results are only scattered back.

    What lies between such a mask and its scatter may be much of a network, which is faster in one segment.
    """
    nodes, leading_out = graph.all_nodes, set(graph.all_outputs)
    for node in reversed(nodes):
        if node.builtin_type == "NonMaxSuppression":
            leading_out.update(node.outputs)
        if not leading_out.isdisjoint(node.outputs):
            leading_out.update(node.inputs[:1] if node.builtin_type in _SCATTERS else node.inputs)
    return frozenset(
        n for n in nodes if n.builtin_type in SELECTIONS and not leading_out.isdisjoint(n.outputs)
    )


@dataclass
class EagerNodes:
    """The values of one call that follow from a selection.

    Attributes:
        starts: The selections that `find_selections` gives.
        varying: Those whose shape, or whose known value, changes with the number of results.
        held: Those that are NumPy arrays for the moment, but are data to a segment.
    """

    starts: frozenset[Node]
    varying: set[str] = field(default_factory=set)
    held: set[str] = field(default_factory=set)

    def is_read_by(self, node: Node) -> bool:
        return not self.varying.isdisjoint(node.reads)

    def end_of_segment(self, nodes: Sequence[Node], start: int) -> int:
        """A segment that reads no varying value at its start stops before the first node that does."""
        if not self.varying or self.is_read_by(nodes[start]):
            return len(nodes)
        return next((i for i in range(start, len(nodes)) if self.is_read_by(nodes[i])), len(nodes))

    def released(self, name: str, value: Any) -> Any:
        return jax.tree.map(release, value) if name in self.held else value

    def release_for(self, node: Node, scope: Scope) -> None:
        scope.update({name: self.released(name, scope[name]) for name in self.held.intersection(node.reads)})
        self.held.difference_update(node.reads)

    def forget(self, names: Collection[str]) -> None:
        self.varying.difference_update(names)
        self.held.difference_update(names)

    def takes(self, node: Node, scope: Scope) -> bool:
        """Whether `node` selects by data or reads what was selected, and can run here."""
        if node.builtin_type in SELECTIONS:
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
        if node.is_elementwise:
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

    def run(self, node: Node, scope: Scope, compiled: Callable[..., Any]) -> dict[str, Any] | GraphBreak:
        """Add the outputs of a node that it `takes` to `scope`, and give any deferred errors.

        `compiled` runs that node alone, with some of its inputs replaced.
        """
        errors: dict[str, Any] = {}
        if not _runs_in_numpy(node):
            results = _padded(node, np.asarray(scope[node.inputs[0]]), compiled)
        elif isinstance(found := _in_numpy(node, scope, errors), GraphBreak):
            return found
        else:
            results = found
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
            if is_data:
                self.held.add(name)
        return errors


def _runs_in_numpy(node: Node) -> bool:
    declared = node.operator
    return declared.folds or declared.runs == "host" or node.builtin_type in ("Identity", "If")


def _fetched(value: Any) -> Any:
    if _is_concrete(value):
        return np.asarray(value)
    # A broadcast would be repeated on the device, by a program for its shape.
    return value.copy() if isinstance(value, np.ndarray) and 0 in value.strides else value


def _in_numpy(node: Node, scope: Scope, errors: dict[str, Any]) -> dict[str, Any] | GraphBreak:
    context = replace(scope.context, wanted=frozenset(node.outputs), deferred_errors=errors)
    values = set(node.inputs).difference(node.inputs_for(node.operator.metadata))
    inputs = [
        np.asarray(scope[n]) if n in values and _is_concrete(scope[n]) else scope[n] for n in node.inputs
    ]
    inputs = harmonised(inputs, node.same_type or (), context.compute_type)
    local = Scope({name: scope[name] for name in node.reads} | dict(zip(node.inputs, inputs)), context, scope)
    return evaluate(node, local) or {name: _fetched(local[name]) for name in node.outputs if name}


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _padded(node: Node, x: np.ndarray, compiled: Callable[..., Any]) -> dict[str, Any]:
    by_element = node.is_elementwise
    rows, fewest = x.ravel(), _FEWEST_ELEMENTS
    if not by_element:
        rows, fewest = x, min(_FEWEST_ROWS, _MOST_PADDING >> (math.prod(x.shape[1:]) - 1).bit_length())
    # Repeats of the rows, which give no NaN that the rows themselves do not.
    padded = np.resize(rows, (max(fewest, 1 << (len(rows) - 1).bit_length()), *rows.shape[1:]))
    with jax.ensure_compile_time_eval():
        y = np.asarray(compiled({node.inputs[0]: to_data(padded)})[1][node.outputs[0]])[: len(rows)]
    return {node.outputs[0]: y.reshape(x.shape) if by_element else y}
