"""Gradients across QuantizeLinear -> DequantizeLinear pairs, and a warning where other integers stop them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxonnx._convert.graph import Flow, Graph, Node, derived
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


def quantisers(graph: Graph) -> dict[str, Node]:
    """The graph's own QuantizeLinear nodes, by their results."""
    return {
        node.outputs[0]: node
        for node in graph.nodes
        if node.builtin_type.endswith("QuantizeLinear") and len(node.outputs) == 1
    }


def with_straight_through_gradients(graph: Graph) -> Graph:
    firsts, nodes = quantisers(graph), list[Node]()
    for node in graph.nodes:
        first = firsts.get(node.inputs[0]) if node.builtin_type.endswith("DequantizeLinear") else None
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


def with_stops_watched(graph: Graph, warn: Callable[[Node], None]) -> Graph:
    """Call `warn` with a node that turns floats into codes, once a gradient is asked of it."""
    if not any("Quantize" in node.builtin_type for node in graph.nodes):
        return graph
    flow, nodes = Flow(graph), []
    seconds = {node for node in graph.nodes if node.builtin_type.endswith("DequantizeLinear")}
    for node in graph.nodes:
        op_type = node.builtin_type.removeprefix("com.microsoft::")
        readers = (reader for reader, _ in flow.readers[node.outputs[0]])
        is_unpaired = op_type == "QuantizeLinear" and not seconds.issuperset(readers)
        stops = is_unpaired or op_type.startswith("DynamicQuantize")
        nodes += watching(node, 0, node.inputs[:1], warn) if stops else [node]
    return replace(graph, nodes=tuple(nodes))


def watching(node: Node, position: int, floats: Sequence[str], warn: Callable[[Node], None]) -> list[Node]:
    """The node, after one that hands it an input, and warns if any of `floats` is being differentiated."""

    @jax.custom_jvp
    def watched(x: Array) -> Array:
        return x

    @watched.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        warn(node)
        return watched(*primals), tangents[0]

    def watch(value: Any, *carriers: Any) -> Any:
        for carrier in carriers:
            if isinstance(carrier, jax.Array):
                watched(carrier)
        return value

    inputs = list(node.inputs)
    inputs[position] = derived(next(filter(None, node.outputs)), "operand")
    operator = Operator(watch, "Identity", runs="graph")
    return [
        Node(node.name, operator, (node.inputs[position], *floats), (inputs[position],)),
        replace(node, inputs=tuple(inputs)),
    ]
