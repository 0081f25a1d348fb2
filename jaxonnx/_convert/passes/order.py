"""Rewrites of a pruned graph, applied once before it is interpreted."""

import functools
from typing import Any

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.passes.channels_last import with_channels_last
from jaxonnx._convert.passes.contractions import with_contractions
from jaxonnx._convert.passes.coordinates import with_float32_coordinates
from jaxonnx._convert.passes.depth import with_host_nodes_late
from jaxonnx._convert.passes.float_codes import with_float_codes
from jaxonnx._convert.passes.half_precision import with_float32_where_needed
from jaxonnx._convert.passes.invariants import with_invariants_captured
from jaxonnx._convert.passes.masks import with_dense_masks
from jaxonnx._convert.passes.residuals import with_stored_residuals
from jaxonnx._convert.passes.spellings import with_finite_spellings
from jaxonnx._convert.passes.straight_through import with_stops_watched, with_straight_through_gradients
from jaxonnx._convert.passes.training import in_training_mode
from jaxonnx._convert.program import Program


def rewritten(
    graph: Graph, constants: dict[str, Any], program: Program, training: bool
) -> tuple[Graph, tuple[str, ...]]:
    """The graph to run, and the buffers whose new values follow its outputs. May add to `constants`."""
    updated: tuple[str, ...] = ()
    if training:
        graph, updated = in_training_mode(graph, constants, program.buffer_names)
    graph = graph.mapped(functools.partial(with_finite_spellings, constants=constants))
    graph = with_float32_coordinates(graph.mapped(with_invariants_captured), constants)
    graph = graph.mapped(functools.partial(with_dense_masks, constants=constants))
    warn = functools.partial(_warn_of_integers, program)
    if program.dequantized is not None:
        graph = with_float_codes(graph, program.contents.quantised, warn)
    graph = graph.mapped(with_straight_through_gradients)
    if program.dequantized is None:
        graph = graph.mapped(functools.partial(with_stops_watched, warn=warn))
    graph = graph.mapped(with_contractions)
    if program.compute_type in ("bfloat16", "float16"):
        graph = with_float32_where_needed(graph)
    for rewrite in (with_stored_residuals, with_channels_last, Graph.pruned, with_host_nodes_late):
        graph = graph.mapped(rewrite)
    return graph, updated


def _warn_of_integers(program: Program, node: Node) -> None:
    remedy = (
        "Use load(..., dequantize=True)"
        if program.dequantized is None
        else "Train the float model, or one that is quantised as QDQ, dynamically or with MatMulNBits"
    )
    program.warn_once(
        "integers",
        f"{node} computes on integers and passes no gradient, so the gradients of what comes before it "
        f"are incomplete. {remedy}",
    )
