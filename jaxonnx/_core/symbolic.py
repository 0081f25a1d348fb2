"""Sizes that are not numbers, as `jax.export` gives for a free axis."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.errors import InconclusiveDimensionOperation


def is_symbolic(*sizes: Any) -> bool:
    """Whether any of these sizes, or any size in these shapes and host arrays, is symbolic."""
    for size in sizes:
        if isinstance(size, np.ndarray):
            size = size.ravel().tolist() if size.dtype == object else ()
        if is_symbolic(*size) if isinstance(size, tuple | list) else jax.export.is_symbolic_dim(size):
            return True
    return False


def surely(comparison: Callable[[], Any]) -> bool:
    """Whether the comparison holds for every value of the symbolic sizes in it."""
    try:
        return bool(comparison())
    except InconclusiveDimensionOperation:
        return False


def same_size(a: Any, b: Any) -> bool:
    """`a == b`, but an error if that depends on the sizes. JAX's own `==` then says no."""
    return not (surely(lambda: a < b) or a > b or a < b)


def as_sizes(sizes: Any, dtype: Any = np.int64) -> np.ndarray:
    """A host array of `dtype`. If a size is symbolic it holds objects, and `type_of` tells its type."""
    objects = np.array(sizes, object)
    tagged = np.dtype(object, metadata={"type": np.dtype(dtype)})
    return objects.astype(tagged if is_symbolic(objects) else dtype)


def holds_sizes(value: Any) -> bool:
    """Whether this is a host array with a symbolic size in it."""
    has_objects = isinstance(value, np.ndarray) and value.dtype == object and value.size > 0
    return has_objects and not isinstance(value.flat[0], str) and is_symbolic(value)


def type_of(value: Any) -> np.dtype:
    """The element type of an array or a number, or the one that an array of symbolic sizes stands for."""
    if holds_sizes(value):
        return (value.dtype.metadata or {}).get("type", np.dtype(np.int64))
    return np.result_type(getattr(value, "dtype", value))


def _plus(size: str, step: int) -> str:
    return str(int(size) + step) if size.lstrip("-").isdigit() else f"{size} {step:+}" if step else size


def constraint_advice(message: str) -> str:
    """The end of an error that a constraint on symbolic sizes would avoid; nothing for any other."""
    if found := re.search(r"comparison '(.*?)' ([<>]=?) '(.*?)' is inconclusive", message):
        left, sign, right = found.groups()
        above, below = (1, 0) if sign in (">", "<=") else (0, -1)
        options = [f"{left} >= {_plus(right, above)}", f"{left} <= {_plus(right, below)}"]
    elif found := re.search(r"\bmin\(([^(),]+), ([^(),]+)\)", message):
        free, bound = sorted(found.groups(), key=str.isdigit)
        options = [f"{free} <= {bound}", f"{free} >= {bound}"]
    elif "Cannot divide evenly" in message:
        return ". Declare the free size as a multiple, such as `8*n`, in jax.export.symbolic_shape"
    elif re.search("_DimExpr|Symbolic dimension|non-constant size", message):
        return ". This needs a number: give that axis a fixed size in jax.export.symbolic_shape"
    else:
        return ""
    return ". Add the constraint {!r}, or {!r}, to jax.export.symbolic_shape(..., constraints=[...])".format(
        *options
    )
