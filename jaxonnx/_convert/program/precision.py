"""Casting a model's weights to another float type."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.program.program import Program
from jaxonnx._convert.program.roles import roles_of
from jaxonnx._convert.program.sensitivity import (
    HALF_TYPES,
    PRODUCTS,
    activations,
    angles_and_positions,
    precise_tables,
)
from jaxonnx._core import InvalidError, canonical, is_float, is_readable, known, listing, type_of, widened


def weights_in_type(
    program: Program, weights: Mapping[str, Any], dtype: Any
) -> tuple[Program, dict[str, Any]]:
    """The program that computes in `dtype`, and its weights. Only a half type leaves some of them out."""
    choices = [np.dtype(t) for t in (jnp.bfloat16, np.float16, np.float32, np.float64) if canonical(t) == t]
    target = next((choice for choice in choices if dtype is not None and choice == dtype), None)
    if target is None:
        raise InvalidError(f"found the type {dtype!r}, expected one of {listing([t.name for t in choices])}")
    contents = program.contents
    # Dequantised weights must round as the saved file's will, so they and their ranges keep their types.
    fixed = {name for q in contents.quantised.values() for name in (q.values, q.scale, q.zero_point)}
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
    is_as_in_file = all(result[name].dtype == contents.weight_types[name].dtype for name in floats)
    is_as_in_file &= target != np.float32 or not contents.has_double_data
    return program.in_type(None if is_as_in_file else target.name), result


def require_precise_tables(program: Program, weights: Mapping[str, Any]) -> None:
    """Refuse frequencies and coordinates that a user has cast to half precision with the other weights."""
    types = program.contents.weight_types
    cast = [
        name
        for name, x in weights.items()
        if type_of(x) in HALF_TYPES and types[name].dtype not in HALF_TYPES
    ]
    angles, positions = precise_tables(program.contents.graph) if cast else (set(), set())
    if lost := [
        name for name in cast if name in angles or (name in positions and name in program.buffer_names)
    ]:
        raise InvalidError(
            f"found {listing(lost, 3)} in half precision, which is too coarse for frequencies and "
            "coordinates. Cast the model with `astype`, which leaves such tables as they are"
        )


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
    roles = roles_of(graph)
    computed = activations(graph)
    precise = angles_and_positions(graph, computed)

    def is_rotary(node: Node, position: int) -> bool:
        is_factor = node.operator.op_type == "Mul" and node.inputs[1 - position] in computed
        return is_factor or node.operator.roles.get(position) == "fixed"

    def is_layer(node: Node, position: int, shape: tuple[int, ...]) -> bool:
        op_type = node.operator.op_type
        if op_type in ("MatMul", "Einsum") and node.outputs[0] in precise:
            return min(shape, default=0) > 4  # else the pixels' coordinates, which a small matrix moves
        if op_type == "Gather":
            return not all(is_rotary(*use) for use in graph.uses(node.outputs[0]) or [(node, 0)])
        is_learned = node.operator.roles.get(position) == "learned"
        return is_learned or op_type in (*PRODUCTS, "EmbedLayerNormalization")

    def can_cast(name: str, shape: tuple[int, ...]) -> bool:
        if name in precise or roles[name] & {"state", "fixed", "block_scales", "quantised"}:
            return False
        is_vector = sum(size > 1 for size in shape) == 1 or (len(shape) == 1 and "bias" in roles[name])
        return is_vector or any(is_layer(*use, shape) for use in graph.uses(name))

    return {name for name, shape in shapes.items() if can_cast(name, shape)}
