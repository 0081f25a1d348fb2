"""Attributes outside ONNX's text that exporters write and ONNX Runtime takes, turned into standard ones."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from onnx import NodeProto, TensorProto

from jaxonnx._convert.graph.nodes import Graph

_STASH_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)


def standard_attributes(
    node: NodeProto, opset: int, attributes: dict[str, Any], stored: Collection[str]
) -> dict[str, Any]:
    """The node's attributes, less those that ONNX Runtime ignores. `stored` has the initializers."""
    ignored = {
        "auto_pad": attributes.get("auto_pad") == "",
        # Convolutions refuse the two together.
        "pads": node.op_type.endswith("Pool") and attributes.get("auto_pad", "") not in ("", "NOTSET"),
        "axes": node.op_type == "Resize" and attributes.get("axes") == (),
        "stash_type": attributes.get("stash_type") not in _STASH_TYPES,
    }
    return {
        name: _without_stored_inputs(value, node, opset, stored) if isinstance(value, Graph) else value
        for name, value in attributes.items()
        if not ignored.get(name)
    }


def _without_stored_inputs(graph: Graph, node: NodeProto, opset: int, stored: Collection[str]) -> Graph:
    """Before IR version 4, a subgraph had to list its initializers as inputs, which nothing feeds."""
    keeps_first = node.op_type == "If" or (node.op_type == "Scan" and opset < 9)  # a condition, or lengths
    if len(graph.inputs) <= len(node.input) - keeps_first:
        return graph
    return replace(graph, inputs=tuple(name for name in graph.inputs if name not in stored))
