"""Slice with a traced start, such as `x[i:i+1]` in a loop: it compiles if its length is fixed."""

import math
from collections import Counter
from typing import Any, TypeAlias

import jax.numpy as jnp

from jaxonnx.convert.graph import Node
from jaxonnx.convert.interpreter import Scope, to_data
from jaxonnx.ops import _gathering
from jaxonnx.ops._dtypes import is_integer
from jaxonnx.ops._registry import plain, register
from jaxonnx.ops._values import is_text, on_host

# One element as a sum: (value's name, position in it) -> factor, with None for the constant term.
_Sum: TypeAlias = dict[tuple[str, int] | None, int]

_RESHAPES = ("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MAX_STEPS = 200  # how many nodes to look back through


def _fixed_length_slice(node: Node, scope: Scope) -> Any:
    """The slice, or None if its length may depend on traced values.

    A window that passes an end of the axis cannot shrink as ONNX's would: it reads NaN there.
    """
    data, starts, _, axes, steps = (scope[name] for name in (*node.inputs, "", "")[:5])
    if is_text(data) or not all(value is None or on_host(value) for value in (axes, steps)):
        return None
    budget = iter(range(_MAX_STEPS))
    firsts, lasts = (_sums(name, scope, budget) for name in node.inputs[1:3])
    cut, strides = _gathering.slice_layout(data.ndim, len(firsts), len(lasts), axes, steps)
    y = to_data(data)
    for i, (axis, step, first, last) in enumerate(zip(cut, strides, firsts, lasts)):
        if not (first.keys() | last.keys()) - {None}:
            y = plain(_gathering.slice)(y, [first.get(None, 0)], [last.get(None, 0)], [axis], [step])
            continue
        length = _combined(last, first, -1)
        count = len(range(0, length.get(None, 0), step))
        if length.keys() - {None} or count > y.shape[axis]:
            return None
        start, size = to_data(starts).reshape(-1)[i], y.shape[axis]
        positions = start + step * jnp.arange(count, dtype=start.dtype)
        # Counting from the end does not wrap past it, nor the other way round.
        y = jnp.take(y, jnp.where((positions < 0) == (start < 0), positions, size), axis)
    return y


def _sums(name: str, scope: Scope, budget: Any) -> list[_Sum]:
    """Each element of an integer value, as a sum of traced elements and a constant."""
    value, node = scope[name], scope.context.producers.get(name)
    if on_host(value):
        return [{None: int(item)} for item in value.flat]
    if node and next(budget, None) is not None:
        sources = node.inputs[:1] if node.kind in _RESHAPES else node.inputs
        operands: list[Any] = [scope.get(n, scope.context.constants.get(n)) for n in sources]
        flat = all(
            hasattr(x, "dtype") and is_integer(x.dtype) and x.size == max(x.shape, default=1)
            for x in operands
        )
        if flat and value.dtype.itemsize >= 4 and node.kind in (*_RESHAPES, "Concat", "Add", "Sub", "Mul"):
            parts = [_sums(source, scope, budget) for source in sources]
            if node.kind in (*_RESHAPES, "Concat") and value.size == max(value.shape, default=1):
                return [item for part in parts for item in part]
            if node.kind in ("Add", "Sub", "Mul") and value.ndim <= 1:
                pairs = zip(*(part * (value.size // len(part)) for part in parts))
                results = [_arithmetic(node.kind, a, b) for a, b in pairs]
                return [{(name, i): 1} if result is None else result for i, result in enumerate(results)]
    return [{(name, i): 1} for i in range(math.prod(value.shape))]


def _arithmetic(kind: str, a: _Sum, b: _Sum) -> _Sum | None:
    if kind != "Mul":
        return _combined(a, b, 1 if kind == "Add" else -1)
    for factor, other in ((a, b), (b, a)):
        if factor.keys() <= {None}:
            return _combined({}, other, factor.get(None, 0))
    return None


def _combined(a: _Sum, b: _Sum, factor: int) -> _Sum:
    total = Counter(a)
    total.update({term: factor * value for term, value in b.items()})
    return {term: value for term, value in total.items() if value}


register("Slice", static=("starts", "ends", "axes", "steps"), folds=True, when_traced=_fixed_length_slice)(
    plain(_gathering.slice)
)
