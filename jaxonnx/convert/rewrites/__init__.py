"""Rewrites of a pruned graph, applied once before it is interpreted."""

from collections.abc import Collection
from typing import Any

from jaxonnx.convert.graph import Graph
from jaxonnx.convert.rewrites.channels_last import with_channels_last
from jaxonnx.convert.rewrites.contractions import with_contractions
from jaxonnx.convert.rewrites.log_sum_exp import with_stable_log_sum_exp
from jaxonnx.convert.rewrites.straight_through import with_straight_through_gradients
from jaxonnx.convert.rewrites.training import in_training_mode


def rewritten(
    graph: Graph, constants: dict[str, Any], buffers: Collection[str], training: bool
) -> tuple[Graph, tuple[str, ...]]:
    """The graph to run, and the buffers whose new values follow its outputs. May add to `constants`."""
    updated: tuple[str, ...] = ()
    if training:
        graph, updated = in_training_mode(graph, constants, buffers)
    for rewrite in (
        with_straight_through_gradients,
        with_stable_log_sum_exp,
        with_contractions,
        with_channels_last,
    ):
        graph = graph.mapped(rewrite)
    return graph, updated
