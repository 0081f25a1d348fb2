"""Training through quantised tensors, by the straight-through estimator.

Integers carry no gradient. So each quantised tensor gets a float copy that does, and each node that reads one
gets a variant on the copies. Values come from the file's nodes, and derivatives from the variants.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._convert.graph import Graph, Node, derived, newest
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
    copied = {
        derived(name, "after rounding") for name in settings.program.contents.quantised
    } & graph.producers.keys()

    def rewrite(node: Node) -> list[Node] | None:
        op_type = node.builtin_type.removeprefix("com.microsoft::")
        read = {i for i, name in enumerate(node.inputs) if name in copied}
        if not (read or op_type in _QUANTISE) or (positions := _float_inputs(node, op_type, read)) is None:
            return None
        result = next(filter(None, node.outputs))
        floats = {
            i: _float_copy(node.inputs[i]) if i in read else derived(result, "operand", i) for i in positions
        }
        nodes = [call(node, "Cast", [node.inputs[i]], floats[i], to=1) for i in sorted(positions - read)]
        variant = replace(node.with_inputs(floats), same_type=(), origin=node.origin or node)
        if ("jaxonnx", f"{op_type}OnFloats") in REGISTRY:
            variant = replace(variant, operator=newest(f"jaxonnx::{op_type}OnFloats"))
        if op_type in _EXACT_IN_FLOATS or (
            op_type == "Cast" and is_float(element_type(node.attributes["to"]))
        ):
            return [*nodes, variant]
        if op_type == "Cast":
            variant = replace(variant, attributes={"to": 1})
        is_real = op_type in _GIVE_REAL_VALUES or (op_type == "QGemm" and not any(node.inputs[7:8]))
        results = [
            name for name in (node.outputs if is_real or op_type == "Split" else node.outputs[:1]) if name
        ]
        estimates = {name: derived(name, "before rounding") for name in results}
        count = variant.operator.outputs or len(node.outputs)
        nodes.append(
            replace(variant, outputs=tuple(estimates.get(name, "") for name in node.outputs[:count]))
        )
        if is_real:
            exact = {name: derived(name, "from integers") for name in node.outputs}
            joins = [call(node, "jaxonnx::WithGradientOf", [exact[y], estimates[y]], y) for y in results]
            return [*nodes, replace(node, outputs=tuple(exact[y] for y in node.outputs)), *joins]
        copied.update(results)
        how = {"saturates": op_type != "DynamicQuantizeLinear"}
        copies = [
            call(node, "jaxonnx::StraightThrough", [y, estimates[y]], _float_copy(y), **how) for y in results
        ]
        return [*nodes, node, *copies]

    return graph.replacing(rewrite)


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
    is_data = read.intersection(data) and declared.input_name(data[0]) not in (
        *declared.metadata,
        *declared.static,
    )
    return {i for i in data if node.inputs[i]} if is_data else None


@internal("StraightThrough")
def _straight_through(quantised: Array, estimate: Array, *, saturates: bool) -> Array:
    """The quantised values as floats, with the derivatives of their estimate where that is in range."""
    dtype = quantised.dtype
    limits, level = (
        (jnp.finfo(dtype), estimate) if is_float(dtype) else (jnp.iinfo(dtype), jnp.round(estimate))
    )
    if saturates:
        estimate = jnp.where((level >= float(limits.min)) & (level <= float(limits.max)), estimate, 0)
    return with_gradient_of(quantised.astype(np.float32), estimate)
