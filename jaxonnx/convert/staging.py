"""Running a graph whose shapes depend on values, by compiling the stretches between such points.

A stretch is traced until a node needs a value that is still being computed. The stretch then runs,
the value is fetched, and the next stretch starts with it as a static argument.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxonnx.convert.graph import Graph, Node
from jaxonnx.convert.interpreter import Context, Scope, evaluate, to_data
from jaxonnx.errors import InvalidError, NotKnownError
from jaxonnx.ops._dtypes import canonical
from jaxonnx.ops._values import Known, is_text, known, on_host, unwrap_known


def is_numeric(value: Any) -> bool:
    """Whether a value can pass into compiled code."""
    return all(
        isinstance(v, jax.Array | Known) or (on_host(v) and not is_text(v)) for v in jax.tree.leaves(value)
    )


def wrap_known(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: Known(leaf) if on_host(leaf) else leaf, tree)


def sound_alarms(alarms: dict[str, Any]) -> None:
    for message, flag in alarms.items():
        if not isinstance(flag, jax.core.Tracer) and flag:
            raise InvalidError(message)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Stop:
    index: int


class Stager:
    """Runs the graphs of one plan, and keeps their compiled stretches."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._stretch = functools.cache(self._compile)

    def run(self, graph: Graph, scope: Scope) -> list[Any]:
        context, index = scope.context, 0
        while index < len(graph.nodes):
            used, stretch = self._stretch(graph, index)
            for name in [name for name in scope if name and name not in used]:
                del scope[name]
            values = {name: wrap_known(value) for name, value in scope.items() if name and is_numeric(value)}
            stop, results, alarms = stretch(values, context.key, context.step, context.compute_type)
            sound_alarms(alarms)
            scope.update(unwrap_known(results))
            index = stop.index
            if index < len(graph.nodes) and not _fetch_statics(graph.nodes[index], scope):
                _run_between_stretches(graph.nodes[index], scope)
                index += 1
        return [scope[name] for name in graph.outputs]

    def _compile(self, graph: Graph, start: int) -> tuple[set[str], Any]:
        def stretch(values: dict[str, Any], key: Any, step: tuple[Any, ...], compute_type: Any) -> Any:
            context = replace(self._context, key=key, step=step, compute_type=compute_type, alarms={})
            scope, stop = Scope(unwrap_known(values), context), len(graph.nodes)
            for index in range(start, stop):
                try:
                    evaluate(graph.nodes[index], scope)
                except NotKnownError:
                    stop = index
                    break
            fresh = (_used_from(graph, stop) & scope.keys()) - values.keys()
            return _Stop(stop), {name: wrap_known(scope[name]) for name in fresh}, context.alarms

        return _used_from(graph, start), jax.jit(stretch, static_argnums=3)


def _used_from(graph: Graph, start: int) -> set[str]:
    return set(graph.outputs).union(*(node.reads for node in graph.nodes[start:]))


def _fetch_statics(node: Node, scope: Scope) -> bool:
    """Make the node's static inputs known, and say whether any was not."""
    declared = node.operator
    if declared.kind == "host":
        return False  # it reads them itself; as static arguments, each new value would compile again
    names = [
        n for n in node.inputs_for(declared.static + declared.helpful) if isinstance(scope[n], jax.Array)
    ]
    for name in names:
        if isinstance(scope[name], jax.core.Tracer) and scope[name].to_concrete_value() is None:
            return False  # running the node raises the error that names it
        scope[name] = known(scope[name], repr(name))
    return bool(names)


def _run_between_stretches(node: Node, scope: Scope) -> None:
    evaluate(node, scope)
    for name in filter(None, node.outputs):
        scope[name] = jax.tree.map(release, scope[name])


def release(value: Any) -> Any:
    """Turn a known value into data, so that the next stretch is not compiled anew for each such value."""
    if not on_host(value) or is_text(value):
        return value
    if value.dtype.kind in "iu" and not np.array_equal(value, value.astype(canonical(value.dtype))):
        return value  # it stays exact on the host until something needs it in JAX
    return to_data(value)
