"""Where each value of a graph comes from, and where it goes."""

from collections import defaultdict

from jaxonnx._convert.graph.nodes import Graph, Node


def values_read(node: Node) -> list[str]:
    """What a node reads more of than its shape and type."""
    declared = node.operator
    return node.inputs_for({*declared.inputs} - {*declared.metadata}) if declared.metadata else [*node.reads]


class Flow:
    """The links between the nodes of a graph and of its subgraphs.

    Attributes:
        readers: For each value, the nodes that read more than its shape, with the input's position.
        outputs: The values that the graph or a subgraph gives.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.walk())
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self.readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        self.outputs = set(graph.outputs)
        for node in self.nodes:
            self.outputs.update(*(inner.outputs for inner in node.subgraphs.values()))
            for position, name in enumerate(node.inputs):
                if name and node.operator.input_name(position) not in node.operator.metadata:
                    self.readers[name].append((node, position))

    def uses(self, name: str) -> list[tuple[Node, int]]:
        """The readers that compute with a value, behind any that only move or retype it."""
        uses, values, seen = [], [name], set()
        for value in values:
            for node, position in self.readers[value]:
                moves = node.operator.rearranges or node.operator.op_type == "DequantizeLinear"
                if not moves or (position and node.operator.op_type != "Concat"):
                    uses.append((node, position))
                elif node not in seen:
                    seen.add(node)
                    values += node.outputs
        return uses
