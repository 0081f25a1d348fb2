"""One way to run a program: given these values, compute those."""

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.files import ValueType
from jaxonnx._convert.graph import Graph, Node, find_statics, in_file, static_inputs
from jaxonnx._convert.passes import Mode, Settings, rewritten
from jaxonnx._convert.program import HALF_TYPES, Program, cut_advice, require_precise_tables
from jaxonnx._convert.run.eager import EagerNodes, find_selections
from jaxonnx._convert.run.inputs import checked_input, types_that_jit_takes
from jaxonnx._convert.run.keys import fresh_seed, may_draw
from jaxonnx._convert.run.precision import compute_type, in_float64
from jaxonnx._convert.run.recompiling import ShapeWatch
from jaxonnx._convert.run.scope import Context, Scope
from jaxonnx._convert.run.segments import (
    Outcome,
    Segments,
    Stop,
    in_own_width,
    is_numeric,
    raise_deferred,
    trace_segment,
    wrap_known,
)
from jaxonnx._convert.run.stack import unstacked
from jaxonnx._convert.run.stored_programs import jit_with_cache
from jaxonnx._convert.run.wide_integers import as_output, as_wide
from jaxonnx._core import (
    InvalidError,
    Known,
    NotKnownError,
    as_data,
    did_you_mean,
    is_readable,
    is_symbolic,
    is_text,
    listing,
    located,
    narrowed,
    unwrap_known,
    with_automatic_axes,
)

# An input larger than this is data even if a shape depends on it. What is needed of it is then fetched.
MAX_STATIC_INPUT = 64
_MAX_PLANS = 64  # for each model; each holds its compiled programs
# The first segment would go further if the inputs that lead to conditions were static.
_NEEDS_FLAGS = Stop(-1)

Weights = Mapping[str, Any]


def plan_for(
    program: Program, params: Weights, buffers: Weights, feeds: Weights, outputs: tuple[str, ...], mode: Mode
) -> "Plan":
    """The plan for a call. Only `remat` and quantised and float64 files make it look at the arguments."""
    contents = program.contents
    if (contents.is_quantised or program.remat) and not has_tracers((params, feeds)):
        mode = mode._replace(may_be_differentiated=False)
    if contents.has_doubles and not jax.enable_x64.value:
        # What follows from fixed shapes alone is computed on the host, which has float64 anyway.
        is_needed = contents.has_double_data or is_symbolic(
            *(getattr(x, "shape", ()) for x in feeds.values())
        )
        if is_needed and compute_type(program.weights(params, buffers), program) is None:
            mode = mode._replace(in_float64=True)
    return _plan_in_mode(program, tuple(feeds), outputs, mode)


def _plan_in_mode(program: Program, fed: tuple[str, ...], outputs: tuple[str, ...], mode: Mode) -> "Plan":
    plans, key = program.plans, (frozenset(fed), outputs, mode)
    plans[key] = plan = plans.pop(key, None) or Plan(program, fed, outputs, mode)  # now the latest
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


def file_graph(
    program: Program, fed: tuple[str, ...], outputs: tuple[str, ...], mode: Mode
) -> tuple[Graph, Settings]:
    """The part of the file that computes `outputs` from `fed`, and what the passes need to rewrite it."""
    contents = program.contents
    require_values(program, (*map(in_file, fed), *outputs))  # a pass may read an input of its own
    graph = contents.graph.between(fed, outputs)
    constants: dict[str, Any] = {name: x for name, x in contents.constants.items() if name not in fed}
    absent = [name for name in graph.captures if name not in constants and name not in contents.weight_types]
    constants |= {name: None for name in absent if contents.input_types[name].containers[:1] == ("optional",)}
    if missing := [f"{name!r}: {contents.input_types[name]}" for name in absent if name not in constants]:
        raise InvalidError(f"missing input {', '.join(missing)}")
    return graph, Settings(program, mode, constants)


