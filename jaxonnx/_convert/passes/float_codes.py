"""Running a model that was loaded with `dequantize=True`.

Each call rounds the float weights to codes. Every tensor of codes gets a twin that holds the same whole
numbers as floats, and so can carry a gradient. The nodes that turn codes into real values read the twins.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx import ops
from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._convert.passes.straight_through import quantisers, watching
from jaxonnx._convert.program import DEQUANTISERS, MOVE_CODES, Quantised, grown_with
from jaxonnx._core import Array, Operator, element_type, is_float, plain
from jaxonnx._kernels import centred, fake_quantize, float_product, single, spread, straight_through

# Operators that take floats in place of codes, at these inputs.
_TAKE_TWINS = {"MatMulIntegerToFloat": (0, 1), "QAttention": (0, 1), "DynamicQuantizeMatMul": (1,)}
_TAKE_TWINS |= {"DynamicQuantizeLSTM": (1, 2), "DequantizeLinear": (0,)}
_QUANTISE_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


def _twin(name: str) -> str:
    return name and derived(name, "as floats")


def _rounded(name: str) -> str:
    return derived(name, "after rounding")


def with_float_codes(graph: Graph, weights: Mapping[str, Quantised], warn: Callable[[Node], None]) -> Graph:
    """`warn` is called if a gradient is asked of a node that passes none."""
    nodes, replaced = [], set[str]()
    for weight in weights.values():
        leader = weights[weight.follows].scale if weight.follows else ""
        inputs = (weight.codes, weight.scale, weight.zero_point, leader, leader and _rounded(leader))
        changes = (True, weight.can_rescale or weight.follows, weight.can_shift)
        outputs = [_rounded(name) if changed else "" for name, changed in zip(inputs, changes)]
        replaced.update(name for name, changed in zip(inputs, changes) if changed)
        operator = Operator(functools.partial(_round, weight), "Round", outputs=4)
        nodes.append(Node(weight.codes, operator, inputs, (*outputs, _twin(outputs[0])), same_type=()))

    def reading_rounded(part: Graph) -> Graph:
        inputs = (tuple(_rounded(n) if n in replaced else n for n in node.inputs) for node in part.nodes)
        return replace(part, nodes=tuple(replace(n, inputs=names) for n, names in zip(part.nodes, inputs)))

    twinner = _Twinner({_rounded(name): weight.is_read_as_real for name, weight in weights.items()}, warn)
    graph = twinner.graph(graph.mapped(reading_rounded))
    return replace(graph, nodes=(*nodes, *graph.nodes))


def _round(
    weight: Quantised, value: Array, scale: Array, zero_point: Any = None, old: Any = None, new: Any = None
) -> tuple[Any, ...]:
    """The codes, scale and zero point that `save` would write, and the twin of the codes."""
    scale = scale if old is None else grown_with(scale, old, new)
    value = value.astype(np.float32)
    levels, wider, zero_point = weight.rounded(*lax.stop_gradient((value, scale, zero_point)))
    codes = weight.stored(levels, np.zeros(weight.stored_shape, weight.dtype) if weight.bits else None)
    slope = value - lax.stop_gradient(value)
    wider += scale - lax.stop_gradient(scale)  # in case the user trains it too
    if weight.is_read_as_real:
        return codes, wider, zero_point, weight.real(levels, wider, zero_point) + slope
    return codes, wider, zero_point, levels + weight.in_steps(slope, lax.stop_gradient(wider))


class _Twinner:
    def __init__(self, twinned: dict[str, bool], warn: Callable[[Node], None]) -> None:
        self.twinned = twinned  # for each value with a twin, whether that holds real values and not codes
        self.warn = warn

    def graph(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        paired = quantisers(graph)  # those have a pass of their own
        for node in graph.nodes:
            if node.builtin_type in DEQUANTISERS and node.inputs[0] in paired:
                nodes.append(node)
                continue
            inner = {name: self.graph(part) for name, part in node.subgraphs.items()}
            nodes += self.node(replace(node, attributes={**node.attributes, **inner}) if inner else node)
        return replace(graph, nodes=tuple(nodes))

    def node(self, node: Node) -> list[Node]:
        op_type, first = node.builtin_type.removeprefix("com.microsoft::"), next(iter(node.inputs), "")
        read = [i for i, name in enumerate(node.inputs) if name in self.twinned]
        real = [i for i in read if self.twinned[node.inputs[i]]]
        if op_type in ("QuantizeLinear", "DynamicQuantizeLinear") and node.outputs[0]:
            return self.quantiser(node, op_type)
        if real and op_type in _OF_REAL_WEIGHTS:
            operator = Operator(_OF_REAL_WEIGHTS[op_type], op_type)
            return self.reading_twins(replace(node, operator=operator), real)
        if op_type in _QUANTISE_INSIDE or (read and not real and op_type in _TAKE_TWINS):
            return self.reading_twins(node, _TAKE_TWINS[op_type])
        if read and not real and op_type in _PRODUCTS:
            operator = Operator(_PRODUCTS[op_type], op_type)
            return [
                node,
                *self.with_twin_outputs(self.reading_twins(replace(node, operator=operator), (0, 1))),
            ]
        if read == [0] and not real:
            if op_type == "Cast" and is_float(element_type(node.attributes["to"])):
                return self.reading_twins(node, read)
            if op_type == "Cast":
                copy = Node(node.name, _AS_FLOATS, (_twin(first),), node.outputs)
                return [node, *self.with_twin_outputs([copy])]
            if op_type in MOVE_CODES or (op_type == "MaxPool" and len(node.outputs) == 1):
                return [node, *self.with_twin_outputs(self.reading_twins(node, read))]
        if read and not node.operator.metadata:
            return watching(node, read[0], [_twin(node.inputs[i]) for i in read], self.warn)
        return [node]

    def quantiser(self, node: Node, op_type: str) -> list[Node]:
        codes = node.outputs[0]
        if op_type == "QuantizeLinear":
            twin = Node(node.name, _STATIC_CODES, (codes, *node.inputs), (codes,), node.attributes, ())
        else:
            twin = Node(node.name, _DYNAMIC_CODES, node.inputs, (codes,), same_type=())
        return [node, *self.with_twin_outputs([twin])]

    def reading_twins(self, node: Node, positions: Any) -> list[Node]:
        """The node, after those that give floats for the codes which have no twin."""
        nodes, inputs = [], list(node.inputs)
        for position in positions:
            name, inputs[position] = inputs[position], _twin(inputs[position])
            if name not in self.twinned or self.twinned[name] != (node.operator.op_type in _OF_REAL_WEIGHTS):
                inputs[position] = derived(next(filter(None, node.outputs)), "operand", position)
                nodes.append(Node(node.name, _AS_FLOATS, (name,), (inputs[position],)))
        return [*nodes, replace(node, inputs=tuple(inputs), same_type=())]

    def with_twin_outputs(self, nodes: list[Node]) -> list[Node]:
        *others, last = nodes
        self.twinned.update(dict.fromkeys(filter(None, last.outputs), False))
        return [*others, replace(last, outputs=tuple(map(_twin, last.outputs)))]


def _static_codes(codes: Array, x: Array, scale: Array, zero_point: Any = None, **attributes: Any) -> Array:
    steps = spread(scale, None, x.shape, attributes.get("axis", 1), attributes.get("block_size", 0))[0]
    return straight_through(
        codes, fake_quantize(x, lax.stop_gradient(scale), zero_point, **attributes), steps
    )


def _dynamic_codes(x: Array) -> Array:
    codes, scale, _ = plain(ops.dynamic_quantize_linear)(x)
    return straight_through(codes, x, scale)


def _convolution(
    x: Array, w: Array, x_zero_point: Any = None, w_zero_point: Any = None, **window: Any
) -> Array:
    x_zero = None if x_zero_point is None else single(x_zero_point, "x_zero_point")
    w_zero = None if w_zero_point is None else spread(w_zero_point, None, w.shape, 0, 0)[0]
    return plain(ops.conv)(centred(x, x_zero), centred(w, w_zero), **window)


def _product_with_blocks(a: Array, w: Array, *rest: Any, **_: Any) -> Array:
    """MatMulNBits. `rest` has its scales, zero points, groups and bias."""
    y, bias = plain(ops.matmul)(a.astype(w.dtype), w), rest[3] if len(rest) > 3 else None
    return (y if bias is None else y + bias.astype(y.dtype)).astype(a.dtype)


def _rows_of_blocks(
    w: Array, indices: Array, scales: Array, *_: Any, gather_axis: int = 0, **__: Any
) -> Array:
    rows = jnp.take(w, indices, gather_axis, mode="fill", fill_value=0)
    return rows.astype(scales.dtype) if scales.dtype.itemsize > 1 else rows


_AS_FLOATS = Operator(lambda codes: codes.astype(np.float32), "AsFloats")
_STATIC_CODES = Operator(_static_codes, "Round")
_DYNAMIC_CODES = Operator(_dynamic_codes, "Round")
_PRODUCTS: dict[str, Callable[..., Array]] = {"MatMulInteger": float_product, "ConvInteger": _convolution}
_OF_REAL_WEIGHTS: dict[str, Callable[..., Array]] = {
    "MatMulNBits": _product_with_blocks,
    "GatherBlockQuantized": _rows_of_blocks,
}
