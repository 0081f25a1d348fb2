"""Storing each sum of a residual stream, `x = x + f(x)`, and its cotangent.

XLA takes sums for cheap, and adds up the whole stream again in every loop that reads one. The program then
grows with the square of the depth: DINOv2's training step took five times as long to compile.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._core import computed_once, is_float, on_host

_SHORTEST_STREAM = 4  # sums


def with_stored_residuals(graph: Graph) -> Graph:
    readers = Counter(name for node in graph.nodes for name in node.reads)
    streams: dict[str, list[str]] = {}  # for each sum, all those of its stream
    for node in graph.nodes:
        if node.builtin_type == "Add":
            stream = max((streams.get(name, []) for name in node.inputs), key=len)
            streams[node.outputs[0]] = stream
            stream += [node.outputs[0]] * (readers[node.outputs[0]] > 1)

    def rewritten(node: Node) -> Node:
        stream = streams.get(node.outputs[0], [])
        if len(stream) < _SHORTEST_STREAM or readers[node.outputs[0]] < 2:
            return node
        return replace(node, operator=replace(node.operator, function=_stored(node.operator.function)))

    return replace(graph, nodes=tuple(map(rewritten, graph.nodes)))


def _stored(add: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add)
    def stored(*inputs: Any, **attributes: Any) -> Any:
        total = add(*inputs, **attributes)
        return total if on_host(total) or not is_float(total.dtype) else computed_once(total)

    return stored
