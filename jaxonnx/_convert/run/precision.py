"""Running a model in another float type than its file has, chosen by the type of its parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.files import ValueType
from jaxonnx._core import canonical, is_float


def compute_type(weights: Mapping[str, Any], declared: Mapping[str, ValueType]) -> np.dtype | None:
    """The float type that the user has cast weights to, if any."""
    for name, value in weights.items():
        stored = declared.get(name)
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


def saturating_cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """A mask of float32's lowest value must not become -inf, which gives NaN times 0."""
    if x.dtype.itemsize > dtype.itemsize:
        limit = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -limit, limit), x)
    return x.astype(dtype)
