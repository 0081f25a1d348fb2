"""Stored tensors that are one weight: an exporter writes a transposed or reshaped copy for each use."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxonnx._convert.graph import Graph, Node, TensorRecords, derived, newest


class Tie(NamedTuple):
    """The stored tensor `name` is the weight `source`, transposed or not, in the shape `shape`."""

    name: str
    source: str
    is_transposed: bool
    shape: tuple[int, ...]

    def value(self, source: Any) -> Any:
        return (source.T if self.is_transposed else source).reshape(self.shape)


def find_ties(arrays: Mapping[str, np.ndarray], origins: Mapping[str, str], graph: Graph) -> list[Tie]:
    """Tie the tensors of one origin, as long as they hold the same values. The one of that name leads."""
    families = defaultdict(list)
    for name in sorted(origins, key=lambda name: name != origins[name]):
        families[origins[name]].append(name)
    ties = []
    for leader, *others in families.values():
        source = arrays[leader]
        for name in (
            name for name in others if arrays[name].size == source.size and name not in graph.all_outputs
        ):
            # A fresh matrix may equal its own transpose, so the readers decide which to try first.
            is_turned = source.ndim == 2 and _is_right_factor(name, graph) != _is_right_factor(leader, graph)
            choices = (Tie(name, leader, turned, arrays[name].shape) for turned in (is_turned, not is_turned))
            ties += [tie for tie in choices if _equal(tie.value(source), arrays[name])][:1]
    return ties


def recorded_origins(names: Collection[str], records: TensorRecords) -> dict[str, str]:
    return {name: origin for name in names if (origin := records.attribute_of(name))}


def guessed_origins(
    arrays: Mapping[str, np.ndarray], graph: Graph, module_names: Callable[[], Mapping[str, str]]
) -> dict[str, str]:
    """For PyTorch's TorchScript exporter, which records none but makes up a name for what it transposes.

    Such a matrix is one with an embedding that has its values, or with an equal matrix of its own module.
    """
    alike = defaultdict(list)
    for name, array in arrays.items():
        if array.ndim == 2 and array.size > 1 and array.flat[0] != array.flat[-1]:  # not a fresh constant
            alike[array.size, array.flat[0].tobytes(), array.flat[-1].tobytes()].append(name)
    origins = {}
    for names in (names for names in alike.values() if len(names) > 1):
        modules = {name: module_names().get(name, name).partition("#")[0] for name in names}
        tables = [name for name in names if any(n.builtin_type == "Gather" for n, _ in graph.readers[name])]
        for name in names:
            first_call = re.sub(r"_\d+(?=\.\w+$)", "", modules[name])  # a second call has the scope "layer_1"
            own = first_call if first_call in modules.values() else modules[name]
            origins[name] = tables[0] if tables and name.startswith("onnx::") else own
    return origins


def with_ties(graph: Graph, ties: Collection[Tie]) -> tuple[Graph, dict[str, np.ndarray]]:
    """The graph with nodes that compute the tied tensors, and the constants that those read."""
    nodes, shapes = [], {derived(tie.name, "shape"): np.array(tie.shape, np.int64) for tie in ties}
    for tie, shape in zip(ties, shapes):
        turned = derived(tie.name, "transposed") if tie.is_transposed else tie.source
        if tie.is_transposed:
            nodes.append(Node(tie.name, newest("Transpose"), (tie.source,), (turned,)))
        nodes.append(Node(tie.name, newest("Reshape"), (turned, shape), (tie.name,), {"allowzero": 1}, ()))
    tied = {tie.name for tie in ties}
    inputs = tuple(name for name in graph.inputs if name not in tied)
    return replace(graph, inputs=inputs, nodes=(*nodes, *graph.nodes)) if ties else graph, shapes


def _is_right_factor(name: str, graph: Graph) -> bool:
    return any(node.builtin_type == "MatMul" and position == 1 for node, position in graph.readers[name])


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)
