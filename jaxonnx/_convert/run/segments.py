"""Running a graph whose shapes depend on values, by compiling the segments between such points.

A segment ends at the first node that needs a value which is still being computed. That follows from the graph
and the types of the segment's arguments, so it is a static result of the trace. The segment then runs, the
value is fetched, and the next segment starts with it as a static argument. Most models are one segment.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from jaxonnx._convert.graph import Graph, GraphBreak, Node
from jaxonnx._convert.run.eager import EagerNodes, release
from jaxonnx._convert.run.interpreter import evaluate, known_copy_of
from jaxonnx._convert.run.scope import Context, Scope
from jaxonnx._core import (
    InvalidError,
    Known,
    in_64_bits,
    is_float,
    is_readable,
    is_text,
    known,
    on_host,
    unwrap_known,
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Stop:
    """The node at which a segment ends.

    Attributes:
        window: The output of a Slice, there or in a subgraph, that is not known to fit its axis.
    """

    index: int
    window: str | None = None


# Where a segment stopped early, if it did; its results; and its deferred errors.
Outcome = tuple[Stop | None, Any, dict[str, Any]]


def is_numeric(value: Any) -> bool:
    """Whether a value can pass into compiled code."""
    return all(
        isinstance(v, jax.Array | Known) or (on_host(v) and not is_text(v)) for v in jax.tree.leaves(value)
    )


def wrap_known(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: Known(leaf) if on_host(leaf) else leaf, tree)


def raise_deferred(errors: dict[str, Any]) -> None:
    for message, flag in errors.items():
        if is_readable(flag) and known(flag, "a deferred error"):
            raise InvalidError(message)


def in_own_width(segment: Callable[..., Outcome], in_float64: bool) -> Callable[..., Outcome]:
    """A float64 segment keeps 64-bit types on whenever JAX transforms or compiles it."""
    return functools.partial(in_64_bits, segment) if in_float64 else segment


def trace_segment(graph: Graph, part: range, scope: Scope) -> Outcome:
    """Run nodes until one cannot be traced. The results are the new values that later nodes need."""
    given, stop = set(scope), None
    for index in part:
        if found := evaluate(graph.nodes[index], scope):
            stop = Stop(index, found.window)
            break
    needed = _used_from(graph, stop.index if stop else part.stop)
    results = {name: wrap_known(scope[name]) for name in (needed & scope.keys()) - given}
    assert scope.context.deferred_errors is not None
    return stop, results, scope.context.deferred_errors


class _Segment(NamedTuple):
    run: Callable[..., Outcome]
    reads: set[str]
    needed: set[str]  # by these nodes or any later


class Segments:
    """Runs the graphs of one plan, and keeps their compiled segments."""

    def __init__(self, context: Context, in_float64: bool, jit: Callable[..., Any]) -> None:
        self._context, self._in_float64, self._jit = context, in_float64, jit
        self._segment = functools.lru_cache(maxsize=4096)(self._compile)

    def run(
        self, eager: EagerNodes, graph: Graph, scope: Scope, stop: Stop | None = None
    ) -> list[Any] | GraphBreak:
        """Run `graph`, or what is left of it after a first segment that ended at `stop`."""
        nodes, index, unchecked = graph.nodes, 0, frozenset[str]()
        while True:
            if (
                stop
                and stop.window
                and not is_readable([scope[name] for name in _deciding(nodes[stop.index])])
            ):
                unchecked |= {stop.window}  # inside the user's jit: the same segment again, but further
            elif stop:
                node, index = nodes[stop.index], stop.index
                if stop.window or not eager.takes(node, scope):
                    eager.release_for(node, scope)
                    if stop.window or not _fetch_statics(node, scope):
                        if found := _run_between_segments(node, scope):
                            return found
                        index += 1
            while index < len(nodes) and eager.takes(nodes[index], scope):
                alone = functools.partial(self._run_segment, eager, graph, range(index, index + 1), scope)
                if isinstance(errors := eager.run(nodes[index], scope, alone), GraphBreak):
                    return errors
                raise_deferred(errors)
                index += 1
            if index == len(nodes):
                break
            part = range(index, eager.end_of_segment(nodes, index))
            for name in scope.keys() - self._segment(graph, part, unchecked).needed - {""}:
                del scope[name]
            stop, results = self._run_segment(eager, graph, part, scope, {}, unchecked)
            eager.forget(results)
            scope.update(results)
            index = index if stop else part.stop
        # A loop would take a value on the host for a known one, and compile its body for each.
        return [eager.released(name, scope[name]) if scope.outer else scope[name] for name in graph.outputs]

    def _run_segment(
        self,
        eager: EagerNodes,
        graph: Graph,
        part: range,
        scope: Scope,
        given: dict[str, Any],
        unchecked: frozenset[str] = frozenset(),
    ) -> tuple[Stop | None, dict[str, Any]]:
        context, segment = scope.context, self._segment(graph, part, unchecked)
        names = (segment.reads & scope.keys()) - given.keys()
        values = {n: wrap_known(eager.released(n, scope[n])) for n in names if is_numeric(scope[n])}
        stop, results, errors = segment.run(values | given, context.key, context.step)
        raise_deferred(errors)
        return stop, unwrap_known(results)

    def _compile(self, graph: Graph, part: range, unchecked: frozenset[str]) -> _Segment:
        def segment(values: dict[str, Any], key: Any, step: Any) -> Outcome:
            context = replace(
                self._context, key=key, step=step, unchecked_windows=unchecked, deferred_errors={}
            )
            return trace_segment(graph, part, Scope(unwrap_known(values), context))

        reads, needed = {name for i in part for name in graph.nodes[i].reads}, _used_from(graph, part.start)
        reads, needed = ({*names, *map(known_copy_of, names)} for names in (reads, needed))
        purpose = [node.outputs for node in graph.nodes], part, sorted(unchecked)
        return _Segment(self._jit(in_own_width(segment, self._in_float64), *purpose), reads, needed)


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
        return False  # running the node gives the break that names it
    for name, value in traced.items():
        scope[known_copy_of(name) if is_float(value.dtype) else name] = known(value, repr(name))
    return bool(traced)


def _run_between_segments(node: Node, scope: Scope) -> GraphBreak | None:
    scope.context = replace(scope.context, deferred_errors=(errors := dict[str, Any]()))
    if found := evaluate(node, scope):
        return found
    raise_deferred(errors)
    for name in filter(None, node.outputs):
        scope[name] = jax.tree.map(release, scope[name])
    return None
