"""One way to run a program: given these values, compute those."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxonnx.convert.graph import ValueType
from jaxonnx.convert.inputs import checked_input
from jaxonnx.convert.interpreter import Context, Scope, interpret, to_data
from jaxonnx.convert.precision import compute_type
from jaxonnx.convert.program import Program
from jaxonnx.convert.rewrites import rewritten
from jaxonnx.convert.stack import unstacked
from jaxonnx.convert.staging import Stager, is_numeric, sound_alarms, wrap_known
from jaxonnx.convert.statics import find_statics
from jaxonnx.errors import Error, InvalidError, NotKnownError, listing, located
from jaxonnx.ops._sharding import with_automatic_axes
from jaxonnx.ops._values import Known, as_data, is_text, on_host, unwrap_known

# An input larger than this is data even if a shape depends on it; staging then fetches what is needed.
MAX_STATIC_INPUT = 64

Weights = Mapping[str, Any]


def plan_for(
    program: Program, fed: tuple[str, ...], outputs: tuple[str, ...], training: bool = False
) -> "Plan":
    key = (fed, outputs, training)
    if key not in program.plans:
        program.plans[key] = Plan(program, fed, outputs, training)
    return program.plans[key]


def require_values(program: Program, names: tuple[str, ...]) -> None:
    graph = program.contents.graph
    defined = {*graph.inputs, *graph.captures, *(name for node in graph.nodes for name in node.outputs)}
    if unknown := [name for name in names if not name or name not in defined]:
        raise InvalidError(
            f"the model has no value {listing(unknown)}. Its inputs are "
            f"{listing(list(program.input_names))} and its outputs {listing(list(graph.outputs))}"
        )


class Plan:
    """A pruned and rewritten graph, with its compiled forms.

    Attributes:
        updated: In training, the buffers whose new values follow the outputs.
    """

    def __init__(
        self, program: Program, fed: tuple[str, ...], outputs: tuple[str, ...], training: bool
    ) -> None:
        contents = program.contents
        stored = contents.constants.keys() | contents.weight_types.keys()
        require_values(program, (*fed, *outputs))
        self._types = {name: _fed_type(program, name) for name in fed}
        self._program = program
        graph = contents.graph.between(fed, outputs)
        missing = [name for name in graph.captures if name not in stored]
        constants: dict[str, Any] = {
            name: value for name, value in contents.constants.items() if name not in fed
        }
        constants |= {
            name: None for name in missing if contents.input_types[name].containers[:1] == ("optional",)
        }
        if missing := [
            f"{name!r}: {contents.input_types[name]}" for name in missing if name not in constants
        ]:
            raise InvalidError(f"missing input {', '.join(missing)}")
        self.graph, self.updated = rewritten(graph, constants, program.buffer_names, training)
        nodes = list(self.graph.walk())
        # Only a scalar or a list can be a static argument; an image that decides a shape is still data.
        direct = {name for node in nodes for name in node.inputs_for(node.operator.static)}
        small = [name for name, type_ in self._types.items() if name in direct or len(type_.shape or ()) <= 1]
        self._statics = find_statics(self.graph, [*constants, *small])
        random = (node for node in contents.graph.walk() if "key" in node.operator.keywords)
        self._context = Context(
            constants,
            producers={name: node for node in nodes for name in node.outputs},
            wanted=self._statics.wanted,
            salts={node.outputs[0]: index for index, node in enumerate(random)},
            max_loop_iterations=program.max_loop_iterations,
        )
        self._data = {name for name in fed if not self._types[name].containers} - self._statics.needed
        self._whole = jax.jit(self._trace)
        self._stager = Stager(self._context)
        self._attempt = 0

    def run(self, params: Weights, buffers: Weights, feeds: Mapping[str, Any], key: Any = None) -> list[Any]:
        # The compiled function checks its arguments while it is traced, so a warm call need not.
        if not self._attempt and all(map(self._is_ready, feeds.items())):
            try:
                return _finished(*self._whole(params, buffers, feeds, key))
            except (Error, TypeError, ValueError, jax.errors.JaxRuntimeError):
                pass  # the long way names the cause, or gets round it
        return self._run_checked(params, buffers, feeds, key)

    def _is_ready(self, feed: tuple[str, Any]) -> bool:
        """Whether `jit` takes this input as it is, and does not narrow it."""
        name, value = feed
        if type(value) is np.ndarray:
            return name in self._data and value.dtype is self._types[name].dtype and value.itemsize <= 4
        return name in self._data and isinstance(value, jax.Array)

    def _run_checked(
        self, params: Weights, buffers: Weights, feeds: Mapping[str, Any], key: Any
    ) -> list[Any]:
        """Try one compiled function, then one with conditions static too, then compiled stretches."""
        weights = self._program.weights(params, buffers)
        dtype = compute_type(weights, self._program.contents.weight_types)
        feeds = {name: checked_input(name, value, self._types[name], dtype) for name, value in feeds.items()}
        needed, wanted = self._statics
        attempts = [needed] + [wanted] * (not wanted.isdisjoint(feeds.keys() - needed))
        with _runtime_errors():
            for attempt, static in enumerate(attempts[self._attempt :], self._attempt):
                if is_numeric(list(feeds.values())):
                    with contextlib.suppress(NotKnownError):
                        admitted = wrap_known(_admitted(feeds, static))
                        results = _finished(*self._whole(dict(params), dict(buffers), admitted, key))
                        self._attempt = attempt
                        return results
            context = replace(self._context, key=key, compute_type=dtype, run_stepwise=self._stager.run)
            values = {name: as_data(weights[name]) for name in self.graph.captures if name in weights}
            results = self._stager.run(self.graph, Scope(values | _admitted(feeds, needed), context))
        self._attempt = len(attempts)  # the same answers, without tracing in vain again
        return [unstacked(_as_output(name, value)) for name, value in zip(self.graph.outputs, results)]

    def _trace(self, params: Weights, buffers: Weights, feeds: Mapping[str, Any], key: Any) -> Any:
        weights = self._program.weights(params, buffers)
        dtype = compute_type(weights, self._program.contents.weight_types)
        feeds = {
            name: checked_input(name, x, self._types[name], dtype) if isinstance(x, jax.Array) else x
            for name, x in feeds.items()
        }

        def program(feeds: dict[str, Any], weights: dict[str, Any], key: Any) -> Any:
            context = replace(self._context, key=key, compute_type=dtype, alarms={})
            results = interpret(self.graph, Scope(weights | unwrap_known(feeds), context))
            outputs = [_as_output(name, value) for name, value in zip(self.graph.outputs, results)]
            return wrap_known(outputs), context.alarms

        return with_automatic_axes(program, feeds, weights, key)


def _finished(results: list[Any], alarms: dict[str, Any]) -> list[Any]:
    sound_alarms(alarms)
    return [y if isinstance(y, jax.Array) else unstacked(unwrap_known(y)) for y in results]


def _fed_type(program: Program, name: str) -> ValueType:
    contents = program.contents
    return contents.input_types.get(name) or contents.weight_types.get(name) or ValueType()


def _admitted(feeds: Mapping[str, Any], static: Set[str]) -> dict[str, Any]:
    """Keep static inputs on the host, and bring the others into JAX."""

    def admit(name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer) or not is_numeric(value):
            return value
        if name in static and value.size <= MAX_STATIC_INPUT:
            return np.asarray(value)
        return as_data(value, f"input {name!r}")

    return {name: jax.tree.map(functools.partial(admit, name), value) for name, value in feeds.items()}


def _as_output(name: str, value: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return to_data(leaf, f"output {name!r}") if on_host(leaf) and not is_text(leaf) else leaf

    return jax.tree.map(convert, value, is_leaf=lambda leaf: isinstance(leaf, Known | dict))


@contextlib.contextmanager
def _runtime_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        raise located(error, "XLA could not compile or run the model") from error
