"""Training through quantised tensors, by the straight-through estimator.

Integers carry no gradient. So each quantised tensor gets a float copy that does, and each node that reads one
gets a variant on the copies. Values come from the file's nodes, and derivatives from the variants.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import TensorProto

from jaxonnx._convert.graph import INTERNAL, Graph, Node, derived, newest
from jaxonnx._convert.passes import float_forms  # noqa: F401
from jaxonnx._convert.passes.rewriting import Settings, call, internal, with_gradient_of
from jaxonnx._convert.program import Quantised, layers_of, rounded_layer
from jaxonnx._core import REGISTRY, Array, element_type, is_float

# For each quantised operator, the inputs that its variant gets as floats. Most take them as they are;
# `float_forms.py` has those that cannot.
_FLOAT_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear"), ()),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "QAttention"), (0, 1)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm", "QLinearAdd", "QLinearMul"), (0, 3)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "NhwcMaxPool"), (0,)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "DequantizeLinear"), (0,)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "QLinearConcat", "MatMulNBits"), (1,)),
    "DynamicQuantizeLSTM": (1, 2),
    "QLinearWhere": (1, 4),
    "GatherBlockQuantized": (0,),
}
_QUANTISE = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_GIVE_REAL_VALUES = ("MatMulIntegerToFloat", "QAttention", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_EXACT_IN_FLOATS = ("DequantizeLinear", "MatMulNBits", "GatherBlockQuantized")  # the variant alone will do


def rounded_weights(graph: Graph, settings: Settings) -> Graph:
    """Under `dequantize=True`, round the float weights at each call as `save` will."""
    nodes, rounded = [], dict[str, str]()
    for layer in layers_of(settings.program.contents.quantised):
        inputs, outputs = tuple(dict.fromkeys(name for weight in layer for name in weight.tensors)), []
        for weight in layer:
            changed = (
                weight.values,
                weight.scale if weight.writes_scale else "",
                weight.zero_point if weight.can_shift else "",
            )
            rounded |= {name: derived(name, "after rounding") for name in changed if name}
            outputs += [*(rounded.get(name, "") for name in changed), _float_copy(rounded[weight.values])]
        attributes = {"layer": tuple(layer), "names": inputs}
        nodes.append(Node(inputs[0], newest("jaxonnx::RoundWeights"), inputs, tuple(outputs), attributes, ()))
    if not nodes:
        return graph
    graph = graph.replacing(lambda n: [replace(n, inputs=tuple(rounded.get(x, x) for x in n.inputs))])
    return replace(graph, nodes=(*nodes, *graph.nodes))


@internal("RoundWeights", outputs=None)
def _round_weights(*inputs: Array, layer: tuple[Quantised, ...], names: tuple[str, ...]) -> tuple[Any, ...]:
    """For each weight, the tensor, scale and zero point that `save` would write, and the float copy."""
    tensors, results = dict(zip(names, inputs)), list[Any]()
    for weight, (levels, scale, zero_point) in zip(layer, rounded_layer(layer, lax.stop_gradient(tensors))):
        stored = weight.stored(levels, np.zeros(weight.stored_shape, weight.dtype) if weight.bits else None)
        value, fixed_scale = tensors[weight.values].astype(np.float32), scale
        change = value - lax.stop_gradient(value)  # 0, with the derivative 1
        if not weight.is_of_integer_layer:  # in case the user trains the scale too
            scale += tensors[weight.scale] - lax.stop_gradient(tensors[weight.scale])
        if weight.is_read_as_real:
            results += [stored, scale, zero_point, weight.real(levels, scale, zero_point) + change]
        else:
            results += [stored, scale, zero_point, levels + weight.in_steps(change, fixed_scale)]
    return tuple(results)


def straight_through_gradients(graph: Graph, settings: Settings) -> Graph:
    if not (settings.program.contents.is_quantised and settings.mode.may_be_differentiated):
        return graph
    weights = (derived(name, "after rounding") for name in settings.program.contents.quantised)
    copied = set(weights)  # the quantised tensors that have a float copy so far

    def rewrite(node: Node) -> list[Node] | None:
        op_type = node.builtin_type.removeprefix("com.microsoft::")
        read = {i for i, name in enumerate(node.inputs) if name in copied}
        if not (read or op_type in _QUANTISE) or (positions := _float_inputs(node, op_type, read)) is None:
            return None
        *casts, variant = _on_floats(node, op_type, read, positions)
        is_cast_to_float = op_type == "Cast" and is_float(element_type(node.attributes["to"]))
        if op_type in _EXACT_IN_FLOATS or is_cast_to_float:
            return [*casts, variant]
        if op_type in _GIVE_REAL_VALUES or (op_type == "QGemm" and not any(node.inputs[7:8])):
            return [*casts, *_with_gradients_of(node, variant)]
        results = node.outputs if op_type == "Split" else node.outputs[:1]  # the others are indices or ranges
        copied.update(filter(None, results))
        return [*casts, *_with_float_copies(node, variant, results)]

    return graph.replacing(rewrite)


def _on_floats(node: Node, op_type: str, read: set[int], positions: set[int]) -> list[Node]:
    """The node's variant, after casts of those `positions` that have no float copy to `read`."""
    result, uncopied = next(filter(None, node.outputs)), sorted(positions - read)
    floats = {i: _float_copy(node.inputs[i]) for i in read & positions}
    floats |= {i: derived(result, "operand", i) for i in uncopied}
    has_float_form = (INTERNAL, f"{op_type}OnFloats") in REGISTRY
    operator = newest(f"jaxonnx::{op_type}OnFloats") if has_float_form else node.operator
    variant = replace(node.with_inputs(floats), operator=operator, same_type=(), origin=node.origin or node)
    return [
        *(call(node, "Cast", [node.inputs[i]], floats[i], to=TensorProto.FLOAT) for i in uncopied),
        variant,
    ]


