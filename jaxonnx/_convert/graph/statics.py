"""Which values should be known on the host while tracing."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jaxonnx._convert.graph.flow import values_read
from jaxonnx._convert.graph.nodes import Graph, Node
from jaxonnx._core import Operator


class Statics(NamedTuple):
    needed: frozenset[str]  # they lead to an input that decides a shape
    settings: frozenset[str]  # those, and the ones that lead to a compiled operator's box, such as a `roi`
    wanted: frozenset[str]  # those, and the ones that lead to a condition, or to a shape in an unrolled loop


def find_statics(graph: Graph, sources: Iterable[str]) -> Statics:
    """Follow static inputs back to `sources`, the stored tensors and inputs that could be known.

    A chain that also depends on data is left out: no choice of static arguments would make it known.
    """
    nodes, given = list(graph.walk()), frozenset(sources)
    starts = {inner: outer for node in nodes for inner, outer in _first_values(node).items()}
    return Statics(
        _upstream(nodes, given, {}, lambda o: o.static),
        _upstream(nodes, given, {}, lambda o: o.static + o.best_known * (o.runs == "compiled")),
        _upstream(nodes, given, starts, lambda o: o.static + o.best_known),
    )


def _upstream(
    nodes: list[Node],
    sources: frozenset[str],
    starts: Mapping[str, str],
    slots: Callable[[Operator], tuple[str, ...]],
) -> frozenset[str]:
    if not any(slots(node.operator) for node in nodes):
        return frozenset()
    knowable = {"", *sources}
    for node in nodes:
        reads = _value_reads(node)
        if starts:
            knowable.update(name for name in reads if starts.get(name) in knowable)
        if "key" not in node.operator.keywords and knowable.issuperset(reads):
            knowable.update(node.outputs)
    found: set[str] = set()
    for node in reversed(nodes):
        if not slots(node.operator) and found.isdisjoint(node.outputs):
            continue
        reached = knowable.intersection(node.inputs_for(slots(node.operator)))
        reached.update(() if found.isdisjoint(node.outputs) else _value_reads(node))
        found |= reached | {starts[name] for name in reached if starts.get(name)}
    return frozenset(found)


def _first_values(node: Node) -> dict[str, str]:
    """For each input of a loop's body, the outer value that it starts from. The counter needs none."""
    if node.builtin_type not in ("Loop", "Scan") or "body" not in node.subgraphs:
        return {}
    inner = node.subgraphs["body"].inputs
    return dict(
        zip(inner, ("", "", *node.inputs[2:]) if node.builtin_type == "Loop" else node.inputs[-len(inner) :])
    )


def _value_reads(node: Node) -> list[str]:
    if node.builtin_type == "If":  # a branch may capture data only to take its shape
        return [*node.inputs, *(name for graph in node.subgraphs.values() for name in graph.outputs)]
    return values_read(node)
