"""Which weights can be cast to half precision, and which values need more."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.graph import Flow, Graph, Node, values_read
from jaxonnx._convert.program.program import Program
from jaxonnx._convert.program.roles import Uses
from jaxonnx._core import InvalidError, canonical, is_float, is_readable, known, listing, widened

_MATRIX_PRODUCTS = {"MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm"}
_PRODUCTS = _MATRIX_PRODUCTS | {"Conv", "ConvTranspose", "DeformConv", "FusedConv", "RNN", "GRU", "LSTM"}
_PRODUCTS |= {"Attention", "ConvTransposeWithDynamicPads", "MatMulNBits", "MatMulInteger", "ConvInteger"}


def is_product(node: Node) -> bool:
    inner = (part for graph in node.subgraphs.values() for part in graph.walk())
    return any(part.operator.op_type in _PRODUCTS for part in (node, *inner))


def activations(flow: Flow) -> set[str]:
    """The results of products, and whatever is computed from their values."""
    found: set[str] = set()
    for node in flow.nodes:
        if is_product(node) or not found.isdisjoint(values_read(node)):
            found.update(filter(None, node.outputs))
    return found


def angles_and_positions(flow: Flow, computed: set[str]) -> set[str]:
    """What leads to a sine or to a sampler's positions, back to the nearest layer with `computed` inputs.

    A relative error in these is multiplied by the position: at 1,000, bfloat16 misses a turn by radians.
    """
    found: set[str] = set()
    for node in reversed(flow.nodes):
        declared = node.operator
        found.update(node.inputs if declared.op_type in ("Sin", "Cos") else ())
        found.update(node.inputs_for([declared.positions or ""]))
        if found.isdisjoint(node.outputs):
            continue
        is_first = declared.op_type in _MATRIX_PRODUCTS and computed.isdisjoint(node.inputs)
        if not is_product(node) or is_first:
            found.update(values_read(node))
    return found


def weights_in_type(
    program: Program, weights: Mapping[str, Any], dtype: Any
) -> tuple[Program, dict[str, Any]]:
    """The program that computes in `dtype`, and its weights. Only a half type leaves some of them out."""
    choices = [np.dtype(t) for t in (jnp.bfloat16, np.float16, np.float32, np.float64) if canonical(t) == t]
    target = next((choice for choice in choices if dtype is not None and choice == dtype), None)
    if target is None:
        raise InvalidError(f"found the type {dtype!r}, expected one of {listing([t.name for t in choices])}")
    contents = program.contents
    # Codes must round as the file's will, which their weights and scales can do only as they are.
    fixed = {name for q in contents.quantised.values() for name in (q.codes, q.scale, q.zero_point)}
    floats = {
        n: w.shape for n, w in weights.items() if is_float(w.dtype) and w.itemsize > 1 and n not in fixed
    }
    names = _castable(contents.graph, floats) if target.itemsize == 2 else floats.keys()
    cast, overflows = _cast({name: weights[name] for name in names if weights[name].dtype != target}, target)
    if is_readable(overflows) and (large := [name for name, flag in overflows.items() if known(flag, name)]):
        program.warn_once(
            f"{target}", f"the weights {listing(large, 3)} are clipped to the range of {target}"
        )
    result = {**weights, **cast}
    is_as_in_file = all(result[name].dtype == canonical(contents.weight_types[name].dtype) for name in floats)
    return program.in_type(None if is_as_in_file else target.name), result


@functools.partial(jax.jit, static_argnums=1)
def _cast(weights: dict[str, Any], dtype: np.dtype) -> tuple[dict[str, Any], dict[str, Any]]:
    """Also says which had finite values past the type's range. Those stay finite, as a mask must."""
    cast, overflows, largest = {}, {}, float(jnp.finfo(dtype).max)
    for name, weight in weights.items():
        if dtype == np.float16:  # the others have float32's range
            weight = widened(weight)
            is_past = jnp.isfinite(weight) & (abs(weight) > largest)
            weight, overflows[name] = (
                jnp.where(is_past, weight.clip(-largest, largest), weight),
                is_past.any(),
            )
        cast[name] = weight.astype(dtype)
    return cast, overflows


def _castable(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    """Of the float weights in `shapes`, those of products and embeddings, and the vectors between them."""
    flow, roles = Flow(graph), Uses(graph).roles
    computed = activations(flow)
    precise = angles_and_positions(flow, computed)

    def is_rotary(node: Node, position: int) -> bool:
        is_factor = node.operator.op_type == "Mul" and node.inputs[1 - position] in computed
        return is_factor or node.operator.roles.get(position) == "fixed"

    def is_layer(node: Node, position: int, shape: tuple[int, ...]) -> bool:
        op_type = node.operator.op_type
        if op_type in ("MatMul", "Einsum") and node.outputs[0] in precise:
            return min(shape, default=0) > 4  # else the pixels' coordinates, which a small matrix moves
        if op_type == "Gather":
            return not all(is_rotary(*use) for use in flow.uses(node.outputs[0]) or [(node, 0)])
        is_learned = node.operator.roles.get(position) == "learned"
        return is_learned or op_type in (*_PRODUCTS, "EmbedLayerNormalization")

    def can_cast(name: str, shape: tuple[int, ...]) -> bool:
        if name in precise or roles[name] & {"state", "fixed", "block_scales", "quantised"}:
            return False
        is_vector = sum(size > 1 for size in shape) == 1 or (len(shape) == 1 and "bias" in roles[name])
        return is_vector or any(is_layer(*use, shape) for use in flow.uses(name))

    return {name for name, shape in shapes.items() if can_cast(name, shape)}
