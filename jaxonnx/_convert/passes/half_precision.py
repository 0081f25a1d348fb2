"""What stays in float32 in a model that `astype` has cast, where mixed operands otherwise go to half."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.graph import Flow, Graph, Node, values_read
from jaxonnx._convert.program import activations, angles_and_positions, is_product
from jaxonnx._core import is_half, saturating_cast, widened
from jaxonnx._kernels import ELEMENTWISE

_SUMS = ("ReduceMean", "ReduceSum")


def with_float32_where_needed(graph: Graph) -> Graph:
    flow = Flow(graph)
    computed = activations(flow)
    # After the last product nothing is gained by rounding, and a detector adds its anchors there.
    precise = angles_and_positions(flow, computed) | (computed & _after_last_product(graph))

    def is_summed_square(node: Node) -> bool:
        is_power = node.builtin_type == "Pow" or (node.builtin_type == "Mul" and len({*node.inputs}) == 1)
        return is_power and any(reader.builtin_type in _SUMS for reader, _ in flow.readers[node.outputs[0]])

    statistics: set[str] = set()  # a norm's variance and what follows from it alone, which are no tables
    for node in flow.nodes:
        operands = computed.intersection(node.inputs)
        if is_summed_square(node) or (operands and statistics.issuperset(operands)):
            statistics.update(node.outputs)

    def rewritten(node: Node) -> Node:
        declared = node.operator
        if node.custom or declared.runs != "compiled":
            return node
        if is_summed_square(node):
            return _with_operands(node, _widened)  # float16 cannot hold the square of 256
        is_simple = declared.channels_last is ELEMENTWISE or node.builtin_type in ("Concat", "Where")
        if is_simple and node.same_type and node.outputs[0] in precise and statistics.isdisjoint(node.inputs):
            return _with_operands(node, _promoted)
        if state := {i for i, role in declared.roles.items() if role in ("state", "block_scales")}:
            groups = (tuple(range(len(node.inputs))),) if node.same_type is None else node.same_type
            return replace(node, same_type=tuple(tuple(i for i in g if i not in state) for g in groups))
        return node

    return graph.mapped(lambda part: replace(part, nodes=tuple(map(rewritten, part.nodes))))


def _after_last_product(graph: Graph) -> set[str]:
    before: set[str] = set()
    for node in reversed(graph.nodes):
        if is_product(node) or not before.isdisjoint(node.outputs):
            before.update(values_read(node))
    return {name for node in graph.nodes for name in node.outputs} - before


def _with_operands(node: Node, convert: Callable[[tuple[Any, ...]], list[Any]]) -> Node:
    function = node.operator.function

    @functools.wraps(function)
    def run(*inputs: Any, **attributes: Any) -> Any:
        return function(*convert(inputs), **attributes)

    return replace(node, operator=replace(node.operator, function=run), same_type=())


def _widened(inputs: tuple[Any, ...]) -> list[Any]:
    return [widened(x) if is_half(x) else x for x in inputs]


def _promoted(inputs: tuple[Any, ...]) -> list[Any]:
    """A float32 table decides the type, and a literal does not."""
    singles = [x for x in inputs if isinstance(x, jax.Array) and x.dtype == np.float32]
    halves = {x.dtype for x in inputs if is_half(x)}
    if len(halves) != 1 or any(x.shape != (1,) * x.ndim for x in singles):
        return _widened(inputs)
    return [saturating_cast(x, *halves) if any(x is y for y in singles) else x for x in inputs]