def _with_gradients_of(node: Node, variant: Node) -> list[Node]:
    """For a node with real results."""
    exact, estimates = (
        tuple(derived(y, role) for y in node.outputs) for role in ("from integers", "from floats")
    )
    results = zip(node.outputs, exact, estimates)
    joins = (call(node, "jaxonnx::WithGradientOf", pair, y) for y, *pair in results if y)
    return [replace(variant, outputs=estimates), replace(node, outputs=exact), *joins]


def _with_float_copies(node: Node, variant: Node, results: tuple[str, ...]) -> list[Node]:
    """For a node whose `results` are quantised."""
    estimates = tuple(derived(name, "before rounding") for name in results)
    attributes = {"to": TensorProto.FLOAT} if node.builtin_type == "Cast" else variant.attributes
    how = {"saturates": node.builtin_type != "DynamicQuantizeLinear"}
    pairs = (pair for pair in zip(results, estimates) if pair[0])
    copies = (call(node, "jaxonnx::StraightThrough", pair, _float_copy(pair[0]), **how) for pair in pairs)
    return [replace(variant, outputs=estimates, attributes=attributes), node, *copies]


def _float_copy(name: str) -> str:
    return derived(name, "as floats")


def _float_inputs(node: Node, op_type: str, read: set[int]) -> set[int] | None:
    """The inputs that the variant gets as floats, or None if no gradient passes. `read` have copies."""
    if op_type in _FLOAT_INPUTS:
        return read | set(_FLOAT_INPUTS[op_type])
    declared = node.operator
    if node.custom or node.subgraphs or not declared.differentiable or op_type == "CastLike":
        return None
    # Quantisers also leave integers to operators such as Transpose, MaxPool and Concat.
    data = next((group for group in node.same_type or () if read.intersection(group)), (0,))
    is_setting = declared.input_name(data[0]) in (*declared.metadata, *declared.static)
    return None if is_setting or read.isdisjoint(data) else {i for i in data if node.inputs[i]}


@internal("StraightThrough")
def _straight_through(quantised: Array, estimate: Array, *, saturates: bool) -> Array:
    """The quantised values as floats, with the derivatives of their estimate where that is in range."""
    if saturates:
        is_whole = not is_float(quantised.dtype)
        limits = (jnp.iinfo if is_whole else jnp.finfo)(quantised.dtype)
        level = jnp.round(estimate) if is_whole else estimate
        estimate = jnp.where((level >= float(limits.min)) & (level <= float(limits.max)), estimate, 0)
    return with_gradient_of(quantised.astype(np.float32), estimate)
