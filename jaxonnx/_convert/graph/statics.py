"""Which values should be known on the host while tracing."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import NamedTuple

from jaxonnx._convert.files import ValueType
from jaxonnx._convert.graph.nodes import Graph, Node
from jaxonnx._core import Operator, is_float

_SUMMARIES = ("Reduce", "ArgM", "TopK", "CumSum")  # many different inputs give these the same result


class Statics(NamedTuple):
    needed: frozenset[str]  # they lead to an input that decides a shape
    settings: frozenset[str]  # those, and the ones that lead to a compiled operator's box, such as a `roi`
    wanted: frozenset[str]  # those, and the ones that lead to a condition, or to a shape in an unrolled loop


def find_statics(graph: Graph, sources: Iterable[str]) -> Statics:
    """Follow static inputs back to `sources`, the stored tensors and inputs that could be known.

    A chain that also depends on data is left out: no choice of static arguments would make it known.
    """
    given, starts = frozenset(sources), _first_values(graph)
    known = knowable(graph, given)
    return Statics(
        _upstream(graph, known, {}, lambda o: o.static),
        _upstream(graph, known, {}, lambda o: o.static + o.best_known * (o.runs == "compiled")),
        _upstream(graph, knowable(graph, given, starts) if starts else known, starts, _best_known),
    )


def static_inputs(
    graph: Graph, constants: Iterable[str], inputs: Mapping[str, ValueType]
) -> tuple[frozenset[str], frozenset[str]]:
    """The `inputs` that are worth a compilation for each value: shapes, and the same with flags added.

    Any other that decides a shape is a measurement, such as scores to threshold. It stays data, and only
    what follows from it is fetched.
    """
    if not inputs:
        return frozenset(), frozenset()
    starts = _first_values(graph)
    known = knowable(graph, {*constants, *inputs}, starts)
    whole = {name for name, type_ in inputs.items() if type_.dtype is None or not is_float(type_.dtype)}

    def is_moved(node: Node) -> bool:
        return node.operator.rearranges or node.builtin_type == "Gather"

    def keeps_values_apart(node: Node) -> bool:
        return node.operator.runs != "host" and not node.builtin_type.startswith(_SUMMARIES)

    def conditions(declared: Operator) -> tuple[str, ...]:
        return () if declared.runs == "host" else _best_known(declared)

    shapes = _upstream(graph, known, {}, lambda o: o.static, is_moved) & inputs.keys()
    shapes |= _upstream(graph, known, {}, lambda o: o.static, keeps_values_apart) & whole
    flags = _upstream(graph, known, starts, conditions, keeps_values_apart) & whole
    return frozenset(shapes), frozenset(shapes | flags)


def knowable(graph: Graph, sources: Iterable[str], starts: Mapping[str, str] | None = None) -> set[str]:
    """The values that follow from `sources` and from shapes alone."""
    found = {"", *sources}
    for node in graph.all_nodes:
        reads = _value_reads(node)
        if starts:
            found.update(name for name in reads if starts.get(name) in found)
        if "key" not in node.operator.keywords and found.issuperset(reads):
            found.update(node.outputs)
    return found


def _best_known(declared: Operator) -> tuple[str, ...]:
    return declared.static + declared.best_known


def _upstream(
    graph: Graph,
    known: Set[str],
    starts: Mapping[str, str],
    slots: Callable[[Operator], tuple[str, ...]],
    through: Callable[[Node], bool] = lambda node: True,
) -> frozenset[str]:
    found: set[str] = set()
    for node in reversed(graph.all_nodes):
        reached = [name for name in node.inputs_for(slots(node.operator)) if name in known]
        if not found.isdisjoint(node.outputs) and through(node):
            reached += _value_reads(node)
        if reached:
            found.update(reached, (starts[name] for name in reached if starts.get(name)))
    return frozenset(found)


def _first_values(graph: Graph) -> dict[str, str]:
    """For each input of a loop's body, the outer value that it starts from. The counter needs none."""
    starts: dict[str, str] = {}
    for node in graph.all_nodes:
        if "body" in node.subgraphs and node.builtin_type in ("Loop", "Scan"):
            inner = node.subgraphs["body"].inputs
            outer = ("", "", *node.inputs[2:]) if node.builtin_type == "Loop" else node.inputs[-len(inner) :]
            starts.update(zip(inner, outer))
    return starts


def _value_reads(node: Node) -> tuple[str, ...]:
    if node.subgraphs and node.builtin_type == "If":  # a branch may capture data only to take its shape
        return (*node.inputs, *(name for graph in node.subgraphs.values() for name in graph.outputs))
    return node.values_read
