"""Finding where a NaN or an infinity begins, by running one node at a time.

Each tensor that is not finite is blamed on the node where that began. Only blame that reaches an output, or
the gradient of a parameter or an input, is reported. So what a model makes and then discards is no fault.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxonnx._convert.graph import Graph, GraphBreak, Node, in_file
from jaxonnx._convert.passes import Mode
from jaxonnx._convert.program import Program
from jaxonnx._convert.run import Plan, Scope, as_output, checked_input, evaluate, plan_for, raise_deferred
from jaxonnx._core import InvalidError, NotKnownError, as_data, is_float, is_readable, known
from jaxonnx._inspect.gradients import Tensors, loss_value

Phase = Literal["forward", "backward"]
_TESTS_FOR_NAN = ("IsNaN", "IsInf", "Equal")


@dataclass(frozen=True)
class NonFinite:
    """Where values or gradients stop being finite.

    Attributes:
        node: The node's name, or that of its result if it has none. None stands for the loss.
        tensor: Going forward, the node's result. Going backward, the input whose gradient it spoils.
    """

    node: str | None
    tensor: str
    phase: Phase
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


class _Blame(NamedTuple):
    is_infinity: bool  # and no NaN, so it sorts last
    time: int
    found: NonFinite | None  # None for an input or a weight, whose first reader takes the blame


def first_non_finite(
    program: Program,
    params: Tensors,
    buffers: Tensors,
    feeds: Tensors,
    loss: Callable[[Any], Any] | None,
    key: Any,
) -> NonFinite | None:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, buffers, feeds, key))):
        raise InvalidError("find_nan reads every value, so call it outside jit, grad and vmap")
    program, outputs = program.without_remat, program.contents.graph.outputs
    plan = plan_for(program, params, buffers, feeds, outputs, Mode())
    if loss is not None:  # nothing is being traced yet, so the plan may lack the nodes for gradients
        plan = Plan(program, tuple(feeds), outputs, plan.mode._replace(may_be_differentiated=True))
    plan = plan.in_type_of(params, buffers)
    key = plan.key_for_plain_call(params, feeds) if key is None else key
    types = program.contents.input_types
    feeds = {name: checked_input(name, x, types[name], plan.mode.compute_type) for name, x in feeds.items()}
    with jax.enable_x64(jax.enable_x64.value or plan.mode.in_float64):
        floats = {name: as_data(x) for name, x in feeds.items() if _is_float(x)}
        search = _Search(plan, {**plan.context.constants, **buffers, **feeds, **params})

        def run(params: Tensors, floats: Tensors) -> list[Any]:
            weights = plan.weights(params, buffers)
            scope = plan.scope(weights, {**feeds, **floats}, key, run_in_segments=search.run)
            search.run(plan.graph, scope)
            raise_deferred(scope.context.deferred_errors or {})
            return [search.watched(as_output(name, scope), name, None, ()) for name in plan.graph.outputs]

        if loss is None:
            run(params, floats)
            return search.values.reaching(plan.graph.outputs)
        value, pull_back = jax.vjp(lambda *given: loss_value(loss, run(*given)), params, floats)
        if found := search.values.reaching(plan.graph.outputs):
            return found
        if not np.isfinite(value):
            return NonFinite(None, "loss", "forward", f"the loss is {value}, though no node is at fault")
        of_params, of_inputs = pull_back(np.ones((), value.dtype))
        return search.gradients.reaching(name for name, x in (of_params | of_inputs).items() if _faults(x)[1])


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and is_float(x.dtype)


def _faults(value: Any) -> tuple[int, int]:
    """How many elements are NaN, and how many are not finite."""
    nans = total = 0
    for leaf in jax.tree.leaves(value):
        array = known(leaf, "a tensor") if _is_float(leaf) and is_readable(leaf) else np.zeros(0)
        if count := array.size - np.count_nonzero(np.isfinite(array)):
            nans, total = nans + int(np.count_nonzero(np.isnan(array))), total + int(count)
    return nans, total


class _Trail:
    """The blame for each tensor, in one phase.

    Attributes:
        links: For a tensor at the border of a subgraph, those on the other side that it comes from.
        intended: The tensors with infinities that were stored or fed as masks.
    """

    def __init__(self, phase: Phase) -> None:
        self.phase, self._clock = phase, itertools.count()
        self.blames: dict[str, _Blame] = {}
        self.links: dict[str, list[str]] = defaultdict(list)
        self.intended: set[str] = set()

    def behind(self, names: Iterable[str]) -> list[str]:
        found = list(names)
        for name in found:
            found += [other for other in self.links.get(name, ()) if other not in found]
        return found

    def reaching(self, names: Iterable[str]) -> NonFinite | None:
        blames = (self.blames[name] for name in names if name in self.blames)
        return next((blame.found for blame in sorted(blames, key=lambda b: b[:2]) if blame.found), None)

    def note(self, name: str, value: Any, node: Node | None, causes: Iterable[str], step: Any) -> None:
        nans, total = _faults(value)
        if not total or (name in self.blames and not (nans and self.blames[name].is_infinity)):
            return
        sources = self.behind(causes)
        earlier = sorted((self.blames[x][:2], x) for x in sources if x in self.blames)
        stores_infinity = node and any(
            _faults(np.asarray(x))[1] for x in node.attributes.values() if _is_numbers(x)
        )
        if earlier and (blame := self.blames[earlier[0][1]]).found:
            self.blames[name] = blame._replace(is_infinity=not nans)
        elif not (earlier or nans) and (stores_infinity or self.intended.intersection(sources)):
            self.intended.add(name)
        else:
            tensor, what = in_file(name), f"{nans:,} NaN" if nans else f"{total:,} infinite"
            where = repr(tensor) if self.phase == "forward" else f"the gradient of {tensor!r}"
            text = f"{node or 'the loss'} gives {what} value{'s' * ((nans or total) > 1)} in {where}"
            text += f", at iteration {', '.join(str(int(i)) for i in step)}" if step else ""
            text += f". Its input {in_file(earlier[0][1])!r} is not finite to begin with" if earlier else ""
            found = NonFinite(node.label if node else None, tensor, self.phase, text)
            self.blames[name] = _Blame(not nans, next(self._clock), found)


def _is_numbers(attribute: Any) -> bool:
    return isinstance(attribute, float | np.ndarray)


class _Search:
    """Runs graphs eagerly, with their control flow in Python, and watches every value and gradient."""

    def __init__(self, plan: Plan, given: Mapping[str, Any]) -> None:
        self.values, self.gradients = _Trail("forward"), _Trail("backward")
        self._spoiled: set[str] = set()  # finite tensors that a NaN has decided, as through ArgMax
        program = plan.program
        for name, value in given.items():
            nans, total = _faults(value)
            may_mask = total and not nans and name not in program.param_names and _is_float(value)
            if may_mask and (name in plan.context.constants or not np.isposinf(np.asarray(value)).any()):
                self.values.intended.add(name)
            elif total:
                self.values.blames[name] = _Blame(not nans, -1, None)
        for node in plan.graph.all_nodes:
            for body in node.subgraphs.values():
                borders = [(body.inputs, (*node.inputs, *body.outputs)), (node.outputs, body.outputs)]
                for later, earlier in (pair for ends in borders for pair in itertools.product(*ends)):
                    if later and earlier:
                        self.values.links[later].append(earlier)
                        self.gradients.links[earlier].append(later)

    def run(self, graph: Graph, scope: Scope) -> list[Any] | GraphBreak:
        for node in graph.nodes:
            step = scope.context.step
            own = Scope({}, scope.context, scope)
            for name in (name for name in node.reads if name in scope):
                own[name] = self.watched(scope[name], name, node, step)
            if node.builtin_type == "If" and node.inputs[0] in own:
                own[node.inputs[0]] = known(own[node.inputs[0]], "the condition")
            if found := evaluate(node, own):
                raise NotKnownError(found.reason)
            for name in filter(None, node.outputs):
                scope[name] = own[name]
                self.values.note(name, own[name], node, (*node.reads, name), step)
                self._spread(name, own[name], node)
        return [scope[name] for name in graph.outputs]

    def _spread(self, name: str, value: Any, node: Node) -> None:
        """An integer or a boolean cannot show a NaN, so it and all that follows from it take the blame."""
        blames, reads = self.values.blames, self.values.behind(node.values_read)
        hides = hasattr(value, "dtype") and not _is_float(value) and node.builtin_type not in _TESTS_FOR_NAN
        hides &= not node.subgraphs
        causes = [x for x in reads if x in self._spoiled]
        causes += [x for x in node.values_read if hides and x in blames and not blames[x].is_infinity]
        if causes and name not in blames:
            cause = min(causes, key=lambda x: blames[x].time)
            text = f"{node} reads a NaN in {in_file(cause)!r}"
            found = blames[cause].found or NonFinite(node.label, in_file(name), "forward", text)
            blames[name] = blames[cause]._replace(found=found)
            self._spoiled.add(name)

    def watched(self, value: Any, name: str, reader: Node | None, step: Any) -> Any:
        """`value`, which shows the gradient that `reader` gives it. The loss reads the outputs."""
        causes = (*reader.outputs, *[name] * bool(reader.subgraphs)) if reader else ()
        note = functools.partial(self.gradients.note, name, node=reader, causes=causes, step=step)
        return jax.tree.map(lambda x: _watched(note, x) if isinstance(x, jax.core.Tracer) else x, value)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _watched(note: Callable[[Any], None], x: jax.Array) -> jax.Array:
    return x


def _show_gradient(note: Callable[[Any], None], _: None, gradient: jax.Array) -> tuple[jax.Array]:
    note(gradient)
    return (gradient,)


_watched.defvjp(lambda note, x: (x, None), _show_gradient)
