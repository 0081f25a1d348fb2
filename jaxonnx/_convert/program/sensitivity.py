"""Which values of a graph are activations, and which need more digits than half precision has."""

import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.graph import Graph, Node

_MATRIX_PRODUCTS = {"MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm"}
PRODUCTS = _MATRIX_PRODUCTS | {"Conv", "ConvTranspose", "DeformConv", "FusedConv", "RNN", "GRU", "LSTM"}
PRODUCTS |= {"Attention", "ConvTransposeWithDynamicPads", "MatMulNBits", "MatMulInteger", "ConvInteger"}
HALF_TYPES = frozenset(map(np.dtype, (jnp.bfloat16, np.float16)))


def is_product(node: Node) -> bool:
    inner = (part for graph in node.subgraphs.values() for part in graph.all_nodes)
    return any(part.operator.op_type in PRODUCTS for part in (node, *inner))


def activations(graph: Graph) -> set[str]:
    """The results of products, and whatever is computed from their values."""
    found: set[str] = set()
    for node in graph.all_nodes:
        if is_product(node) or not found.isdisjoint(node.values_read):
            found.update(filter(None, node.outputs))
    return found


def angles_and_positions(graph: Graph, computed: set[str]) -> set[str]:
    """What leads to a sine or to a sampler's positions, back to the nearest layer with `computed` inputs.

    A relative error in these is multiplied by the position: at 1,000, bfloat16 misses a turn by radians.
    """

    def is_no_layer(node: Node) -> bool:
        return not is_product(node) or (
            node.operator.op_type in _MATRIX_PRODUCTS and computed.isdisjoint(node.inputs)
        )

    return graph.upstream([*_angles(graph), *_positions(graph)], is_no_layer)


def precise_tables(graph: Graph) -> tuple[set[str], set[str]]:
    """The values that lead to a sine and are no layer's, such as frequencies; and the same for a sampler."""
    if not (angles := _angles(graph)) + (positions := _positions(graph)):
        return set(), set()
    stored, of_layers = set(graph.captures), set[str]()

    def is_layer(node: Node) -> bool:
        """Rotary frequencies are the first operand of a product, and a layer's weights the second."""
        if node.operator.op_type not in _MATRIX_PRODUCTS or not of_layers.isdisjoint(node.inputs):
            return is_product(node)
        return graph.source_of(node.inputs[-1 if node.operator.op_type == "Einsum" else 1]) in stored

    for node in graph.all_nodes:
        if not of_layers.isdisjoint(node.values_read) or is_layer(node):
            of_layers.update(filter(None, node.outputs))
    # What meets a layer's result on the way to a sine is learned too, as in the Snake function.
    return (
        graph.upstream(angles, lambda node: of_layers.isdisjoint(node.outputs)) - of_layers,
        graph.upstream(positions, lambda node: not is_layer(node)) - of_layers,
    )


def _angles(graph: Graph) -> list[str]:
    return [node.inputs[0] for node in graph.all_nodes if node.operator.op_type in ("Sin", "Cos")]


def _positions(graph: Graph) -> list[str]:
    return [
        x
        for node in graph.all_nodes
        if node.operator.positions
        for x in node.inputs_for([node.operator.positions])
    ]
