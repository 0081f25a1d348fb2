"""Reading a loop's state from outside, where the body only passes it on.

Exporters hand weights to a body that way. As state they would be stored for each iteration, and their
cotangents would add up in the weights' own type.
"""

from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._convert.passes.rewriting import Search, Settings, call


def loop_invariants(graph: Graph, settings: Settings) -> Graph:
    search = Search(graph, settings.constants)

    def rewrite(node: Node) -> list[Node] | None:
        body = node.subgraphs.get("body") if node.builtin_type in ("Loop", "Scan") else None
        if body is None or len(body.inputs) != len(node.inputs):  # Scan's first revision adds a batch axis
            return None
        first, scanned = (2, 0) if node.builtin_type == "Loop" else (0, node.attributes["num_scan_inputs"])
        inputs, copies = list(body.inputs), []
        for position, output in zip(range(first, len(inputs) - scanned), body.outputs[first // 2 :]):
            name, outer = inputs[position], node.inputs[position]
            if outer and (output == name or search.find(("Identity", "x"), output) == {"x": name}):
                copies.append(call(node, "Identity", [outer], name))
                inputs[position] = derived(name, "as state")
        body = replace(body, inputs=tuple(inputs), nodes=(*copies, *body.nodes))
        return [replace(node, attributes={**node.attributes, "body": body})] if copies else None

    return graph if graph.op_types.isdisjoint(("Loop", "Scan")) else graph.replacing(rewrite)