def has_tracers(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class Plan:
    """A pruned and rewritten graph, with its compiled forms.

    Attributes:
        updated: In training, the buffers whose new values follow the outputs.
        statics: The values that are best known on the host.
        split: What the weight cache has found out about it.
    """

    def __init__(self, program: Program, fed: tuple[str, ...], outputs: tuple[str, ...], mode: Mode) -> None:
        contents, self.program, self.mode, self._outputs_in_file = program.contents, program, mode, outputs
        graph, settings = file_graph(program, fed, outputs, mode)
        self.graph = graph = rewritten(graph, settings)
        self.updated = tuple(map(in_file, graph.outputs[len(outputs) :]))
        self._types = {
            n: contents.input_types.get(n) or contents.weight_types.get(n) or ValueType() for n in fed
        }
        # Only a scalar or a list can be a static argument; an image that decides a shape is still data.
        direct = {name for node in graph.all_nodes for name in node.inputs_for(node.operator.static)}
        small = {name: t for name, t in self._types.items() if name in direct or len(t.shape or ()) <= 1}
        self.statics = find_statics(graph, [*settings.constants, *small])
        self._shapes, self._flags = static_inputs(graph, settings.constants, small)
        random = (node for node in contents.graph.all_nodes if "key" in node.operator.keywords)
        readers = Counter(name for node in graph.all_nodes for name in node.inputs)
        self.context = Context(
            settings.constants,
            weight_names=contents.weight_types.keys(),
            producers=graph.producers,
            wanted=self.statics.wanted,
            much_read={name for name, count in readers.items() if count >= 3},
            streams={node.outputs[0]: index for index, node in enumerate(random)},
            max_loop_iterations=program.max_loop_iterations,
            compute_type=mode.compute_type,
        )
        self._draws = any(may_draw(node, settings.constants) for node in graph.all_nodes)
        self._ready_types = {
            name: () if name in self._shapes or mode.in_float64 else types_that_jit_takes(type_)
            for name, type_ in self._types.items()
        }
        self._first_segment = self.jit(self._trace_first_segment, "first segment")
        self._segments = Segments(self.context, mode.in_float64, self.jit)
        self._watch = ShapeWatch(self._types, functools.partial(program.warn_once, "shapes"))
        self.split: Any = None
        self._cached: frozenset[str] = frozenset()  # values that come with the buffers, and are no weights

    def jit(self, function: Callable[..., Any], *purpose: Any) -> Callable[..., Any]:
        """Compile a part of this plan, through any cache of the model. `purpose` tells the parts apart."""
        identity = (sorted(self._types), self._outputs_in_file, self.mode, purpose)
        return jit_with_cache(function, self.program.cache, lambda: (self.program.identity, identity))

    def key_for_plain_call(self, weights: Any, feeds: Weights) -> Any:
        """What a call without a key draws from. Under a transformation that would be the same every time."""
        return fresh_seed() if self._draws and not has_tracers((weights, feeds, _probe())) else None

    def given(self, graph: Graph, cached: frozenset[str]) -> "Plan":
        """The plan for `graph`, which is this one's without the nodes that compute `cached`."""
        rest = copy.copy(self)
        rest.graph, rest._cached = graph, cached
        rest._first_segment = self.jit(rest._trace_first_segment, "first segment", sorted(cached))
        return rest

    def run(self, params: Weights, buffers: Weights, feeds: Weights, key: Any = None) -> list[Any]:
        """How far the first segment gets follows from the call's signature, and `jit` keeps it by that."""
        self._watch.calls += 1
        try:
            if self.mode.in_float64:
                with jax.enable_x64(True):
                    return self._run_checked(params, buffers, feeds, key, None)
            outcome = None
            # The first segment checks its arguments while it is traced, so a warm call need not.
            if type(params) is type(buffers) is dict and (ready := self._ready(feeds)) is not None:
                outcome = self._first_segment(params, buffers, ready, key)
                if outcome[0] is None:
                    return _finished(*outcome[1:])
            return self.in_type_of(params, buffers)._run_checked(params, buffers, feeds, key, outcome)
        except jax.errors.JaxRuntimeError as error:
            raise located(error, "XLA could not compile or run the model") from error
        except (TypeError, ValueError):
            self.weights(params, buffers)  # names what `jit` could not take as an argument
            raise

    def weights(self, params: Weights, buffers: Weights) -> dict[str, Any]:
        """All in one dict, once they are seen to be the program's. No gradient reaches a buffer."""
        own = {name: buffers[name] for name in buffers.keys() - self._cached} if self._cached else buffers
        weights = self.program.weights(params, own) | {name: buffers[name] for name in self._cached}
        traced = {name: x for name, x in own.items() if isinstance(x, jax.core.Tracer) and x is weights[name]}
        return weights | jax.lax.stop_gradient(traced)

    def in_type_of(self, params: Weights, buffers: Weights) -> "Plan":
        """This plan, or the one for the float type that the user has cast the weights to."""
        if self.mode.in_float64 or self._cached:
            return self
        weights = self.program.weights(params, buffers)
        if (dtype := compute_type(weights, self.program)) in HALF_TYPES:
            require_precise_tables(self.program, weights)
        if str(dtype) == str(self.mode.compute_type):
            return self
        mode = self.mode._replace(compute_type=dtype)
        return _plan_in_mode(self.program, tuple(self._types), self._outputs_in_file, mode)

    def scope(self, weights: Weights, values: Weights, key: Any, **settings: Any) -> Scope:
        """Start a call, with each weight and input in the type that the model computes with."""
        contents = self.program.contents
        context = replace(self.context, key=key, deferred_errors={}, **settings)
        used = {name: as_data(weights[name]) for name in self.graph.captures if name in weights}
        scope = Scope(used | unwrap_known(dict(values)), context)
        has_float64 = jax.enable_x64.value and self.mode.compute_type is None
        for name, declared in (contents.weight_types | self._types).items():
            if name in scope and declared.dtype in (np.int64, np.uint64):
                scope[name] = jax.tree.map(functools.partial(_as_declared, declared.dtype), scope[name])
            elif name in scope and declared.dtype == np.float64 and has_float64:
                stored = None if name in self._types else contents.doubles.get(name)
                scope[name] = jax.tree.map(functools.partial(in_float64, in_file=stored), scope[name])
        return scope

    def _run_checked(
        self, params: Weights, buffers: Weights, feeds: Weights, key: Any, outcome: Outcome | None
    ) -> list[Any]:
        weights, feeds = self.weights(params, buffers), self._checked(feeds)
        first_segment = functools.partial(self._first_segment, dict(params), dict(buffers))
        admitted = _admitted(feeds, self._shapes)
        if not is_numeric(admitted):
            return self._run_in_segments(weights, admitted, key, None)
        stop, values, errors = outcome or first_segment(admitted, key)
        if stop and not is_readable((feeds, weights, _probe())):
            # What the user's own jit closes over is fixed anyway, whatever its size.
            admitted = _admitted(feeds, self.statics.wanted, math.inf)
            stop, values, errors = first_segment(admitted, key)
        elif stop == _NEEDS_FLAGS:
            admitted = _admitted(feeds, self._flags)
            stop, values, errors = first_segment(admitted, key)
        if stop is None:
            return _finished(values, errors)
        raise_deferred(errors)
        return self._run_in_segments(weights, admitted | values, key, None if stop == _NEEDS_FLAGS else stop)

    def _ready(self, feeds: Weights) -> Weights | None:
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

    def _checked(self, feeds: Weights) -> dict[str, Any]:
        return {
            name: checked_input(name, x, self._types[name], self.mode.compute_type)
            for name, x in feeds.items()
        }

    def _trace_first_segment(self, params: Weights, buffers: Weights, feeds: Weights, key: Any) -> Outcome:
        plan = self.in_type_of(params, buffers)
        arrays = {name: x for name, x in feeds.items() if isinstance(x, jax.Array)}
        segment = in_own_width(plan._first_nodes, self.mode.in_float64)
        outcome = with_automatic_axes(
            segment, {**feeds, **plan._checked(arrays)}, plan.weights(params, buffers), key
        )
        self._watch.note_trace(feeds)
        return outcome

    def _first_nodes(self, feeds: Weights, weights: Weights, key: Any) -> Outcome:
        scope = self.scope(weights, feeds, key)
        stop, values, errors = trace_segment(self.graph, range(len(self.graph.nodes)), scope)
        if stop is None:
            return None, wrap_known(self._outputs(scope)), errors
        if self._waits_for_flags(self.graph.nodes[stop.index], feeds):
            return _NEEDS_FLAGS, {}, {}
        return stop, values, errors

    def _waits_for_flags(self, node: Node, feeds: Weights) -> bool:
        """Whether making small inputs static could get a segment past this node."""
        nodes = (node, *(inner for graph in node.subgraphs.values() for inner in graph.all_nodes))
        asked = (name for n in nodes for name in n.inputs_for(n.operator.static + n.operator.best_known))
        traced = jax.tree.leaves([feeds[name] for name in self._flags])
        return bool(traced) and not self.statics.wanted.isdisjoint(asked)

    @functools.cached_property
    def _selections(self) -> frozenset[Node]:
        return find_selections(self.graph)

    def _run_in_segments(self, weights: Weights, values: Weights, key: Any, stop: Stop | None) -> list[Any]:
        run = functools.partial(self._segments.run, EagerNodes(self._selections))
        scope = self.scope(weights, values, key, run_in_segments=run)
        if not isinstance(found := run(self.graph, scope, stop), list):
            computed = [name for name, value in scope.items() if value is not None and is_numeric(value)]
            raise NotKnownError(
                found.reason + cut_advice(self.program, tuple(self._types), self._outputs_in_file, computed)
            )
        return _finished(self._outputs(scope), scope.context.deferred_errors or {})

    def _outputs(self, scope: Scope) -> list[Any]:
        with jax.enable_x64(jax.enable_x64.value and not self.mode.in_float64):
            return [as_output(name, scope) for name in self.graph.outputs]


def _probe() -> jax.Array:
    """A tracer inside any `jit`, even one that closes over all its data."""
    return jax.device_put(np.int32(0))


def _as_declared(dtype: np.dtype, value: Any) -> Any:
    is_narrow = isinstance(value, jax.Array) and value.itemsize == 4 and value.dtype.kind == dtype.kind
    return value.astype(dtype) if is_narrow and jax.enable_x64.value else as_wide(value, dtype)


def _finished(outputs: list[Any], errors: dict[str, Any]) -> list[Any]:
    raise_deferred(errors)
    return [y if isinstance(y, jax.Array) else _for_the_user(y) for y in outputs]


def _for_the_user(output: Any) -> Any:
    """Strings are copied, or an edit would reach the model's own constants."""
    return unstacked(jax.tree.map(lambda leaf: leaf.copy() if is_text(leaf) else leaf, unwrap_known(output)))


def _admitted(feeds: Weights, static: Set[str], most: float = MAX_STATIC_INPUT) -> dict[str, Any]:
    """Make static inputs static arguments, and bring the others into JAX."""

    def admit(name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer) or not is_numeric(value):
            return value
        if name in static and value.size <= most:
            return Known(np.asarray(value))
        return as_data(value, f"input {name!r}")

    return {name: jax.tree.map(functools.partial(admit, name), value) for name, value in feeds.items()}
