"""Storing each sum of a residual stream, `x = x + f(x)`, and its cotangent.

XLA takes sums for cheap, and adds up the whole stream again in every loop that reads one. The program, and
the time to compile it, would then grow with the square of the depth.
"""

from collections import Counter
from typing import Any

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.passes.rewriting import Settings, internal, with_result_through
from jaxonnx._core import computed_once, is_float, on_host
from jaxonnx._kernels import ELEMENTWISE

_SHORTEST_STREAM = 4  # sums


def stored_residuals(graph: Graph, _: Settings) -> Graph:
    readers = Counter(name for node in graph.all_nodes for name in dict.fromkeys(node.inputs))
    streams: dict[str, list[str]] = {}  # for each sum, the sums of its stream that have several readers
    for node in graph.all_nodes:
        if node.builtin_type == "Add":
            stream = streams[node.outputs[0]] = max((streams.get(name, []) for name in node.inputs), key=len)
            if readers[node.outputs[0]] > 1:
                stream.append(node.outputs[0])
    stored = {
        name for name, stream in streams.items() if readers[name] > 1 and len(stream) >= _SHORTEST_STREAM
    }

    def rewrite(node: Node) -> list[Node] | None:
        return with_result_through(node, "jaxonnx::ComputedOnce") if node.outputs[0] in stored else None

    return graph.replacing(rewrite) if stored else graph


@internal("ComputedOnce", runs="graph", channels_last=ELEMENTWISE)
def _computed_once(x: Any) -> Any:
    return x if on_host(x) or not is_float(x.dtype) else computed_once(x)
