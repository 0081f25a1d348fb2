"""Running nodes on values that are either known (NumPy) or data (JAX)."""

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxonnx.convert.graph import Graph, Node, role_of
from jaxonnx.convert.precision import harmonised
from jaxonnx.errors import OPERAND_ERRORS, InvalidError, NotKnownError, UnsupportedError, located
from jaxonnx.ops._values import as_data, describe, is_text, known, on_host

# Results past this size are left to XLA, unless a shape depends on them.
FOLD_LIMIT = 4096
MAX_ELEMENTS = 2**40


@dataclass(frozen=True)
class Context:
    """What one run shares between its graphs."""

    constants: Mapping[str, np.ndarray]
    producers: Mapping[str, Node]
    wanted: Set[str]  # values to keep known where that is possible
    salts: Mapping[str, int]  # tells apart the random streams of nodes, by their first output
    max_loop_iterations: int | None
    compute_type: np.dtype | None = None
    key: jax.Array | None = None
    step: tuple[Any, ...] = ()  # the iteration of each enclosing loop
    # Message -> flag that is raised after the run. None inside a traced body, which a flag cannot leave.
    alarms: dict[str, Any] | None = None
    # Set between compiled stretches, where values are concrete and control flow runs in Python.
    run_stepwise: Callable[[Graph, "Scope"], list[Any]] | None = None


class Scope(dict[str, Any]):
    """The values of one graph by name, in front of the program's constants."""

    def __init__(self, values: Mapping[str, Any], context: Context) -> None:
        super().__init__(values)
        self[""] = None
        self.context = context

    def __missing__(self, name: str) -> Any:
        if name not in self.context.constants:
            raise NotKnownError(f"{name!r} holds strings or maps, which cannot enter compiled code")
        return self.context.constants[name]


@dataclass(frozen=True)
class Body:
    """A subgraph as a function. Operators get one for each graph attribute."""

    graph: Graph
    outer: Scope

    def __call__(self, *inputs: Any, step: Any = None, traced: bool = False) -> list[Any]:
        """Run the subgraph. `traced` says that a JAX control flow primitive is tracing this call."""
        context = self.outer.context
        if len(inputs) != len(self.graph.inputs):
            raise InvalidError(
                f"found a subgraph with {len(self.graph.inputs)} inputs, expected {len(inputs)}"
            )
        if step is not None:
            context = replace(context, step=(*context.step, step))
        if traced:
            context = replace(context, alarms=None, run_stepwise=None)
        names = (name for name in self.graph.captures if name in self.outer)
        scope = Scope(
            {name: self.outer[name] for name in names} | dict(zip(self.graph.inputs, inputs)), context
        )
        return (context.run_stepwise or interpret)(self.graph, scope)


def interpret(graph: Graph, scope: Scope) -> list[Any]:
    for node in graph.nodes:
        evaluate(node, scope)
    return [scope[name] for name in graph.outputs]


def evaluate(node: Node, scope: Scope) -> None:
    """Run one node and add its outputs to `scope`."""
    try:
        result = _call(node, [scope[name] for name in node.inputs], scope)
        several = isinstance(result, tuple) or (node.custom and isinstance(result, list))
        results = result if several else (result,)
        if any(node.outputs[len(results) :]):
            raise InvalidError(f"found {len(node.outputs)} outputs, but the operator gives {len(results)}")
        for name, value in zip(node.outputs, results):
            if hasattr(value, "shape") and math.prod(value.shape) > MAX_ELEMENTS:
                raise InvalidError(f"the result would have the shape {value.shape}, past 2**40 elements")
            if name:
                scope[name] = np.asarray(value) if isinstance(value, np.generic | str) else value
    except (*OPERAND_ERRORS, AttributeError, LookupError) as error:
        values = ((name, scope.get(name, scope.context.constants.get(name))) for name in node.inputs[:8])
        seen = (f"{describe(value)} {role_of(name)}".rstrip() for name, value in values)
        raise located(error, f"{node} on ({', '.join(seen)})") from error


def _call(node: Node, inputs: list[Any], scope: Scope) -> Any:
    declared, context = node.operator, scope.context
    keywords = _keywords(node, scope)
    if declared.kind != "compiled":
        return declared.function(*inputs, **keywords)
    data = []
    for position, value in enumerate(inputs):
        name = declared.input_name(position)
        if value is None or name in declared.metadata:
            continue
        if name not in declared.static:
            data.append(position)
        elif not on_host(value):
            if declared.when_traced and (result := declared.when_traced(node, scope)) is not None:
                return result
            inputs[position] = known(value, f"its input {name}, {node.inputs[position]!r},")
    if declared.check:
        declared.check(*inputs, **keywords)
    if any(is_text(inputs[i]) for i in data):
        if not declared.folds:
            raise UnsupportedError("found strings, which this operator does not take")
        for position in data:
            inputs[position] = known(inputs[position], f"{node.inputs[position]!r}, which meets strings,")
        return declared.function(*inputs, **keywords)
    if all(on_host(inputs[i]) for i in data) and "key" not in keywords:
        folded = _fold(node, inputs, data, keywords, context)
        if folded is not None:
            return folded
    for position in data:
        inputs[position] = to_data(inputs[position], repr(node.inputs[position]))
    if context.compute_type is not None:
        inputs = harmonised(
            inputs, node.same_type or (tuple(data),) * (node.same_type is None), context.compute_type
        )
    return declared.function(*inputs, **keywords)


def _keywords(node: Node, scope: Scope) -> dict[str, Any]:
    keywords, takes, context = dict(node.attributes), node.operator.keywords, scope.context
    keywords.update((name, Body(graph, scope)) for name, graph in node.subgraphs.items())
    if "output_count" in takes:
        keywords["output_count"] = len(node.outputs)
    if "context" in takes:
        keywords["context"] = context
    if "key" in takes:
        key = jax.random.key(0) if context.key is None else context.key
        for salt in (context.salts.get(node.outputs[0], 0), *context.step):
            key = jax.random.fold_in(key, salt)
        keywords["key"] = key
    return keywords


def _fold(node: Node, inputs: list[Any], data: list[int], keywords: dict[str, Any], context: Context) -> Any:
    """Compute a node whose inputs are all known on the host, or return None to leave it to XLA."""
    declared, wanted = node.operator, not context.wanted.isdisjoint(node.outputs)
    if declared.folds and (wanted or all(inputs[i].size <= FOLD_LIMIT for i in data)):
        with np.errstate(all="ignore"):
            result = declared.function(*inputs, **keywords)
        small = all(np.size(value) <= FOLD_LIMIT for value in jax.tree.leaves(result))
        return result if wanted or small or not data else None
    if not wanted:
        return None
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        arguments = [as_data(value) if i in data else value for i, value in enumerate(inputs)]
        return jax.tree.map(np.asarray, declared.function(*arguments, **keywords))


def to_data(value: Any, what: str = "a value") -> jax.Array:
    """Bring a known value into JAX. Exporters write INT64's extremes for "no limit"; they stay extremes."""
    if on_host(value) and value.dtype == np.int64 and value.size <= FOLD_LIMIT:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        unlimited = (value >= 2**63 - 2) | (value <= -(2**63) + 1)
        value = np.where(unlimited, np.clip(value, limits.min, limits.max), value)
    return as_data(value, what)
