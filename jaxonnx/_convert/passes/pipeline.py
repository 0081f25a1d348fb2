"""The passes, in their order."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node, printed
from jaxonnx._convert.passes.channels_last import channels_last
from jaxonnx._convert.passes.contractions import contractions
from jaxonnx._convert.passes.finite import finite_functions
from jaxonnx._convert.passes.fusions import fused_layers
from jaxonnx._convert.passes.gradients import recorded_gradients, stopped_gradients
from jaxonnx._convert.passes.invariants import loop_invariants
from jaxonnx._convert.passes.masks import dense_masks
from jaxonnx._convert.passes.modes import training_mode
from jaxonnx._convert.passes.offsets import added_offsets
from jaxonnx._convert.passes.precision import float32_positions, float32_statistics
from jaxonnx._convert.passes.quantisation import rounded_weights, straight_through_gradients
from jaxonnx._convert.passes.remat import checkpoints
from jaxonnx._convert.passes.residuals import stored_residuals
from jaxonnx._convert.passes.rewriting import Settings

Pass = Callable[[Graph, Settings], Graph]


def host_nodes_late(graph: Graph, _: Settings) -> Graph:
    """Put off the nodes that need values on the host, so that the others compile together."""
    depths: dict[str, int] = {}  # the most host nodes on a path to each value

    def depth(node: Node) -> int:
        found = max((depths.get(name, 0) for name in node.reads), default=0) + (node.operator.runs == "host")
        depths.update(dict.fromkeys(node.outputs, found))
        return found

    if not any(node.operator.runs == "host" for node in graph.all_nodes):
        return graph
    return graph.mapped(lambda part: replace(part, nodes=tuple(sorted(part.nodes, key=depth))))


PIPELINE: dict[str, list[Pass]] = {
    "meaning": [
        stopped_gradients,
        recorded_gradients,
        training_mode,
        added_offsets,
        finite_functions,
        rounded_weights,
        straight_through_gradients,
    ],
    "precision": [loop_invariants, float32_positions, float32_statistics],
    # These change no result, so each can be left out.
    "speed": [dense_masks, contractions, fused_layers, stored_residuals, channels_last, host_nodes_late],
    "memory": [checkpoints],
}


def rewritten(graph: Graph, settings: Settings, groups: Iterable[str] = PIPELINE) -> Graph:
    *_, (_, _, result) = _steps(graph, settings, groups)
    return result


def changes(graph: Graph, settings: Settings) -> Iterator[dict[str, object]]:
    """For each pass, the lines of the printed graph that it removed ("-") and added ("+")."""
    before = printed(graph)
    for group, name, result in _steps(graph, settings, PIPELINE):
        after = printed(result)
        lines = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
        yield {"name": name, "group": group, "changes": [f"{x[0]} {x[1:]}" for x in lines if x[0] != "@"]}
        before = after


def _steps(graph: Graph, settings: Settings, groups: Iterable[str]) -> Iterator[tuple[str, str, Graph]]:
    for group in groups:
        for rewrite in PIPELINE[group]:
            new = rewrite(graph, settings)
            graph = graph if new is graph else new.pruned()
            yield group, rewrite.__name__, graph
