"""Finding the work that depends on weights alone, so that a model can do it once.

That is casts, dequantising and whatever else a file computes from its weights, and each operator's own
`Preparation`.
"""

import itertools
import math
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, cast

import jax

from jaxonnx._convert.files import ValueType
from jaxonnx._convert.graph import Graph, Node, derived, prepared_variants, role_of
from jaxonnx._core import is_float

SMALLEST_KEPT = 2**12  # elements; fewer take less time to make than to pass
MOST_KEPT_BYTES = 2**31
_MOST_VALUES_A_BYTE = 4  # in a quantised tensor
# XLA folds these into their readers, so keeping their results would only take memory.
_FREE = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class WeightsWork:
    """What a graph could do ahead. Which results are worth keeping shows once they have shapes.

    Attributes:
        graph: Computes them all, from stored tensors.
    """

    def __init__(
        self, whole: Graph, weights: Mapping[str, ValueType], constants: Set[str], statics: Set[str]
    ) -> None:
        self._whole, self._prepared = whole, dict[Node, str]()
        known = {"", *constants} - set(whole.inputs)
        ready = known | (weights.keys() - set(whole.inputs))
        sizes = {name: math.prod(cast(tuple[int, ...], type_.shape)) for name, type_ in weights.items()}
        large = {name for name, size in sizes.items() if size * _MOST_VALUES_A_BYTE >= SMALLEST_KEPT}
        nodes, makers = list[Node](), dict[Any, Node]()
        for node in whole.nodes:
            if not _is_pure(node):
                continue
            if not ready.issuperset(node.inputs):
                if not (maker := _preparing(node)) or not ready.issuperset(maker.inputs):
                    continue
                # Layers that share weights share what is made of them.
                made = makers.setdefault((maker.operator, maker.inputs, repr(maker.attributes)), maker)
                self._prepared[node], node = made.outputs[0], maker
            if known.issuperset(node.inputs_for(node.operator.static)):
                nodes.append(node)
                ready.update(node.outputs)
                known.update(node.outputs if known.issuperset(node.inputs) else ())
                large.update(() if large.isdisjoint(node.inputs) else filter(None, node.outputs))
        costly = (name for node in nodes if node.builtin_type not in _FREE for name in node.outputs)
        unfit = {*statics, *whole.outputs}
        results = tuple(name for name in costly if name in large and name not in unfit)
        self.graph = Graph((), results, tuple(nodes)).pruned()

    def worth_keeping(self, results: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Of the outputs of `graph`, the large ones that the rest reads, as far as they fit the limit."""
        arrays = {name: y for name, y in results.items() if isinstance(y, jax.Array)}
        large = {name: y for name, y in arrays.items() if y.size >= SMALLEST_KEPT}
        worthy = {name: y for name, y in large.items() if is_float(y.dtype) or "rounding" in role_of(name)}
        read = [name for name in self.rest(worthy.keys()).captures if name in worthy]
        totals = itertools.accumulate(worthy[name].size * worthy[name].dtype.itemsize for name in read)
        return {name: worthy[name] for name, total in zip(read, totals) if total <= MOST_KEPT_BYTES}

    def rest(self, kept: Set[str]) -> Graph:
        """The whole graph, less what is `kept`."""
        whole, prepared = self._whole, self._prepared
        nodes = tuple(_with_prepared(n, prepared[n]) if prepared.get(n) in kept else n for n in whole.nodes)
        needed = replace(whole, nodes=nodes).between({*whole.inputs, *kept}, whole.outputs)
        return replace(whole, nodes=needed.nodes)


def _is_pure(node: Node) -> bool:
    declared = node.operator
    return declared.runs == "compiled" and not (node.custom or node.subgraphs or "key" in declared.keywords)


def _preparing(node: Node) -> Node | None:
    if not (preparation := node.operator.preparation):
        return None
    inputs = tuple(node.inputs[i] for i in preparation.positions if i < len(node.inputs))
    result = derived(next(filter(None, node.outputs)), "prepared weights")
    preparing = prepared_variants(node.operator)[0]
    return Node(node.name, preparing, inputs, (result,), node.attributes, (), origin=node.origin or node)


def _with_prepared(node: Node, prepared: str) -> Node:
    assert node.operator.preparation
    changed = node.with_inputs(dict.fromkeys(node.operator.preparation.positions, prepared))
    return replace(changed, operator=prepared_variants(node.operator)[1], origin=node.origin or node)
