"""Running a graph whose shapes depend on values, by compiling the stretches between such points.

A stretch is traced until a node needs a value that is still being computed. The stretch then runs,
the value is fetched, and the next stretch starts with it as a static argument. Most models are one stretch.
What follows a selection runs node by node where it can; see `tails.py`.
"""

import functools
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.run.interpreter import evaluate, known_copy_of
from jaxonnx._convert.run.scope import Context, Scope
from jaxonnx._convert.run.tails import Tail, release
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


def trace_stretch(graph: Graph, start: int, scope: Scope, end: int) -> tuple[Stop | None, dict[str, Any]]:
    """Run nodes until one cannot be traced. Gives that stop, and the new values that are still needed."""
    given, stop = set(scope), None
    for index in range(start, end):
        try:
            evaluate(graph.nodes[index], scope)
        except NotKnownError as error:
            is_window = isinstance(error, WindowNotKnownError)
            stop = Stop(index, scope.context.doubtful_windows[-1] if is_window else None)
            break
    needed = _used_from(graph, stop.index if stop else end)
    return stop, {name: wrap_known(scope[name]) for name in (needed & scope.keys()) - given}


class _Stretch(NamedTuple):
    run: Callable[..., Any]
    reads: set[str]
    needed: set[str]  # by these nodes or any later


class Stager:
    """Runs the graphs of one plan, and keeps their compiled stretches."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._stretch = functools.lru_cache(maxsize=4096)(self._compile)

    def run(self, tail: Tail, graph: Graph, scope: Scope, stop: Stop | None = None) -> list[Any]:
        """Run `graph`, or what is left of it after a first stretch that ended at `stop`."""
        nodes, index, unchecked = graph.nodes, 0, frozenset[str]()
        while True:
            if stop:
                node = nodes[stop.index]
                if stop.window and not is_readable([scope[name] for name in _deciding(node)]):
                    unchecked |= {stop.window}  # inside the user's jit: the same stretch, but further
                elif not stop.window and tail.takes(node, scope):
                    index = stop.index
                else:
                    scope.update(
                        {name: tail.released(name, scope[name]) for name in tail.held & {*node.reads}}
                    )
                    tail.held.difference_update(node.reads)
                    index = stop.index
                    if stop.window or not _fetch_statics(node, scope):
                        _run_between_stretches(node, scope)
                        index += 1
            while index < len(nodes) and tail.takes(nodes[index], scope):
                alone = functools.partial(self._run_alone, tail, graph, index, scope)
                raise_alarms(tail.run(nodes[index], scope, alone))
                index += 1
            if index == len(nodes):
                break
            end = tail.end_of_stretch(nodes, index)
            for name in scope.keys() - self._stretch(graph, index, end).needed - {""}:
                del scope[name]
            stop, results = self._run_stretch(tail, graph, range(index, end), scope, {}, unchecked)
            tail.forget(results)
            scope.update(results)
            index = index if stop else end
        # A loop would take a value on the host for a known one, and compile its body for each.
        return [tail.released(name, scope[name]) if scope.outer else scope[name] for name in graph.outputs]

    def _run_alone(self, tail: Tail, graph: Graph, index: int, scope: Scope, given: dict[str, Any]) -> Any:
        return self._run_stretch(tail, graph, range(index, index + 1), scope, given, frozenset())[1]

    def _run_stretch(
        self, tail: Tail, graph: Graph, part: range, scope: Scope, given: dict[str, Any], unchecked: Set[str]
    ) -> tuple[Stop | None, dict[str, Any]]:
        context, stretch = scope.context, self._stretch(graph, part.start, part.stop)
        names = (stretch.reads & scope.keys()) - given.keys()
        values = {n: wrap_known(tail.released(n, scope[n])) for n in names if is_numeric(scope[n])}
        stop, results, alarms = stretch.run(
            values | given, context.key, context.step, context.compute_type, unchecked
        )
        raise_alarms(alarms)
        return stop, unwrap_known(results)

    def _compile(self, graph: Graph, start: int, end: int) -> _Stretch:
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
            return *trace_stretch(graph, start, Scope(unwrap_known(values), context), end), context.alarms

        reads = {name for node in graph.nodes[start:end] for name in node.reads}
        reads, needed = ({*names, *map(known_copy_of, names)} for names in (reads, _used_from(graph, start)))
        return _Stretch(jax.jit(stretch, static_argnums=(3, 4)), reads, needed)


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
