"""Tensors of strings, which are NumPy object arrays and stay on the host."""

from typing import Any

import numpy as np

from jaxonnx._core.checks import require
from jaxonnx._core.values import known

ON_HOST: dict[str, Any] = {"runs": "host", "differentiable": False}


def strings(value: Any, name: str) -> np.ndarray:
    """`value` as an object array of `str`."""
    array = np.asarray(value, object) if isinstance(value, str | list | tuple) else known(value, name)
    items = [item.decode() if isinstance(item, bytes) else item for item in array.astype(object).flat]
    require(all(isinstance(item, str) for item in items), f"{name} of type {array.dtype}", "strings")
    return np.array(items, object).reshape(array.shape)


def padded_rows(rows: list[list[str]], shape: tuple[int, ...], filler: str) -> np.ndarray:
    """Lists of strings along a new last axis of `shape`."""
    width = max(map(len, rows), default=0)
    return np.array([row + [filler] * (width - len(row)) for row in rows], object).reshape(*shape, width)
