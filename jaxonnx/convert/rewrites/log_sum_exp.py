"""Log(ReduceSum(Exp(x))) as one operator, which neither overflows nor rounds a small result to 0."""

from dataclasses import replace

from jaxonnx.convert.graph import Graph, Node
from jaxonnx.convert.lookup import newest


def with_stable_log_sum_exp(graph: Graph) -> Graph:
    producers = {node.outputs[0]: node for node in graph.nodes if node.kind in ("Exp", "ReduceSum")}

    def fused(node: Node) -> Node:
        total = producers.get(node.inputs[0]) if node.kind == "Log" else None
        powers = producers.get(total.inputs[0]) if total and total.kind == "ReduceSum" else None
        if not (total and powers and powers.kind == "Exp"):
            return node
        inputs = (powers.inputs[0], *total.inputs[1:])
        return replace(
            total, name=node.name, operator=newest("ReduceLogSumExp"), inputs=inputs, outputs=node.outputs
        )

    return replace(graph, nodes=tuple(map(fused, graph.nodes)))
