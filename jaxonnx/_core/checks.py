"""Checks of ranks, axes and attributes, whose messages say what was found and what was expected."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxonnx._core.dtypes import is_integer
from jaxonnx._core.errors import InvalidError, OutOfRangeError, did_you_mean
from jaxonnx._core.symbolic import is_symbolic
from jaxonnx._core.values import Array, Ints

# What PyTorch, NumPy and SciPy call our modes.
_SYNONYMS = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic", "circular": "wrap"}
_SYNONYMS |= {"replicate": "edge", "edge": "border", "border": "edge", "zeros": "constant"}


def require(condition: object, found: str, expected: str) -> None:
    if not condition:
        raise InvalidError(f"found {found}, expected {expected}")


def require_rank(x: Any, name: str, rank: int, *, or_more: bool = False) -> None:
    fits = x.ndim >= rank if or_more else x.ndim == rank
    require(fits, f"{name} of shape {x.shape}", f"rank {rank}{' or more' if or_more else ''}")


def one_of(value: Any, name: str, choices: Collection[Any]) -> None:
    if value not in choices:
        hint = did_you_mean(_SYNONYMS.get(value, value), choices) if isinstance(value, str) else ""
        raise InvalidError(f"found {name}={value!r}, expected one of {', '.join(map(repr, choices))}{hint}")


def flag(value: Any, name: str) -> bool:
    one_of(value, name, (0, 1))
    return bool(value)


def ints(values: Ints | int, name: str) -> tuple[int, ...]:
    """A static list of whole numbers as Python ints, which cannot overflow, and symbolic sizes."""
    array = np.asarray(values)
    whole = array.size == 0 or array.dtype.kind in "iu" or is_symbolic(array)
    require(whole and array.ndim <= 1, f"{name}={array.tolist()!r:.80}", "a list of integers")
    return tuple(array.ravel().tolist())


def scalar(value: Any, name: str) -> Any:
    """A static input of one element as a Python number."""
    array = np.asarray(value)
    require(array.size == 1, f"{name} of shape {array.shape}", "one element")
    return array.item()


def axis_of(axis: int, rank: int, name: str = "axis") -> int:
    """Count a negative axis from the end."""
    require(-rank <= axis < rank, f"{name}={axis}", f"{-rank} to {rank - 1} for rank {rank}")
    return axis % rank


def axes_of(axes: Ints, rank: int, name: str = "axes") -> tuple[int, ...]:
    given = ints(axes, name)
    result = tuple(axis_of(axis, rank, name) for axis in given)
    require(len(set(result)) == len(result), f"{name}={list(given)}", "no axis twice")
    return result


def require_integers(indices: Any, name: str = "indices") -> None:
    require(is_integer(indices.dtype), f"{name} of type {indices.dtype}", "integers")


def check_bounds(indices: Any, sizes: Ints | int) -> None:
    """Refuse host indices outside `[-size, size)`. `sizes` broadcasts against the last axis."""
    if is_symbolic(sizes) or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices)):
        return
    indices, limits = np.broadcast_arrays(np.asarray(indices), np.asarray(sizes))
    outside = (indices < -limits) | (indices >= limits)
    if outside.any():
        size = limits[outside][0]
        raise OutOfRangeError(f"found the index {indices[outside][0]}, expected {-size} to {size - 1}")


def require_broadcast(value: Any, name: str, shape: tuple[int, ...]) -> None:
    """Refuse an operand that would enlarge the result."""
    fits = value.ndim <= len(shape) and all(n in (1, m) for n, m in zip(value.shape[::-1], shape[::-1]))
    require(fits, f"{name} of shape {value.shape}", f"one that broadcasts to {shape}")


def check_positions(indices: Any, size: int, name: str, ignored: int | None = None) -> None:
    """Refuse host indices outside `[0, size)`, for operators that do not count from the end."""
    if is_symbolic(size) or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices)):
        return
    indices = np.asarray(indices)
    outside = indices[((indices < 0) | (indices >= size)) & (indices != ignored)]
    if outside.size:
        raise OutOfRangeError(f"found the {name} {outside[0]}, expected 0 to {size - 1}")


def one_element(value: Any, name: str) -> Array:
    """An input that may be traced, as a scalar. Exporters also write scalars with the shape (1,)."""
    require(value.size == 1, f"{name} of shape {value.shape}", "one element")
    return value.reshape(())


def sizes_of(values: Ints, name: str) -> tuple[int, ...]:
    sizes = ints(values, name)
    is_negative = any(not is_symbolic(n) and n < 0 for n in sizes)
    require(not is_negative, f"{name}={list(sizes)}", "no negative number")
    return sizes


def slice_layout(
    rank: int, start_count: int, end_count: int, axes: Ints | None, steps: Ints | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Slice's axes and steps, checked and with their defaults."""
    cut = axes_of(np.arange(start_count) if axes is None else axes, rank)
    strides = (1,) * start_count if steps is None else ints(steps, "steps")
    lengths = [start_count, end_count, len(cut), len(strides)]
    require(len(set(lengths)) == 1, f"starts, ends, axes and steps of lengths {lengths}", "equal lengths")
    require(all(strides), f"steps={list(strides)}", "no step of 0")
    return cut, strides
