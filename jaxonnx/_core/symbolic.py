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


def _plus(size: str, step: int) -> str:
    return str(int(size) + step) if size.lstrip("-").isdigit() else f"{size} {step:+}" if step else size


def constraint_advice(message: str) -> str:
    """The end of an error that a constraint on symbolic sizes would avoid; nothing for any other."""
    if found := re.search(r"comparison '(.*?)' ([<>]=?) '(.*?)' is inconclusive", message):
        left, sign, right = found.groups()
        above, below = (1, 0) if sign in (">", "<=") else (0, -1)
        options = [f"{left} >= {_plus(right, above)}", f"{left} <= {_plus(right, below)}"]
    elif found := re.search(r"\bmin\(([^(),]+), ([^(),]+)\)", message):
        options = ["{} <= {}".format(*found.groups()), "{} >= {}".format(*found.groups())]
    elif "Cannot divide evenly" in message:
        return ". Declare the free size as a multiple, such as `8*n`, in jax.export.symbolic_shape"
    else:
        return ""
    return ". Add the constraint {!r}, or {!r}, to jax.export.symbolic_shape(..., constraints=[...])".format(
        *options
    )
