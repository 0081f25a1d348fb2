"""Working out ahead what a traced value will be at every iteration, where known values alone decide it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxonnx._convert.graph import Node
from jaxonnx._convert.run.interpreter import evaluate
from jaxonnx._convert.run.scope import Iterations, Scope
from jaxonnx._convert.run.wide_integers import to_data
from jaxonnx._core import holds_sizes, on_host

MAX_REHEARSED = 2**24  # iterations, of all the enclosing loops together


def rehearsed(names: Sequence[str], scope: Scope) -> list[np.ndarray] | None:
    """The values, each with a leading axis for every enclosing loop; None if they depend on data.

    Only the few nodes that lead to them run, in a small compiled loop of their own.
    """
    sources = _sources(names, scope)
    if sources is None:
        return None
    given, loops = sources
    if math.prod(loop.part.stop for loop in loops) > MAX_REHEARSED:
        return None
    context = replace(scope.context, alarms=None, run_stepwise=None, loops=())

    def run(depth: int, values: dict[str, Any]) -> list[Any]:
        if depth == len(loops):
            return _computed(names, Scope(values, context))
        loop = loops[depth]

        def step(state: dict[str, Any], items: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
            inputs = values | state | items
            following = _computed([loop.carried[name][1] for name in state], Scope(inputs, context))
            return dict(zip(state, following)), run(depth + 1, inputs)

        first = {name: to_data(value) for name, (value, _) in loop.carried.items()}
        items = {name: to_data(rows[: loop.part.stop]) for name, rows in loop.scanned.items()}
        return lax.scan(step, first, items, loop.part.stop)[1]

    with jax.ensure_compile_time_eval():
        results = run(0, given)
    return [np.asarray(rows)[tuple(slice(loop.part.start, None) for loop in loops)] for rows in results]


def _sources(names: Sequence[str], scope: Scope) -> tuple[dict[str, Any], list[Iterations]] | None:
    """The known values that `names` follow from, and the loops cut down to the inputs that matter."""
    context, given, seen, pending = scope.context, {}, {""}, list(names)
    carried = {name: following for loop in context.loops for name, (_, following) in loop.carried.items()}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if holds_sizes(value := scope.find(name)):
            return None
        if on_host(value):
            given[name] = value
        elif name in carried:
            pending.append(carried[name])
        elif name in context.producers and _is_plain(context.producers[name]):
            pending += context.producers[name].inputs
        elif not any(name in loop.scanned for loop in context.loops):
            return None

    def needed(loop: Iterations) -> Iterations:
        scanned = {name: rows for name, rows in loop.scanned.items() if name in seen}
        state = {name: pair for name, pair in loop.carried.items() if name in seen}
        return Iterations(loop.part if scanned or state else range(1), scanned, state)

    return given, list(map(needed, context.loops))


def _is_plain(node: Node) -> bool:
    return node.builtin_type == "Identity" or (
        node.operator.runs == "compiled" and "key" not in node.operator.keywords
    )


def _computed(names: Sequence[str], scope: Scope) -> list[Any]:
    pending = list(names)
    while pending:
        node = None if pending[-1] in scope else scope.context.producers[pending[-1]]
        if missing := [name for name in (node.inputs if node else ()) if name not in scope]:
            pending += missing
            continue
        if node:
            evaluate(node, scope)
        pending.pop()
    return [to_data(scope[name]) for name in names]
