"""Gradients across QuantizeLinear -> DequantizeLinear pairs, whose integers would stop them."""

from dataclasses import replace
from typing import Any

import jax

from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._core import Array, Operator
from jaxonnx._kernels import fake_quantize


@jax.custom_jvp
def _with_gradient_of(y: Array, twin: Array) -> Array:
    return y


@_with_gradient_of.defjvp
def _jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _with_gradient_of(*primals), tangents[0] + tangents[1].astype(tangents[0].dtype)


def _straight_through(
    y: Array, x: Array, scale: Array, zero_point: Array | None = None, **attributes: Any
) -> Array:
    # The pair's own result stays the value, since its two scales need not be one tensor.
    return _with_gradient_of(y, fake_quantize(x, jax.lax.stop_gradient(scale), zero_point, **attributes))


_STRAIGHT_THROUGH = Operator(_straight_through, "DequantizeLinear")


def with_straight_through_gradients(graph: Graph) -> Graph:
    quantisers = {
        node.outputs[0]: node
        for node in graph.nodes
        if node.builtin_type.endswith("QuantizeLinear") and len(node.outputs) == 1
    }
    nodes: list[Node] = []
    for node in graph.nodes:
        first = quantisers.get(node.inputs[0]) if node.builtin_type.endswith("DequantizeLinear") else None
        if first is None:
            nodes.append(node)
            continue
        value = derived(node.outputs[0], "rounded")
        nodes.append(replace(node, outputs=(value,)))
        # Revisions without the attribute divide in float32, and the twin must saturate where they do.
        attributes = {
            **first.attributes,
            **({} if "precision" in first.operator.keywords else {"precision": 1}),
        }
        nodes.append(Node(node.name, _STRAIGHT_THROUGH, (value, *first.inputs), node.outputs, attributes, ()))
    return replace(graph, nodes=tuple(nodes))
