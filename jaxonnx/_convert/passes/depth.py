"""Putting off the nodes that need values on the host, so that the others make one stretch."""

from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node


def with_host_nodes_late(graph: Graph) -> Graph:
    depths: dict[str, int] = {}  # the most host nodes on a path to each value

    def depth(node: Node) -> int:
        found = max((depths.get(name, 0) for name in node.reads), default=0) + (node.operator.runs == "host")
        depths.update(dict.fromkeys(node.outputs, found))
        return found

    return replace(graph, nodes=tuple(sorted(graph.nodes, key=depth)))
