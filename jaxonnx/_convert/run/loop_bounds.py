"""Working out ahead a Slice's bounds at every iteration of a loop, where known values alone decide them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxonnx._convert.graph import GraphBreak, Node
from jaxonnx._convert.run.scope import Iterations, Scope
from jaxonnx._convert.run.wide_integers import to_data
from jaxonnx._core import NotKnownError, holds_sizes, is_symbolic, on_host

_MOST_ITERATIONS = 2**24  # of all the enclosing loops together

Evaluate = Callable[[Node, Scope], GraphBreak | None]


def at_every_iteration(names: Sequence[str], scope: Scope, evaluate: Evaluate) -> list[np.ndarray] | None:
    """The values, each with a leading axis for every enclosing loop; None unless numbers decide them.

    Only the few nodes that lead to them run, in a small compiled loop of their own.
    """
    if (sources := known_sources(names, scope)) is None:
        return None
    given, loops = sources
    stops = [loop.stop for loop in loops]
    if any(map(holds_sizes, given.values())) or is_symbolic(stops) or math.prod(stops) > _MOST_ITERATIONS:
        return None
    context = replace(scope.context, deferred_errors=None, run_in_segments=None, loops=())

    def run(depth: int, values: dict[str, Any]) -> list[Any]:
        if depth == len(loops):
            return _computed(names, Scope(values, context), evaluate)
        loop = loops[depth]

        def step(state: dict[str, Any], items: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
            inputs = values | state | items
            following = _computed([loop.carried[name][1] for name in state], Scope(inputs, context), evaluate)
            return dict(zip(state, following)), run(depth + 1, inputs)

        first = {name: to_data(value) for name, (value, _) in loop.carried.items()}
        rows = {
            **loop.scanned,
            **({loop.counter: np.arange(loop.stop, dtype=np.int64)} if loop.counter else {}),
        }
        items = {name: to_data(values[: loop.stop]) for name, values in rows.items()}
        return lax.scan(step, first, items, loop.stop)[1]

    with jax.ensure_compile_time_eval():
        results = run(0, given)
    return [np.asarray(rows)[tuple(slice(loop.first, None) for loop in loops)] for rows in results]


def known_sources(names: Sequence[str], scope: Scope) -> tuple[dict[str, Any], list[Iterations]] | None:
    """The known values that `names` follow from, and the loops cut down to the inputs that matter."""
    context, given, seen, pending = scope.context, {}, {""}, list(names)
    carried = {name: following for loop in context.loops for name, (_, following) in loop.carried.items()}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if on_host(value := scope.find(name)):
            given[name] = value
        elif name in carried:
            pending.append(carried[name])
        elif name in context.producers and _is_plain(context.producers[name]):
            pending += context.producers[name].inputs
        elif not any(name in (loop.counter, *loop.scanned) for loop in context.loops):
            return None

    def needed(loop: Iterations) -> Iterations:
        scanned = {name: rows for name, rows in loop.scanned.items() if name in seen}
        state = {name: pair for name, pair in loop.carried.items() if name in seen}
        counter = loop.counter if loop.counter in seen else ""
        first, stop = (loop.first, loop.stop) if counter or scanned or state else (0, 1)
        return Iterations(first, stop, counter, scanned, state)

    return given, list(map(needed, context.loops))


def _is_plain(node: Node) -> bool:
    return node.builtin_type == "Identity" or (
        node.operator.runs == "compiled" and "key" not in node.operator.keywords
    )


def _computed(names: Sequence[str], scope: Scope, evaluate: Evaluate) -> list[Any]:
    pending = list(names)
    while pending:
        node = None if pending[-1] in scope else scope.context.producers[pending[-1]]
        if missing := [name for name in (node.inputs if node else ()) if name not in scope]:
            pending += missing
            continue
        if node and (found := evaluate(node, scope)):
            raise NotKnownError(found.reason)
        pending.pop()
    return [to_data(scope[name]) for name in names]
