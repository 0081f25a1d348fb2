"""Which values should be known on the host while tracing."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxonnx.convert.graph import Graph, Node


class Statics(NamedTuple):
    needed: frozenset[str]  # they lead to an input that decides a shape
    wanted: frozenset[str]  # those, and the ones that lead to a condition


def find_statics(graph: Graph, sources: Iterable[str]) -> Statics:
    """Follow static inputs back to `sources`, the stored tensors and inputs that could be known.

    A chain that also depends on data is left out: no choice of static arguments would make it known.
    """
    nodes = list(graph.walk())
    knowable = set(sources)
    for node in nodes:
        if "key" not in node.operator.keywords and knowable.issuperset(_value_reads(node)):
            knowable.update(node.outputs)

    def upstream(with_conditions: bool) -> frozenset[str]:
        found: set[str] = set()
        for node in reversed(nodes):
            slots = node.operator.static + (node.operator.helpful if with_conditions else ())
            found.update(knowable.intersection(node.inputs_for(slots)))
            if not found.isdisjoint(node.outputs):
                found.update(_value_reads(node))
        return frozenset(found)

    return Statics(upstream(False), upstream(True))


def _value_reads(node: Node) -> list[str]:
    if node.kind == "If":  # a branch may capture data only to take its shape
        return [*node.inputs, *(name for graph in node.subgraphs.values() for name in graph.outputs)]
    if not node.operator.metadata:
        return list(node.reads)
    return node.inputs_for(set(node.operator.inputs).difference(node.operator.metadata))
