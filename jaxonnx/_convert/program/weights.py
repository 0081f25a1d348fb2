"""Checking and converting the weights that users hand in."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.files import ValueType
from jaxonnx._core import InvalidError, as_data, canonical, describe, is_float, listing


def require_dict(given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidError(f"found {describe(given)} for {what}, expected a dict like model.{what}")
    return dict(given)


def check_weights(given: Any, names: tuple[str, ...], declared: Mapping[str, ValueType], what: str) -> None:
    """Refuse a dict of parameters or buffers that is not the model's."""
    if unknown := sorted(map(str, require_dict(given, what).keys() - set(names))):
        advice = ". `replace` takes a checkpoint with another split" if unknown[0] in declared else ""
        raise InvalidError(f"found {listing(unknown)} in {what}, but not in model.{what}{advice}")
    if missing := [name for name in names if name not in given]:
        raise InvalidError(
            f"{what} lacks {listing(missing)}. To change a few, pass {{**model.{what}, **changed}}"
        )
    for name in names:
        if (shape := np.shape(given[name])) != declared[name].shape:
            raise InvalidError(f"{what}[{name!r}]: found the shape {shape}, expected {declared[name].shape}")


def owned_weight(name: str, value: Any) -> jax.Array:
    """`value` in JAX. Host memory is copied first: JAX would share it, and its owner may write to it."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return as_data(value, repr(name))
    copy = np.asarray(value).copy()
    if copy.dtype.kind in "fc":
        copy = stored_as(name, copy, canonical(copy.dtype), "Use `with jax.enable_x64():`")
    return as_data(copy, repr(name))


def stored_as(name: str, value: np.ndarray, dtype: np.dtype, advice: str) -> np.ndarray:
    """A weight in another type. Floats may round; nothing may overflow, wrap or be cut off."""
    if value.dtype == dtype:
        return value
    if value.dtype.kind == "c" and dtype.kind != "c":
        raise InvalidError(f"the weight {name!r} is complex, which {dtype} cannot hold. {advice}")
    with np.errstate(all="ignore"):
        wide = value.astype(np.complex128 if dtype.kind == "c" else np.float64)
        result = (value if value.dtype.isbuiltin == 1 else wide).astype(dtype)
        read_back = result.astype(wide.dtype)
        kept = read_back == wide
        if is_float(dtype) or dtype.kind == "c":
            # The narrowest floats have no infinity: they saturate.
            limit = float(jnp.finfo(dtype).max) * (1 + float(jnp.finfo(dtype).eps) / 2)
            kept |= np.isfinite(read_back) & (np.abs(wide.real) <= limit)
            kept |= np.isnan(read_back) & np.isnan(wide)
    if not kept.all():
        raise InvalidError(
            f"the weight {name!r} holds {value[~kept][0]}, which {dtype} cannot hold. {advice}"
        )
    return result
