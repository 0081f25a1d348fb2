"""Running a model in another float type than its file has, chosen by the type of its parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.graph import Node
from jaxonnx._convert.program import Program
from jaxonnx._core import canonical, element_type, is_float, saturating_cast, type_of


def compute_type(weights: Mapping[str, Any], program: Program) -> np.dtype | None:
    """The float type that the user has cast weights to, if any."""
    if program.compute_type:
        return canonical(program.compute_type)
    for name, value in weights.items():
        stored = program.contents.weight_types.get(name)
        if stored and value.dtype != canonical(stored.dtype) and is_float(value.dtype):
            return np.dtype(value.dtype)
    return None


def harmonised(inputs: list[Any], groups: Iterable[tuple[int, ...]], dtype: np.dtype) -> list[Any]:
    """Where inputs that must share a type are a mix of floats, cast them all to `dtype`."""
    for group in groups:
        floats = [i for i in group if isinstance(inputs[i], jax.Array) and is_float(inputs[i].dtype)]
        if len({inputs[i].dtype for i in floats}) > 1:
            for position in floats:
                inputs[position] = saturating_cast(inputs[position], dtype)
    return inputs


def cast_target(node: Node, inputs: list[Any]) -> np.dtype | None:
    """The type that a Cast or CastLike gives; None for any other node."""
    if node.builtin_type == "CastLike":
        return type_of(inputs[1])
    return element_type(node.attributes["to"]) if node.builtin_type == "Cast" else None
