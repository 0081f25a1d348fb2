"""64-bit integers in JAX's 32-bit mode.

Inside a model they keep all their bits: each node that computes with them runs with 64-bit types turned
on. They narrow only where they index floats, and where they leave the model.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import defs

from jaxonnx._core import Array, as_data, canonical, compact, holds_sizes, narrowed, on_host, type_of

_LARGEST = 2**63 - 1


def is_wide_type(dtype: Any) -> bool:
    """Whether this is an integer type that JAX's current mode would narrow."""
    return dtype in (np.int64, np.uint64) and canonical(dtype) != dtype


def is_wide(value: Any) -> bool:
    return is_wide_type(getattr(value, "dtype", None))


@functools.lru_cache(maxsize=1024)
def int64_outputs(domain: str, op_type: str) -> tuple[int, ...]:
    """The outputs that are indices or labels, and so int64 whatever the inputs are."""
    if not defs.has(op_type, domain):
        return ()
    schema = defs.get_schema(op_type, domain=domain)
    return tuple(
        position
        for position, output in enumerate(schema.outputs)
        if output.types - {"tensor(string)"} == {"tensor(int64)"} or op_type == "LabelEncoder"
    )


def to_data(value: Any, what: str = "a value") -> Array:
    """Bring a known value into JAX. A 64-bit integer keeps its width."""
    if not is_wide(value):
        return as_wide(as_data(value), type_of(value)) if holds_sizes(value) else as_data(value, what)
    with jax.enable_x64(True):
        return as_data(value, what)


def as_wide(value: Any, dtype: Any = np.int64) -> Any:
    """Give back its declared type to a 64-bit integer that JAX holds in 32 bits."""
    if not (isinstance(value, jax.Array) and is_wide_type(dtype) and value.dtype == canonical(dtype)):
        return value
    with jax.enable_x64(True):
        return value.astype(dtype)


def as_index(value: Any) -> Any:
    """Narrow an index or count. One that does not fit saturates, so it stays out of range."""
    if not is_wide(value):
        return value
    limits = np.iinfo(canonical(value.dtype))
    if on_host(value):
        return np.broadcast_to(
            np.clip(compact(value), limits.min, limits.max).astype(limits.dtype), value.shape
        )
    with jax.enable_x64(True):
        return jnp.clip(value, limits.min, limits.max).astype(limits.dtype)


def as_result(value: Any, what: str, alarm: Callable[[str, Any], None]) -> Array:
    """Narrow a value that leaves the model. Exporters write INT64's extremes for "no limit"; they saturate.

    Any other that does not fit sets the alarm, and becomes the lowest value.
    """
    if not is_wide(value):
        return as_data(value, what)
    if on_host(value):
        if (
            (short := value.astype(canonical(value.dtype))) == value
        ).all():  # the usual case, and far quicker
            return as_data(short)
        return as_data(narrowed(np.where(_means_no_limit(value), as_index(value), value), what))
    narrow = as_index(value)
    with jax.enable_x64(True):
        is_lost = (narrow.astype(value.dtype) != value) & ~_means_no_limit(value)
        result = jnp.where(is_lost, jnp.iinfo(narrow.dtype).min, narrow)
    alarm(
        f"{what} holds a value that does not fit the {narrow.dtype} of JAX's 32-bit mode. "
        "Load and run under `with jax.enable_x64():`",
        is_lost.any(),
    )
    return result


def _means_no_limit(value: Any) -> Any:
    return (value.dtype == np.int64) & ((value >= _LARGEST - 1) | (value.astype(np.int64) <= -_LARGEST))
