"""Reading a loop's state from outside, where the body only passes it on.

Exporters hand weights to a body that way. As state they would be stored for each iteration, and their
cotangents would add up in the weights' own type.
"""

from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node, derived, newest


def with_invariants_captured(graph: Graph) -> Graph:
    return replace(
        graph, nodes=tuple(_captured(n) if n.builtin_type in ("Loop", "Scan") else n for n in graph.nodes)
    )


def _captured(node: Node) -> Node:
    body = node.subgraphs.get("body")
    if body is None or len(body.inputs) != len(node.inputs):  # Scan's first revision adds a batch axis
        return node
    first, scanned = (2, 0) if node.builtin_type == "Loop" else (0, node.attributes["num_scan_inputs"])
    sources = {n.outputs[0]: n.inputs[0] for n in body.nodes if n.builtin_type == "Identity"}
    inputs, readers = list(body.inputs), []
    for position, output in zip(range(first, len(inputs) - scanned), body.outputs[first // 2 :]):
        if sources.get(output, output) == inputs[position] and node.inputs[position]:
            readers.append(Node(node.name, newest("Identity"), (node.inputs[position],), (inputs[position],)))
            inputs[position] = derived(inputs[position], "as state")
    body = replace(body, inputs=tuple(inputs), nodes=(*readers, *body.nodes))
    return replace(node, attributes={**node.attributes, "body": body})
