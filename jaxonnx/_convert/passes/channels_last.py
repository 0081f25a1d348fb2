"""Keeping the channels last from one convolution to the next, which XLA does not do by itself.

Each node that can work on that layout gets a twin which does. The tensor under the file's name is then a
transpose of the twin's result, and is computed only if something else reads it.
"""

import functools
from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._core import Array, Operator, require_rank
from jaxonnx._kernels import to_channels_first, to_channels_last


def _to_last(x: Array) -> Array:
    require_rank(x, "x", 3, or_more=True)
    return to_channels_last(x)


def with_channels_last(graph: Graph) -> Graph:
    twins: dict[str, str] = {}
    nodes: list[Node] = []

    def add_twin(name: str) -> str:
        twins[name] = derived(name, "with channels last")
        return twins[name]

    for node in graph.nodes:
        function, layout = node.operator.function, node.operator.channels_last if node.outputs[0] else None
        if layout and layout.is_preferred and node.inputs[0] not in twins:
            mover = Operator(_to_last, node.operator.op_type)
            nodes.append(
                Node(node.name or node.outputs[0], mover, node.inputs[:1], (add_twin(node.inputs[0]),))
            )
        moved = [name in twins for name in (node.inputs if layout and layout.any_input else node.inputs[:1])]
        if not (layout and any(moved)):
            nodes.append(node)
            continue
        inputs = (*(twins.get(name, name) for name in node.inputs[: len(moved)]), *node.inputs[len(moved) :])
        twin = functools.partial(layout.run, function, *[moved] * layout.any_input)
        declared = replace(
            node.operator, function=functools.update_wrapper(twin, function), folds=False, runs="compiled"
        )
        result = add_twin(node.outputs[0])
        nodes.append(replace(node, operator=declared, inputs=inputs, outputs=(result, *node.outputs[1:])))
        nodes.append(Node(node.name, _TO_FIRST, (result,), node.outputs[:1]))
    return replace(graph, nodes=tuple(nodes))


_TO_FIRST = Operator(to_channels_first, "Transpose")
