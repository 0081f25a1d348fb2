"""Keeping sampling positions in float32, when the rest of a model runs in half precision.

bfloat16 cannot tell apart the pixels of an axis longer than 256. So the nodes that lead to a sampler's
positions get twins that compute in float32. The nodes under the file's names run only if others read them.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from onnx import TensorProto

from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._core import Operator, widened

_POSITIONS = {
    "GridSample": 1,
    "com.microsoft::GridSample": 1,
    "RoiAlign": 1,
    "MaxRoiPool": 1,
    "DeformConv": 2,
    "Resize": 1,
}
_PRODUCTS = {"MatMul", "Gemm", "Einsum"}
_GEOMETRY = _PRODUCTS | {
    *(
        "AffineGrid",
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Sum",
        "Neg",
        "Abs",
        "Reciprocal",
        "Sqrt",
        "Pow",
        "Exp",
        "Log",
    ),
    *("Sin", "Cos", "Tan", "Atan", "Tanh", "Sigmoid", "Clip", "Min", "Max", "Mod", "Where", "CumSum"),
    *(
        "ReduceSum",
        "ReduceMean",
        "Cast",
        "CastLike",
        "Identity",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
    ),
    *("Transpose", "Expand", "Tile", "Concat", "Split", "Slice", "Pad", "Resize", "Gather", "GatherElements"),
    *("GatherND", "ScatterND", "ScatterElements"),
}


def _in_float32(value: Any) -> Any:
    return widened(value) if getattr(value, "itemsize", 0) == 2 else value


_WIDEN = Operator(_in_float32, "Cast", kind="graph")


def _twin(name: str) -> str:
    return name and derived(name, "in float32")


def _operands(node: Node) -> list[int]:
    declared = node.operator
    return [i for i, name in enumerate(node.inputs) if name and declared.input_name(i) not in declared.static]


def _position_input(node: Node) -> int | None:
    position = _POSITIONS.get(node.kind)
    return position if position is not None and position in _operands(node) else None


def with_float32_coordinates(graph: Graph, constants: Collection[str]) -> Graph:
    weights, wanted, twinned = set(graph.captures).difference(constants), set[str](), set[str]()
    for node in reversed(list(graph.walk())):
        if (position := _position_input(node)) is not None:
            wanted.add(node.inputs[position])
        if node.kind in _GEOMETRY and not wanted.isdisjoint(node.outputs):
            twinned.update(node.outputs)
            if node.kind not in _PRODUCTS or weights.isdisjoint(node.inputs):  # a layer is where they start
                wanted.update(node.inputs[i] for i in _operands(node))
    if not wanted:
        return graph

    def rewrite(part: Graph) -> Graph:
        nodes: list[Node] = []

        def reading_twins(node: Node, positions: Collection[int]) -> Node:
            inputs = list(node.inputs)
            for position in positions:
                name, inputs[position] = inputs[position], _twin(inputs[position])
                if name not in twinned:
                    inputs[position] = derived(f"{name}/{node.outputs[0]}/{len(nodes)}", "in float32")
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
