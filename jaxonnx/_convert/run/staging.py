"""Running a graph whose shapes depend on values, by compiling the stretches between such points.

A stretch is traced until a node needs a value that is still being computed. The stretch then runs,
the value is fetched, and the next stretch starts with it as a static argument. Most models are one stretch.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.run.interpreter import evaluate, known_copy_of
from jaxonnx._convert.run.scope import Context, Scope
from jaxonnx._convert.run.wide_integers import to_data
from jaxonnx._core import (
    InvalidError,
    Known,
    NotKnownError,
    WindowNotKnownError,
    is_float,
    is_readable,
    is_text,
    known,
    on_host,
    unwrap_known,
)


def is_numeric(value: Any) -> bool:
    """Whether a value can pass into compiled code."""
    return all(
        isinstance(v, jax.Array | Known) or (on_host(v) and not is_text(v)) for v in jax.tree.leaves(value)
    )


def wrap_known(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: Known(leaf) if on_host(leaf) else leaf, tree)


def raise_alarms(alarms: dict[str, Any]) -> None:
    for message, flag in alarms.items():
        if is_readable(flag) and known(flag, "an alarm"):
            raise InvalidError(message)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Stop:
    """The node at which a stretch ends. It leaves `jit` as a static result, so each signature finds it once.

    Attributes:
        window: The output of a Slice, there or in a subgraph, that is not known to fit its axis.
    """

    index: int
    window: str | None = None


def trace_stretch(graph: Graph, start: int, scope: Scope) -> tuple[Stop | None, dict[str, Any]]:
    """Run nodes until one cannot be traced. Gives that stop, and the new values that are still needed."""
    given, stop = set(scope), None
    for index in range(start, len(graph.nodes)):
        try:
            evaluate(graph.nodes[index], scope)
        except NotKnownError as error:
            is_window = isinstance(error, WindowNotKnownError)
            stop = Stop(index, scope.context.doubtful_windows[-1] if is_window else None)
            break
    needed = _used_from(graph, stop.index if stop else len(graph.nodes))
    return stop, {name: wrap_known(scope[name]) for name in (needed & scope.keys()) - given}


class Stager:
    """Runs the graphs of one plan, and keeps their compiled stretches."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._stretch = functools.lru_cache(maxsize=4096)(self._compile)

    def run(self, graph: Graph, scope: Scope, stop: Stop | None = None) -> list[Any]:
        """Run `graph`, or what is left of it after a first stretch that ended at `stop`."""
        context, index, unchecked = scope.context, 0, frozenset[str]()
        while True:
            if stop:
                node = graph.nodes[stop.index]
                if stop.window and not is_readable([scope[name] for name in _deciding(node)]):
                    unchecked |= {stop.window}  # inside the user's jit: the same stretch, but further
                elif not stop.window and _fetch_statics(node, scope):
                    index = stop.index
                else:
                    _run_between_stretches(node, scope)
                    index = stop.index + 1
            if index == len(graph.nodes):
                break
            used, stretch = self._stretch(graph, index)
            for name in scope.keys() - used - {""}:
                del scope[name]
            values = {name: wrap_known(value) for name, value in scope.items() if name and is_numeric(value)}
            stop, results, alarms = stretch(
                values, context.key, context.step, context.compute_type, unchecked
            )
            raise_alarms(alarms)
            scope.update(unwrap_known(results))
            if stop is None:
                break
        return [scope[name] for name in graph.outputs]

    def _compile(self, graph: Graph, start: int) -> tuple[set[str], Any]:
        def stretch(values: dict[str, Any], key: Any, step: Any, compute_type: Any, unchecked: Any) -> Any:
            context = replace(
                self._context,
                key=key,
                step=step,
                compute_type=compute_type,
                unchecked_windows=unchecked,
                doubtful_windows=[],
                alarms={},
            )
            return *trace_stretch(graph, start, Scope(unwrap_known(values), context)), context.alarms

        used = _used_from(graph, start)
        return used | set(map(known_copy_of, used)), jax.jit(stretch, static_argnums=(3, 4))


def _used_from(graph: Graph, start: int) -> set[str]:
    return set(graph.outputs).union(*(node.reads for node in graph.nodes[start:]))


def _deciding(node: Node) -> tuple[str, ...]:
    """The values that a node may have to read on the host."""
    return node.reads if node.subgraphs else tuple(node.inputs_for(node.operator.static))


def _fetch_statics(node: Node, scope: Scope) -> bool:
    """Make the node's static inputs known, and say whether any was not."""
    declared = node.operator
    if declared.runs == "host":
        return False  # it reads them itself; as static arguments, each new value would compile again
    slots = declared.static + (declared.best_known if declared.runs == "graph" else ())
    traced = {
        name: scope[name]
        for name in node.inputs_for(slots)
        if isinstance(scope[name], jax.Array) and known_copy_of(name) not in scope
    }
    if not is_readable(traced):
        return False  # running the node raises the error that names it
    for name, value in traced.items():
        scope[known_copy_of(name) if is_float(value.dtype) else name] = known(value, repr(name))
    return bool(traced)


def _run_between_stretches(node: Node, scope: Scope) -> None:
    scope.context = replace(scope.context, alarms=(alarms := dict[str, Any]()))
    evaluate(node, scope)
    raise_alarms(alarms)
    for name in filter(None, node.outputs):
        scope[name] = jax.tree.map(release, scope[name])


def release(value: Any) -> Any:
    """Turn a known value into data, so that the next stretch is not compiled anew for each such value."""
    return to_data(value) if on_host(value) and not is_text(value) else value
