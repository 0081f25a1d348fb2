"""One way to run a program: given these values, compute those."""

import copy
import functools
import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.files import ValueType
from jaxonnx._convert.graph import Node, find_statics
from jaxonnx._convert.passes import WeightsWork, rewritten
from jaxonnx._convert.program import Program, cut_advice
from jaxonnx._convert.run.inputs import checked_input
from jaxonnx._convert.run.interpreter import interpret
from jaxonnx._convert.run.precision import compute_type
from jaxonnx._convert.run.recompiling import ShapeWatch
from jaxonnx._convert.run.scope import Context, Scope
from jaxonnx._convert.run.slicing import with_traced_slices
from jaxonnx._convert.run.stack import unstacked
from jaxonnx._convert.run.staging import Stager, Stop, is_numeric, raise_alarms, trace_stretch, wrap_known
from jaxonnx._convert.run.tails import Tail, find_tails
from jaxonnx._convert.run.wide_integers import as_result, as_wide
from jaxonnx._core import (
    InvalidError,
    Known,
    NotKnownError,
    as_data,
    canonical,
    did_you_mean,
    is_readable,
    is_text,
    listing,
    located,
    narrowed,
    on_host,
    unwrap_known,
    with_automatic_axes,
)

# An input larger than this is data even if a shape depends on it; staging then fetches what is needed.
MAX_STATIC_INPUT = 64
_MAX_PLANS = 64  # for each model; each holds its compiled programs

Weights = Mapping[str, Any]


def plan_for(
    program: Program, fed: tuple[str, ...], outputs: tuple[str, ...], training: bool = False
) -> "Plan":
    plans, key = program.plans, (frozenset(fed), outputs, training)
    plans[key] = plan = plans.pop(key, None) or Plan(program, fed, outputs, training)  # now the latest
    if len(plans) > _MAX_PLANS:
        plans.pop(next(iter(plans)), None)
    return plan


def require_values(program: Program, names: tuple[str, ...]) -> None:
    graph = program.contents.graph
    defined = {*graph.inputs, *graph.captures, *(name for node in graph.nodes for name in node.outputs)}
    if unknown := [name for name in names if not name or name not in defined]:
        raise InvalidError(
            f"the model has no value {listing(unknown)}. Its inputs are "
            f"{listing(list(program.input_names))} and its outputs {listing(list(graph.outputs))}"
            + did_you_mean(unknown[0], defined)
        )


@jax.tree_util.register_static
class _NeedsKnownConditions:
    """The first stretch would go further if the inputs that lead to conditions were static."""


_NEEDS_KNOWN_CONDITIONS = _NeedsKnownConditions()


