"""What stays in float32 while the rest of a model runs in half precision."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._convert.passes.rewriting import Settings, call, internal
from jaxonnx._convert.program import HALF_TYPES, activations, angles_and_positions, is_product
from jaxonnx._core import is_half, widened
from jaxonnx._kernels import ELEMENTWISE

_MATRIX_PRODUCTS = {"MatMul", "Gemm", "Einsum"}
_SUMS_AND_SELECTIONS = {"AffineGrid", "ReduceSum", "ReduceMean", "CumSum", "Where", "Mod"}
_SUMS_AND_SELECTIONS |= {"Gather", "GatherElements", "GatherND", "ScatterND", "ScatterElements"}


@internal("Widen", runs="graph", rearranges=True)
def _widen(x: Any) -> Any:
    return widened(x) if getattr(x, "itemsize", 0) == 2 else x


@internal("Promote", runs="graph", outputs=None)
def _promote(*inputs: Any) -> tuple[Any, ...]:
    """Widen half-precision operands that meet a float32 table. A single number does not count as one."""
    has_table = any(x.dtype == np.float32 and x.shape != (1,) * x.ndim for x in inputs)
    is_mixed = has_table or len({x.dtype for x in inputs if is_half(x)}) > 1
    return tuple(map(_widen, inputs)) if is_mixed else inputs


def float32_positions(graph: Graph, settings: Settings) -> Graph:
    """Compute a sampler's positions in float32, since bfloat16 cannot tell the pixels of a long axis apart.

    The nodes that lead to them get float32 variants. In a half-precision file the names keep their own type.
    In a model that has been cast, other readers get the variants too, as a flow needs its positions' digits.
    """
    is_cast = settings.mode.compute_type in HALF_TYPES
    if not is_cast and settings.program.contents.element_types.isdisjoint(HALF_TYPES):
        return graph
    weights, numbers = set(graph.captures).difference(settings.constants), itertools.count()

    def starts_at_layer(node: Node) -> bool:
        return node.builtin_type in _MATRIX_PRODUCTS and not weights.isdisjoint(node.inputs)

    positions = (node.inputs[i] for node in graph.all_nodes for i in _position_inputs(node))
    wanted = graph.upstream(positions, lambda node: _is_geometry(node) and not starts_at_layer(node))
    nodes = (node for node in graph.all_nodes if _is_geometry(node) and not wanted.isdisjoint(node.outputs))
    variants = {name: derived(name, "in float32") for node in nodes for name in node.outputs if name}

    def rewrite(node: Node) -> list[Node] | None:
        if variants.keys().isdisjoint(node.outputs):
            return _widening(node, _position_inputs(node), numbers, variants)
        *casts, variant = _widening(node, _operands(node), numbers, variants)
        if variant.attributes.get("to") in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
            variant = replace(variant, attributes={**node.attributes, "to": TensorProto.FLOAT})
        variant = replace(variant, outputs=tuple(variants.get(name, "") for name in node.outputs))
        copies = [call(node, "Identity", [variants[name]], name) for name in node.outputs if name]
        return [*casts, variant, *(copies if is_cast else [node])]

    return graph.replacing(rewrite) if wanted else graph


def float32_statistics(graph: Graph, settings: Settings) -> Graph:
    """In a model that has been cast, mixed operands take the half type. These are the exceptions."""
    if settings.mode.compute_type not in HALF_TYPES:
        return graph
    computed, numbers = activations(graph), itertools.count()
    before_products = graph.upstream(
        (name for node in graph.nodes if is_product(node) for name in node.values_read), lambda node: True
    )
    # After the last product nothing is gained by rounding, and a detector adds its anchors there.
    last = {name for node in graph.nodes for name in node.outputs} - before_products
    scores = _leading_to(graph, ("Softmax",))
    precise = angles_and_positions(graph, computed) | (computed & last - scores)
    summed = _leading_to(graph, ("ReduceMean", "ReduceSum", "Sqrt"))
    # Two masks of float16's lowest value add up to -inf, and a row of that gives Softmax NaN.
    scores = scores & before_products if settings.mode.compute_type == np.float16 else set()

    def is_summed_square(node: Node) -> bool:  # float16 cannot hold the square of 256
        is_power = node.builtin_type == "Pow" or (node.builtin_type == "Mul" and len({*node.inputs}) == 1)
        return node.builtin_type == "ReduceSumSquare" or (is_power and node.outputs[0] in summed)

    statistics: set[str] = set()  # a norm's variance and what follows from it alone, which are no tables
    for node in graph.all_nodes:
        operands = computed.intersection(node.inputs)
        if is_summed_square(node) or (operands and statistics.issuperset(operands)):
            statistics.update(node.outputs)

    def rewrite(node: Node) -> list[Node] | None:
        declared, result = node.operator, node.outputs[0]
        if node.custom or declared.runs != "compiled":
            return None
        if is_summed_square(node) or (
            result in scores and node.builtin_type in ("Add", "Sub", "Sum", "Where")
        ):
            return _widening(node, _operands(node), numbers, {})
        is_simple = declared.channels_last is ELEMENTWISE or node.builtin_type in ("Concat", "Where")
        if is_simple and node.same_type and result in precise and statistics.isdisjoint(node.inputs):
            promoted = {i: derived(node.inputs[i], "promoted", next(numbers)) for i in _operands(node)}
            inputs = [node.inputs[i] for i in promoted]
            return [call(node, "jaxonnx::Promote", inputs, *promoted.values()), node.with_inputs(promoted)]
        state = [i for i, role in declared.roles.items() if role in ("state", "block_scales")]
        return [_with_own_types(node, state)] if state else None

    return graph.replacing(rewrite)


def _leading_to(graph: Graph, op_types: tuple[str, ...]) -> set[str]:
    operands = (node.inputs[0] for node in graph.all_nodes if node.builtin_type in op_types)
    return graph.upstream(operands, lambda node: node.is_elementwise or node.operator.rearranges)


def _widening(
    node: Node, positions: Collection[int], numbers: Iterator[int], variants: dict[str, str]
) -> list[Node]:
    """The node with those inputs in float32. It widens them for itself, as other readers may be elsewhere."""
    names = {i: node.inputs[i] for i in positions}
    wide = {
        i: variants.get(name) or derived(name, "in float32", 1 + next(numbers)) for i, name in names.items()
    }
    casts = [
        call(node, "jaxonnx::Widen", [name], wide[i]) for i, name in names.items() if name not in variants
    ]
    return [*casts, _with_own_types(node.with_inputs(wide), positions)] if positions else [node]


def _with_own_types(node: Node, positions: Collection[int]) -> Node:
    """The node, with those inputs no longer cast to the type of the others."""
    groups = (tuple(range(len(node.inputs))),) if node.same_type is None else node.same_type
    return replace(node, same_type=tuple(tuple(i for i in group if i not in positions) for group in groups))


def _operands(node: Node) -> list[int]:
    declared = node.operator
    return [i for i, name in enumerate(node.inputs) if name and declared.input_name(i) not in declared.static]


def _position_inputs(node: Node) -> list[int]:
    return [i for i in _operands(node) if node.operator.input_name(i) == node.operator.positions]


def _is_geometry(node: Node) -> bool:
    declared = node.operator
    is_simple = declared.channels_last is ELEMENTWISE or (
        declared.rearranges and "Linear" not in declared.op_type
    )
    return not node.custom and (is_simple or node.builtin_type in _MATRIX_PRODUCTS | _SUMS_AND_SELECTIONS)
