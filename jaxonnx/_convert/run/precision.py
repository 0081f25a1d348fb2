"""Running a model in another float type than JAX's mode would give its file."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.graph import Node
from jaxonnx._convert.program import Program
from jaxonnx._core import canonical, element_type, is_float, namespace, type_of


def compute_type(weights: Mapping[str, Any], program: Program) -> np.dtype | None:
    """The float type that the user has cast weights to, if any."""
    if program.compute_type:
        return canonical(program.compute_type)
    for name, value in weights.items():
        stored, dtype = program.contents.weight_types.get(name), canonical(type_of(value))
        was_narrowed = dtype == np.float32 and name in program.contents.doubles
        if stored and dtype != canonical(stored.dtype) and is_float(dtype) and not was_narrowed:
            return dtype
    return None


def harmonised(inputs: list[Any], groups: Iterable[Sequence[int]], dtype: np.dtype | None) -> list[Any]:
    """Where inputs that must share a type are a mix of floats, cast them to `dtype` or else the widest."""
    for group in groups:
        floats = {i: inputs[i] for i in group if hasattr(inputs[i], "dtype") and is_float(inputs[i].dtype)}
        if len(types := {x.dtype for x in floats.values()}) > 1:
            target = dtype or max(types, key=lambda type_: type_.itemsize)
            inputs = [saturating_cast(x, target) if i in floats else x for i, x in enumerate(inputs)]
    return inputs


def saturating_cast(x: Any, dtype: np.dtype) -> Any:
    """A mask of float32's lowest value must not become -inf, which gives NaN times 0."""
    if x.dtype.itemsize > dtype.itemsize:
        xp, limit = namespace(x), float(jnp.finfo(dtype).max)
        x = xp.where(xp.isfinite(x), xp.clip(x, -limit, limit), x)
    return x.astype(dtype)


def cast_target(node: Node, inputs: list[Any]) -> np.dtype | None:
    """The type that a Cast or CastLike gives; None for any other node."""
    if node.builtin_type == "CastLike":
        return type_of(inputs[1])
    return element_type(node.attributes["to"]) if node.builtin_type == "Cast" else None


def in_float64(value: Any, in_file: np.ndarray | None = None) -> Any:
    """Widen what JAX's 32-bit mode holds in float32. A weight that has not changed gets back its digits."""
    if getattr(value, "dtype", None) != np.float32:
        return value
    wide = value.astype(np.float64)
    if in_file is None:
        return wide
    with np.errstate(over="ignore"):
        is_unchanged = value == in_file.astype(np.float32)
    return jnp.where(is_unchanged, in_file + jnp.nan_to_num(wide - jax.lax.stop_gradient(wide)), wide)
