"""Rewrites of a pruned graph, applied once before it is interpreted."""

import functools
from collections.abc import Collection
from typing import Any

from jaxonnx._convert.graph import Graph
from jaxonnx._convert.passes.channels_last import with_channels_last
from jaxonnx._convert.passes.contractions import with_contractions
from jaxonnx._convert.passes.coordinates import with_float32_coordinates
from jaxonnx._convert.passes.depth import with_host_nodes_late
from jaxonnx._convert.passes.invariants import with_invariants_captured
from jaxonnx._convert.passes.masks import with_dense_masks
from jaxonnx._convert.passes.spellings import with_finite_spellings
from jaxonnx._convert.passes.straight_through import with_straight_through_gradients
from jaxonnx._convert.passes.training import in_training_mode


def rewritten(
    graph: Graph, constants: dict[str, Any], buffers: Collection[str], training: bool
) -> tuple[Graph, tuple[str, ...]]:
    """The graph to run, and the buffers whose new values follow its outputs. May add to `constants`."""
    updated: tuple[str, ...] = ()
    if training:
        graph, updated = in_training_mode(graph, constants, buffers)
    graph = graph.mapped(functools.partial(with_finite_spellings, constants=constants))
    graph = with_float32_coordinates(graph.mapped(with_invariants_captured), constants)
    graph = graph.mapped(functools.partial(with_dense_masks, constants=constants))
    for rewrite in (with_straight_through_gradients, with_contractions, with_channels_last, Graph.pruned):
        graph = graph.mapped(rewrite)
    return graph.mapped(with_host_nodes_late), updated
