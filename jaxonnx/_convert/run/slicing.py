"""Slice with traced bounds, such as `x[i:i+4]` in a loop. It compiles if its length is fixed.

ONNX shortens a window that passes the end of its axis, which a compiled shape cannot follow. So the bounds
are worked out ahead where they can be. Otherwise a plain call reads them between two segments, and only
under the user's own `jit` does such a window compile unchecked.
"""

import functools
import math
from collections import Counter
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx import ops
from jaxonnx._convert.graph import GraphBreak, Node
from jaxonnx._convert.run.loop_bounds import Evaluate, at_every_iteration, known_sources
from jaxonnx._convert.run.scope import Scope
from jaxonnx._convert.run.wide_integers import as_index, to_data
from jaxonnx._core import (
    Array,
    as_sizes,
    is_integer,
    is_readable,
    is_symbolic,
    is_text,
    known,
    on_host,
    plain,
    require,
    slice_layout,
    surely,
    type_of,
)

# One element as a sum: (value's name, position in it) -> factor, with None for the constant term.
_Sum: TypeAlias = dict[tuple[str, int] | None, int]

_RESHAPES = ("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MAX_STEPS = 200  # how many nodes to look back through


def slice_with_traced_bounds(node: Node, scope: Scope, evaluate: Evaluate) -> Any:
    """The slice or a graph break, or None if its length may depend on traced values."""
    data, starts, ends, axes, steps = (scope.read(name) for name in (*node.inputs, "", "")[:5])
    if is_text(data) or not all(value is None or on_host(value) for value in (axes, steps)):
        return None
    for name, bound in (("starts", starts), ("ends", ends)):
        require(is_integer(type_of(bound)), f"{name} of type {type_of(bound)}", "integers")
    cut, strides = slice_layout(data.ndim, starts.size, ends.size, axes, steps)
    if is_symbolic([data.shape[axis] for axis in cut], starts, ends):
        return _unchecked_slice(node, scope, cut, strides)
    sizes = np.array([data.shape[axis] for axis in cut], np.int64)
    counts: np.ndarray | GraphBreak | None = None
    if scope.context.run_in_segments and is_readable((starts, ends)):
        counts = _counts(sizes, known(starts, "starts"), known(ends, "ends"), strides)
    elif bounds := at_every_iteration(node.inputs[1:3], scope, evaluate):
        first, last = (rows.reshape(*rows.shape[: len(scope.context.loops)], -1) for rows in bounds)
        counts = _same_in_every_iteration(_counts(sizes, first, last, strides), scope)
    if counts is None:
        return _unchecked_slice(node, scope, cut, strides)
    if isinstance(counts, GraphBreak):
        return counts
    return _windows(to_data(data), as_index(to_data(starts)), cut, tuple(counts.ravel().tolist()), strides)


def _clamped(size: Any, bound: Any, lowest: Any, is_backwards: Any) -> Any:
    xp = np if on_host(bound) else jnp
    return xp.clip(xp.where(bound < 0, bound + size, bound), lowest, size - is_backwards)


def _counts(sizes: np.ndarray, starts: np.ndarray, ends: np.ndarray, steps: tuple[int, ...]) -> np.ndarray:
    """How many elements the slice takes along each of its axes, which come last."""
    is_backwards = np.less(steps, 0).astype(np.int64)
    first, last = _clamped(sizes, starts, 0, is_backwards), _clamped(sizes, ends, -is_backwards, is_backwards)
    return np.maximum(-((first - last) // np.array(steps, np.int64)), 0)


def _same_in_every_iteration(counts: np.ndarray, scope: Scope) -> np.ndarray | GraphBreak | None:
    """Where the counts change, ask the outermost loop that changes them to compile its parts apart."""
    for depth, loop in enumerate(scope.context.loops):
        changes = np.flatnonzero(np.diff(counts, axis=0).any(tuple(range(1, counts.ndim))))
        if changes.size and loop.can_split:
            borders = tuple((changes + 1 + loop.first).tolist())
            return GraphBreak("its length changes between iterations", split=(depth, borders))
        if changes.size:
            return None
        counts = counts[0]
    return counts


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _windows(
    x: Array, starts: Array, axes: tuple[int, ...], counts: tuple[int, ...], steps: tuple[int, ...]
) -> Array:
    for start, axis, count, step in zip(starts.ravel(), axes, counts, steps):
        first = _clamped(x.shape[axis], start, 0, int(step < 0))
        offsets = jnp.arange(count, dtype=first.dtype) * (step if count > 1 else 0)
        x = plain(ops.gather)(x, first + offsets, axis=axis)
    return x


def _unchecked_slice(node: Node, scope: Scope, cut: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A window of fixed length that starts at data. Where it passes an end of the axis, it reads NaN."""
    budget = iter(range(_MAX_STEPS))
    firsts, lasts = (_sums(name, scope, budget) for name in node.inputs[1:3])
    y, starts = to_data(scope.read(node.inputs[0])), as_index(to_data(scope[node.inputs[1]])).reshape(-1)
    sources, fits = known_sources(node.inputs[1:3], scope), True
    for start, axis, step, first, last in zip(starts, cut, strides, firsts, lasts):
        if not (first.keys() | last.keys()) - {None}:
            y = plain(ops.slice)(
                y, as_sizes([first.get(None, 0)]), as_sizes([last.get(None, 0)]), [axis], [step]
            )
            continue
        length = _combined(last, first, -1)
        if length.keys() - {None} or is_symbolic(length.get(None, 0)):
            return None
        count = len(range(0, length.get(None, 0), step))
        if not is_symbolic(y.shape[axis]) and count > y.shape[axis]:
            return None
        fits &= _stays_inside(first, length.get(None, 0), y.shape[axis], scope)
        positions = start + step * jnp.arange(count, dtype=start.dtype)
        # Counting from the end does not wrap past it, nor the other way round.
        is_inside = ((positions < 0) == (start < 0)) & ((start < 0) == (start + length.get(None, 0) < 0))
        y = plain(ops.gather)(y, jnp.where(is_inside, positions, y.shape[axis]), axis=axis)
    if fits or node.outputs[0] in scope.context.unchecked_windows:
        return y
    if sources and is_symbolic(
        *sources[0].values(), scope[node.inputs[0]].shape, [loop.stop for loop in sources[1]]
    ):
        return GraphBreak(
            "for some free sizes its window may pass the end of the axis. Give that axis a fixed size, or "
            "declare it as a multiple of the window, such as `4*n`"
        )
    return GraphBreak("its window is not known to fit the axis", window=node.outputs[0])


def _stays_inside(first: _Sum, length: int, size: int, scope: Scope) -> bool:
    """Whether a window whose start is linear in the counters of loops always lies inside its axis."""
    ends = [first.get(None, 0)]  # its start, with each counter at its first and at its last value
    for term in filter(None, first):
        if (values := _first_and_last(term[0], scope)) is None:
            return False
        ends = [end + first[term] * value for end in ends for value in values]
    return surely(lambda: all(end + min(0, length) >= 0 and end + max(1, length) <= size for end in ends))


def _first_and_last(name: str, scope: Scope) -> tuple[int, int] | None:
    """The extremes of a loop's counter, or of a number in its state that grows by a constant."""
    for loop in scope.context.loops:
        if name == loop.counter:
            return loop.first, loop.stop - 1
        if name in loop.carried:
            start, following = loop.carried[name]
            increment = _increment(following, name, scope) if start.size == 1 else None
            if increment is not None:
                return start.item() + increment * loop.first, start.item() + increment * (loop.stop - 1)
    return None


def _increment(following: str, name: str, scope: Scope) -> int | None:
    """What the body adds to its state `name`. The sum may come later in the body, and have no value yet."""
    node = scope.context.producers.get(following)
    if node and node.builtin_type == "Identity":
        return _increment(node.inputs[0], name, scope)
    others = [scope.find(x) for x in node.inputs if x != name] if node and node.builtin_type == "Add" else []
    return others[0].item() if len(others) == 1 and on_host(others[0]) and others[0].size == 1 else None


def _sums(name: str, scope: Scope, budget: Any) -> list[_Sum]:
    """Each element of an integer value, as a sum of traced elements and a constant."""
    value, node = scope.find(name), scope.context.producers.get(name)
    if on_host(value):
        return [{None: item} for item in value.ravel().tolist()]
    if node and next(budget, None) is not None:
        sources = node.inputs[:1] if node.builtin_type in _RESHAPES else node.inputs
        operands: list[Any] = [scope.find(n) for n in sources]
        flat = all(
            hasattr(x, "dtype") and is_integer(type_of(x)) and x.size == max(x.shape, default=1)
            for x in operands
        )
        if (
            flat
            and value.dtype.itemsize >= 4
            and node.builtin_type in (*_RESHAPES, "Concat", "Add", "Sub", "Mul")
        ):
            parts = [_sums(source, scope, budget) for source in sources]
            if node.builtin_type in (*_RESHAPES, "Concat") and value.size == max(value.shape, default=1):
                return [item for part in parts for item in part]
            if node.builtin_type in ("Add", "Sub", "Mul") and value.ndim <= 1:
                pairs = zip(*(part * (value.size // len(part)) for part in parts))
                results = [_arithmetic(node.builtin_type, a, b) for a, b in pairs]
                return [{(name, i): 1} if result is None else result for i, result in enumerate(results)]
    return [{(name, i): 1} for i in range(math.prod(value.shape))]


def _arithmetic(op_type: str, a: _Sum, b: _Sum) -> _Sum | None:
    if op_type != "Mul":
        return _combined(a, b, 1 if op_type == "Add" else -1)
    for factor, other in ((a, b), (b, a)):
        if factor.keys() <= {None}:
            return _combined({}, other, factor.get(None, 0))
    return None


def _combined(a: _Sum, b: _Sum, factor: int) -> _Sum:
    total = Counter(a)
    total.update({term: factor * value for term, value in b.items()})
    return {term: value for term, value in total.items() if value != 0}