class Plan:
    """A pruned and rewritten graph, with its compiled forms.

    Attributes:
        updated: In training, the buffers whose new values follow the outputs.
        has_no_work_ahead: `work_ahead` has found nothing to keep, so later calls need not ask.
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
        graph, self.updated = rewritten(graph, constants, program, training)
        self.graph = graph.mapped(with_traced_slices)
        nodes = list(self.graph.walk())
        # Only a scalar or a list can be a static argument; an image that decides a shape is still data.
        direct = {name for node in nodes for name in node.inputs_for(node.operator.static)}
        small = [name for name, type_ in self._types.items() if name in direct or len(type_.shape or ()) <= 1]
        self._statics = find_statics(self.graph, [*constants, *small])
        random = (node for node in contents.graph.walk() if "key" in node.operator.keywords)
        readers = Counter(name for node in nodes for name in node.inputs)
        self._context = Context(
            constants,
            weight_names=contents.weight_types.keys(),
            producers={name: node for node in nodes for name in node.outputs},
            wanted=self._statics.wanted,
            much_read={name for name, count in readers.items() if count >= 3},
            salts={node.outputs[0]: index for index, node in enumerate(random)},
            max_loop_iterations=program.max_loop_iterations,
            warn_of_doubles=self._warn_of_doubles,
        )
        self._ready_types = {
            name: () if name in self._statics.needed else _types_that_jit_takes(type_)
            for name, type_ in self._types.items()
        }
        self._first_stretch = jax.jit(self._trace_first_stretch)
        self._stager = Stager(self._context)
        self._tails = find_tails(self.graph)
        self._watch = ShapeWatch(self._types, functools.partial(program.warn_once, "shapes"))
        self._outputs_in_file = outputs
        self.has_no_work_ahead = False
        self._kept: frozenset[str] = frozenset()  # results of `work_ahead`, which come with the buffers
        self._ahead = jax.jit(self._trace_work_ahead)
        self._rest = functools.lru_cache(maxsize=2)(self._plan_the_rest)

    def run(self, params: Weights, buffers: Weights, feeds: Mapping[str, Any], key: Any = None) -> list[Any]:
        """How far the first stretch gets follows from the call's signature, and `jit` keeps it by that."""
        self._watch.calls += 1
        try:
            # The first stretch checks its arguments while it is traced, so a warm call need not.
            if type(params) is type(buffers) is dict and (ready := self._ready(feeds)) is not None:
                outcome = self._first_stretch(params, buffers, ready, key)
                if outcome[0] is None:
                    return _finished(*outcome[1:])
                return self._run_checked(params, buffers, feeds, key, outcome)
            return self._run_checked(params, buffers, feeds, key, None)
        except jax.errors.JaxRuntimeError as error:
            raise located(error, "XLA could not compile or run the model") from error
        except (TypeError, ValueError):
            self._weights(params, buffers)  # names what `jit` could not take as an argument
            raise

    def work_ahead(self, params: Weights, buffers: Weights) -> tuple["Plan", dict[str, jax.Array]]:
        """Do the work on the weights alone. Gives a plan for the rest, and what to add to its buffers."""
        weights = self._weights(params, buffers)
        if compute_type(weights, self._program) is not None:  # each node then settles its operands' types
            return self, {}
        read = {name: weights[name] for name in self._weights_work.graph.captures if name in weights}
        self.has_no_work_ahead = not (read and jax.eval_shape(self._ahead, read))
        results = {} if self.has_no_work_ahead else self._ahead(read)
        return self._rest(frozenset(results)) if results else self, results

    @functools.cached_property
    def _weights_work(self) -> WeightsWork:
        types = self._program.contents.weight_types
        return WeightsWork(self.graph, types, self._context.constants.keys(), self._statics.wanted)

    def _trace_work_ahead(self, weights: Weights) -> dict[str, jax.Array]:
        work, scope = self._weights_work, self._scope(weights, {}, None)
        results = dict(zip(work.graph.outputs, interpret(work.graph, scope)))
        return {} if scope.context.alarms else work.worth_keeping(results)

    def _plan_the_rest(self, kept: frozenset[str]) -> "Plan":
        rest = copy.copy(self)
        rest.graph, rest._kept = self._weights_work.rest(kept), kept
        rest._first_stretch = jax.jit(rest._trace_first_stretch)
        return rest

    def _weights(self, params: Weights, buffers: Weights) -> dict[str, Any]:
        """All in one dict, once they are seen to be the program's."""
        own = {name: buffers[name] for name in buffers.keys() - self._kept} if self._kept else buffers
        return self._program.weights(params, own) | {name: buffers[name] for name in self._kept}

    def _run_checked(
        self, params: Weights, buffers: Weights, feeds: Mapping[str, Any], key: Any, outcome: Any
    ) -> list[Any]:
        weights = self._weights(params, buffers)
        feeds, groups = self._checked(weights, feeds), (dict(params), dict(buffers))
        if not outcome or outcome[0] is not _NEEDS_KNOWN_CONDITIONS:
            admitted = _admitted(feeds, self._statics.needed)
            if not is_numeric(admitted):
                return self._run_in_stretches(weights, admitted, key, None)
        stop, values, alarms = outcome or self._first_stretch(*groups, admitted, key)
        if stop is _NEEDS_KNOWN_CONDITIONS:
            # What the user's own jit closes over is fixed anyway, whatever its size.
            most = MAX_STATIC_INPUT if is_readable((feeds, weights)) else math.inf
            admitted = _admitted(feeds, self._statics.wanted, most)
            stop, values, alarms = self._first_stretch(*groups, admitted, key)
        if stop is None:
            return _finished(values, alarms)
        raise_alarms(alarms)
        return self._run_in_stretches(
            weights, admitted | values, key, stop if isinstance(stop, Stop) else None
        )

    def _ready(self, feeds: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The inputs as `jit` takes them without narrowing any, or None if one needs a closer look."""
        for name, value in feeds.items():
            is_numpy, types = type(value) is np.ndarray, self._ready_types[name]
            if not (is_numpy or isinstance(value, jax.Array)) or not (types is None or value.dtype in types):
                return None
            if is_numpy and value.itemsize > 4:
                if value.dtype != np.int64:
                    return None
                feeds = {**feeds, name: narrowed(value, f"input {name!r}")}  # as tokenisers give them
        return feeds

    def _checked(self, weights: Weights, feeds: Mapping[str, Any]) -> dict[str, Any]:
        dtype = compute_type(weights, self._program)
        return {name: checked_input(name, value, self._types[name], dtype) for name, value in feeds.items()}

    def _scope(self, weights: Weights, values: Mapping[str, Any], key: Any, **settings: Any) -> Scope:
        """Start a call, with each weight and input in the type that the model computes with."""
        types = self._program.contents.weight_types
        context = replace(
            self._context,
            key=key,
            compute_type=compute_type(weights, self._program),
            doubtful_windows=[],
            alarms={},
            **settings,
        )
        used = {name: as_data(weights[name]) for name in self.graph.captures if name in weights}
        scope = Scope(used | unwrap_known(dict(values)), context)
        for name, declared in (types | self._types).items():
            if name in scope and declared.dtype in (np.int64, np.uint64):
                scope[name] = jax.tree.map(functools.partial(as_wide, dtype=declared.dtype), scope[name])
            elif declared.dtype == np.float64 and any(map(_is_float32, jax.tree.leaves(scope.get(name)))):
                context.warn_of_doubles(repr(name))
        return scope

    def _trace_first_stretch(
        self, params: Weights, buffers: Weights, feeds: Mapping[str, Any], key: Any
    ) -> Any:
        def stretch(feeds: dict[str, Any], weights: dict[str, Any], key: Any) -> Any:
            scope = self._scope(weights, feeds, key)
            stop, values = trace_stretch(self.graph, 0, scope, len(self.graph.nodes))
            if stop is None:
                return None, wrap_known(self._outputs(scope)), scope.context.alarms
            if self._has_traced_conditions(self.graph.nodes[stop.index], feeds):
                return _NEEDS_KNOWN_CONDITIONS, {}, {}
            return stop, values, scope.context.alarms

        weights = self._weights(params, buffers)
        arrays = {name: value for name, value in feeds.items() if isinstance(value, jax.Array)}
        traced = with_automatic_axes(stretch, {**feeds, **self._checked(weights, arrays)}, weights, key)
        self._watch.note_trace(feeds)
        return traced

    def _has_traced_conditions(self, node: Node, feeds: Mapping[str, Any]) -> bool:
        """Whether making small inputs static could get a stretch past this node."""
        wanted = self._statics.wanted
        nodes = (node, *(inner for graph in node.subgraphs.values() for inner in graph.walk()))
        asked = (name for n in nodes for name in n.inputs_for(n.operator.static + n.operator.best_known))
        traced = jax.tree.leaves([feeds[name] for name in wanted & feeds.keys()])
        return bool(traced) and not wanted.isdisjoint(asked)

    def _run_in_stretches(
        self, weights: Weights, values: Mapping[str, Any], key: Any, stop: Stop | None
    ) -> list[Any]:
        run = functools.partial(self._stager.run, Tail(self._tails))
        scope = self._scope(weights, values, key, run_stepwise=run)
        try:
            run(self.graph, scope, stop)
        except NotKnownError as error:
            computed = [name for name, value in scope.items() if value is not None and is_numeric(value)]
            advice = cut_advice(self._program, tuple(self._types), self._outputs_in_file, computed)
            raise type(error)(f"{error}{advice}") from error.__cause__
        outputs = self._outputs(scope)
        raise_alarms(scope.context.alarms or {})
        return list(map(_for_the_user, outputs))

    def _warn_of_doubles(self, where: str) -> None:
        self._program.warn_once(
            "doubles",
            f"the model computes in float64, first at {where}, but runs in float32 here and may lose digits "
            "that it needs. Load and run it under `with jax.enable_x64():`",
        )

    def _outputs(self, scope: Scope) -> list[Any]:
        def convert(name: str, leaf: Any) -> Any:
            is_number = isinstance(leaf, jax.Array) or (on_host(leaf) and not is_text(leaf))
            return as_result(leaf, f"output {name!r}", scope.context.alarm) if is_number else leaf

        return [jax.tree.map(functools.partial(convert, name), scope[name]) for name in self.graph.outputs]


def _finished(outputs: list[Any], alarms: dict[str, Any]) -> list[Any]:
    raise_alarms(alarms)
    return [y if isinstance(y, jax.Array) else _for_the_user(y) for y in outputs]


def _for_the_user(output: Any) -> Any:
    """Strings are copied, or an edit would reach the model's own constants."""
    return unstacked(jax.tree.map(lambda leaf: leaf.copy() if is_text(leaf) else leaf, unwrap_known(output)))


def _fed_type(program: Program, name: str) -> ValueType:
    contents = program.contents
    return contents.input_types.get(name) or contents.weight_types.get(name) or ValueType()


def _types_that_jit_takes(declared: ValueType) -> Set[np.dtype] | None:
    """The types of array that need no look at their values. None stands for any."""
    if declared.containers:
        return set()
    if declared.dtype is None:
        return None
    with jax.enable_x64(False):
        narrow = canonical(declared.dtype) if declared.dtype.kind in "iuf" else declared.dtype
    return {declared.dtype, narrow}


def _admitted(feeds: Mapping[str, Any], static: Set[str], most: float = MAX_STATIC_INPUT) -> dict[str, Any]:
    """Make static inputs static arguments, and bring the others into JAX."""

    def admit(name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer) or not is_numeric(value):
            return value
        if name in static and value.size <= most:
            return Known(np.asarray(value))
        return as_data(value, f"input {name!r}")

    return {name: jax.tree.map(functools.partial(admit, name), value) for name, value in feeds.items()}


def _is_float32(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype == jnp.float32
