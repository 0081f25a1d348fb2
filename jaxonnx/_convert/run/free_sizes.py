"""Shape arithmetic on free sizes, as `jax.export` gives them.

They are known values too: NumPy arrays of objects. What cannot be worked out on them becomes data.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.errors import InconclusiveDimensionOperation

from jaxonnx._convert.graph import Node
from jaxonnx._convert.run.precision import cast_target
from jaxonnx._convert.run.scope import Scope
from jaxonnx._core import (
    UnsupportedError,
    as_sizes,
    canonical,
    element_type,
    holds_sizes,
    is_float,
    is_integer,
    is_symbolic,
    on_host,
    same_size,
    type_of,
)

# Operators that only move elements, with the inputs that they move. NumPy does that for objects too.
_MOVED: dict[str, tuple[int, ...]] = {"Where": (1, 2), "ScatterND": (0, 2)}
_MOVED |= dict.fromkeys(("Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile", "Expand"), (0,))
_MOVED |= dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), (0,))
_LARGEST_FACTOR = 2**20
_FINEST_EXACT_FRACTION = 1024  # a float product with a finer one may round across a whole number


def _magnitude(size: Any) -> Any:
    return size if size >= 0 else -size


def _quotient(a: Any, b: Any) -> Any:
    """Rounded toward 0."""
    return _magnitude(a) // _magnitude(b) * (1 if (a >= 0) == (b >= 0) else -1)


def _of_any_number(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *sizes: functools.reduce(combine, sizes)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Min": _of_any_number(jax.core.min_dim),
    "Max": _of_any_number(jax.core.max_dim),
    "Sum": _of_any_number(operator.add),
    "Abs": _magnitude,
    "Relu": lambda size: jax.core.max_dim(size, 0),
    **dict.fromkeys(("Floor", "Ceil", "Round"), lambda size: size),
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": same_size,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


def folded_sizes(node: Node, inputs: list[Any], keywords: dict[str, Any], scope: Scope) -> Any:
    """The result of a node that reads free sizes, or None if it must be data."""
    op_type = node.builtin_type or ""
    if not all(x is None or on_host(x) for x in inputs):
        return None
    moved = range(len(inputs)) if op_type == "Concat" else _MOVED.get(op_type, ())
    if moved and not any(holds_sizes(x) for i, x in enumerate(inputs) if i not in moved):
        objects = [x.astype(object) if i in moved else x for i, x in enumerate(inputs)]
        result, dtype = node.call(*objects, **keywords), type_of(inputs[moved[0]])
        return tuple(as_sizes(y, dtype) for y in result) if op_type == "Split" else as_sizes(result, dtype)
    if _may_overflow(op_type, inputs, is_shape=not scope.context.wanted.isdisjoint(node.outputs)):
        return None
    try:
        return _computed(node, inputs)
    except InconclusiveDimensionOperation:
        if scope.context.wanted.isdisjoint(node.outputs):
            return None
        raise  # a shape or a branch hangs on it; the message names the constraint that would decide it


def _may_overflow(op_type: str, inputs: list[Any], is_shape: bool) -> bool:
    """JAX evaluates free sizes in 32 bits. As data they have 64, so only shapes stay symbolic."""
    if (
        op_type not in ("Add", "Sub", "Sum", "Mul", "Pow", "ReduceProd", "ReduceSum")
        or canonical(np.int64) == np.int64
    ):
        return False
    largest = max((abs(n) for x in inputs if x is not None for n in x.flat if not is_symbolic(n)), default=0)
    if op_type not in ("Mul", "Pow", "ReduceProd"):
        return not is_shape and largest > _LARGEST_FACTOR
    if is_shape and largest > _LARGEST_FACTOR:
        raise UnsupportedError(
            f"a shape depends on a free size times {largest}, which may pass 32 bits. "
            "Export under `with jax.enable_x64():`"
        )
    return not is_shape


def _computed(node: Node, inputs: list[Any]) -> np.ndarray | None:
    op_type, attributes, dtype = node.builtin_type or "", node.attributes, type_of(inputs[0])
    if (target := cast_target(node, inputs)) is not None:
        if not holds_sizes(inputs[0]):
            return inputs[0].astype(target)
        if target == np.bool_ and _are_whole(inputs[0]):
            return _each(lambda size: not same_size(size, 0), inputs[:1], target)
        is_roomy = target.kind in "if" and target.itemsize >= 4
        return as_sizes(inputs[0], target) if is_roomy and _are_whole(inputs[0]) else None
    if not _are_whole(*(x for x in inputs if x is not None)):
        return None
    if op_type in _COMPARISONS:
        return _each(_COMPARISONS[op_type], inputs, np.dtype(bool))
    if op_type in _REDUCTIONS and inputs[0].ndim == 1 and not attributes.get("noop_with_empty_axes"):
        total = functools.reduce(_ARITHMETIC[_REDUCTIONS[op_type]], map(_whole, inputs[0]))
        return as_sizes([total] if attributes.get("keepdims", 1) else total, dtype)
    function = _ARITHMETIC.get(op_type)
    if op_type == "Div" and is_integer(dtype):
        function = _quotient
    elif op_type == "Mod":
        function = (lambda a, b: a - _quotient(a, b) * b) if attributes.get("fmod") else operator.mod
    elif op_type == "Clip" and len(inputs) > 1:
        low, high = (None if x is None else _whole(x.item()) for x in (*inputs[1:], None)[:2])
        return _each(functools.partial(_clipped, low, high), inputs[:1], dtype)
    elif op_type == "Pow" and not holds_sizes(inputs[1]) and (inputs[1] >= 0).all():
        function = _power
    return None if function is None else _each(function, inputs, dtype)


def _power(size: Any, exponent: int) -> Any:
    return size**exponent if exponent else 1


def _clipped(low: Any, high: Any, size: Any) -> Any:
    size = size if low is None else jax.core.max_dim(size, low)
    return size if high is None else jax.core.min_dim(size, high)


def rounded_fraction(node: Node, scope: Scope) -> np.ndarray | None:
    """`floor(size / 14)` and `int(size * 0.5)`, where the fraction in between has become data."""
    if node.builtin_type not in ("Floor", "Ceil", "Cast"):
        return None
    if not (source := scope.context.producers.get(node.inputs[0])):
        return None
    operands = [scope.find(name) for name in source.inputs]
    if source.builtin_type not in ("Mul", "Div") or not any(map(holds_sizes, operands)):
        return None
    if not all(on_host(x) and is_float(type_of(x)) for x in operands):
        return None
    dtype = element_type(node.attributes["to"]) if node.builtin_type == "Cast" else type_of(operands[0])
    if node.builtin_type == "Cast" and dtype not in (np.int32, np.int64):
        return None
    numbers = (n for x in operands for n in x.flat if not is_symbolic(n))
    if not all((float(n) * _FINEST_EXACT_FRACTION).is_integer() and n > 0 for n in numbers):
        return None

    def rounded(*factors: Any) -> Any:
        (a, b), (c, d) = ((n, 1) if is_symbolic(n) else float(n).as_integer_ratio() for n in factors)
        top, bottom = (a * d, b * c) if source.builtin_type == "Div" else (a * c, b * d)
        if node.builtin_type == "Cast":
            return _quotient(top, bottom)
        return top // bottom if node.builtin_type == "Floor" else (top + bottom - 1) // bottom

    return as_sizes(np.frompyfunc(rounded, 2, 1)(*operands), dtype)


def _whole(value: Any) -> Any:
    return value if is_symbolic(value) else int(value)


def _are_whole(*arrays: Any) -> bool:
    return all(is_symbolic(n) or float(n).is_integer() for x in arrays for n in np.ravel(x))


def _each(function: Callable[..., Any], operands: list[Any], dtype: np.dtype) -> np.ndarray:
    elementwise = np.frompyfunc(lambda *sizes: function(*map(_whole, sizes)), len(operands), 1)
    return as_sizes(elementwise(*operands), dtype)
