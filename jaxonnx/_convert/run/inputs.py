"""Checking what users feed against what the model declares."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.files import ValueType
from jaxonnx._core import HostMap, InvalidError, canonical, describe, is_float, is_text, known


def checked_input(name: str, value: Any, declared: ValueType, compute_type: np.dtype | None) -> Any:
    """Give `value` the declared type. Host values stay on the host, at their full width."""
    if declared.containers:
        container, inner = declared.containers[0], replace(declared, containers=declared.containers[1:])
        if container == "optional":
            return None if value is None else checked_input(name, value, inner, compute_type)
        if container == "sequence" and isinstance(value, list | tuple):
            # Files often declare one element's shape for a sequence whose elements differ.
            return [checked_input(name, item, replace(inner, shape=None), compute_type) for item in value]
        if container == "map" and isinstance(value, Mapping):
            items = checked_input(name, list(value.values()), replace(inner, containers=()), None)
            return HostMap(zip(value, np.asarray(items)))
        raise _mismatch(name, value, declared)
    value = _as_array(name, value, declared)
    if declared.shape is not None and not (
        len(declared.shape) == value.ndim
        and all(want == got for want, got in zip(declared.shape, value.shape) if isinstance(want, int))
    ):
        is_batch = declared.shape[:1] == (1,) and value.shape[1:] == declared.shape[1:]
        raise _mismatch(
            name, value, declared, ". For a batch, use jax.vmap(model)(x[:, None])" if is_batch else ""
        )
    dtype = declared.dtype
    if dtype is None or value.dtype == dtype:
        return value
    if is_text(value) or dtype.kind == "O":
        if is_text(value) and dtype.kind == "O":
            return (np.char.decode(value) if value.dtype.kind == "S" else value).astype(object)
        raise _mismatch(name, value, declared)
    if is_float(dtype) and compute_type is not None and value.dtype == compute_type:
        return value
    if isinstance(value, jax.Array):
        if value.dtype == canonical(dtype):
            return value
        if (is_float(dtype) and value.dtype.kind != "c") or np.can_cast(value.dtype, dtype):
            return value.astype(canonical(dtype))
        if isinstance(value, jax.core.Tracer):
            raise _mismatch(name, value, declared, ". Cast it with astype")
    return _exactly(name, known(value, name), declared, dtype)


def types_that_jit_takes(declared: ValueType) -> Set[np.dtype] | None:
    """The types of array that need no look at their values. None stands for any."""
    if declared.containers:
        return set()
    if declared.dtype is None:
        return None
    with jax.enable_x64(False):
        narrow = canonical(declared.dtype) if declared.dtype.kind in "iuf" else declared.dtype
    return {declared.dtype, narrow}


def _as_array(name: str, value: Any, declared: ValueType) -> Any:
    if isinstance(value, jax.Array | np.ndarray):
        return value
    try:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _mismatch(name, value, declared, f" ({error})") from error
    if array.dtype.kind == "O" and not all(isinstance(item, str) for item in array.ravel()):
        raise _mismatch(
            name, value, declared, ". To feed inputs by name, use run" if isinstance(value, Mapping) else ""
        )
    return array


def _exactly(name: str, value: np.ndarray, declared: ValueType, dtype: np.dtype) -> np.ndarray:
    """Cast to a type that holds the values. Floats may round, but not overflow."""
    if value.dtype.kind in "mM" or (value.dtype.kind == "c" and dtype.kind != "c"):
        raise _mismatch(name, value, declared)
    with np.errstate(all="ignore"):
        result = value.astype(dtype)
        rounds = is_float(dtype) or dtype.kind == "c"
        lost = value[np.isfinite(value) & ~np.isfinite(result) if rounds else result != value]
    if lost.size:
        raise _mismatch(name, value, declared, f", which cannot hold its value {lost[0]}")
    return result


def _mismatch(name: str, value: Any, declared: ValueType, advice: str = "") -> InvalidError:
    return InvalidError(f"input {name!r}: found {describe(value)}, expected {declared}{advice}")


def unshared(weights: Mapping[str, Any]) -> dict[str, Any]:
    """The weights as they are, but with a copy of each that is a NumPy array."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in weights.items()}
