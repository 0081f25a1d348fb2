"""Keeping sampling positions in float32, when the rest of a model runs in half precision.

bfloat16 cannot tell apart the pixels of an axis longer than 256. So the nodes that lead to a sampler's
positions get twins that compute in float32. The nodes under the file's names run only if others read them.
"""

import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from onnx import TensorProto

from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._core import Operator, widened
from jaxonnx._kernels import ELEMENTWISE

_PRODUCTS = {"MatMul", "Gemm", "Einsum"}
_SUMS_AND_SELECTIONS = {"AffineGrid", "ReduceSum", "ReduceMean", "CumSum", "Where", "Mod"}
_SUMS_AND_SELECTIONS |= {"Gather", "GatherElements", "GatherND", "ScatterND", "ScatterElements"}


def _in_float32(value: Any) -> Any:
    return widened(value) if getattr(value, "itemsize", 0) == 2 else value


_WIDEN = Operator(_in_float32, "Cast", runs="graph")


def _twin(name: str) -> str:
    return name and derived(name, "in float32")


def _operands(node: Node) -> list[int]:
    declared = node.operator
    return [i for i, name in enumerate(node.inputs) if name and declared.input_name(i) not in declared.static]


def _position_input(node: Node) -> int | None:
    return next((i for i in _operands(node) if node.operator.input_name(i) == node.operator.positions), None)


def _is_geometry(node: Node) -> bool:
    declared = node.operator
    is_simple = declared.channels_last is ELEMENTWISE or (
        declared.rearranges and "Linear" not in declared.op_type
    )
    return not node.custom and (is_simple or node.builtin_type in _PRODUCTS | _SUMS_AND_SELECTIONS)


def with_float32_coordinates(graph: Graph, constants: Collection[str]) -> Graph:
    weights, wanted, twinned = set(graph.captures).difference(constants), set[str](), set[str]()
    for node in reversed(list(graph.walk())):
        if (position := _position_input(node)) is not None:
            wanted.add(node.inputs[position])
        if _is_geometry(node) and not wanted.isdisjoint(node.outputs):
            twinned.update(node.outputs)
            if node.builtin_type not in _PRODUCTS or weights.isdisjoint(
                node.inputs
            ):  # a layer is where they start
                wanted.update(node.inputs[i] for i in _operands(node))
    if not wanted:
        return graph
    numbers = itertools.count()  # each reader widens for itself, as it may lie in another subgraph

    def rewrite(part: Graph) -> Graph:
        nodes: list[Node] = []

        def reading_twins(node: Node, positions: Collection[int]) -> Node:
            inputs = list(node.inputs)
            for position in positions:
                name, inputs[position] = inputs[position], _twin(inputs[position])
                if name not in twinned:
                    inputs[position] = derived(name, "in float32", next(numbers))
                    nodes.append(Node(node.name, _WIDEN, (name,), (inputs[position],)))
            groups = tuple(tuple(i for i in group if i not in positions) for group in node.same_type or ())
            return replace(node, inputs=tuple(inputs), same_type=groups)

        for node in part.nodes:
            position = _position_input(node)
            nodes.append(node if position is None else reading_twins(node, [position]))
            if not twinned.isdisjoint(filter(None, node.outputs)):
                twin = replace(reading_twins(node, _operands(node)), outputs=tuple(map(_twin, node.outputs)))
                if node.attributes.get("to") in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
                    twin = replace(twin, attributes={**node.attributes, "to": TensorProto.FLOAT})
                nodes.append(twin)
        return replace(part, nodes=tuple(nodes))

    return graph.mapped(rewrite)
