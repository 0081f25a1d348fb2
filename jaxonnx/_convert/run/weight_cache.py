"""Running a model on its own weights, and keeping what depends on them alone. Only a CPU does so."""

import functools
import operator
import weakref
from typing import Any, NamedTuple

import jax

from jaxonnx._convert.run.interpreter import interpret
from jaxonnx._convert.run.plan import Plan, Weights, has_tracers
from jaxonnx._convert.run.weight_work import WeightsWork


class _SplitPlan:
    """A plan in two parts: the work on the weights, and the rest.

    Attributes:
        is_empty: The first part gives nothing worth keeping, so later calls need not ask.
    """

    def __init__(self, plan: Plan) -> None:
        types, constants = plan.program.contents.weight_types, plan.context.constants
        self._plan, self._work = plan, WeightsWork(plan.graph, types, constants.keys(), plan.statics.wanted)
        self.is_empty = plan.mode.in_float64 or not self._work.graph.outputs
        self._ahead = plan.jit(self._trace, "work on the weights")
        self._rest = functools.lru_cache(maxsize=2)(lambda kept: plan.given(self._work.rest(kept), kept))

    def work_ahead(self, params: Weights, buffers: Weights) -> tuple[Plan, dict[str, jax.Array]]:
        """Do the first part. Gives a plan for the rest, and what to add to its buffers."""
        plan, weights = self._plan, self._plan.weights(params, buffers)
        if plan.in_type_of(params, buffers) is not plan:  # each node then settles its operands' types
            return plan, {}
        read = {name: weights[name] for name in self._work.graph.captures if name in weights}
        # An empty program is not worth compiling, but reading a stored one is quicker than tracing.
        results = (
            self._ahead(read) if read and (plan.program.cache or jax.eval_shape(self._ahead, read)) else {}
        )
        self.is_empty = not results
        return self._rest(frozenset(results)) if results else plan, results

    def _trace(self, weights: Weights) -> dict[str, jax.Array]:
        scope = self._plan.scope(weights, {}, None)
        results = interpret(self._work.graph, scope)
        if scope.context.deferred_errors or not isinstance(results, list):
            return {}
        return self._work.worth_keeping(dict(zip(self._work.graph.outputs, results)))


class _Entry(NamedTuple):
    """The results, and all that they follow from. JAX's arrays cannot change, so their identity is enough."""

    settings: tuple[Any, ...]
    weights: list[Any]
    rest: Plan
    results: dict[str, jax.Array]


_CACHE = weakref.WeakKeyDictionary[Any, _Entry]()  # for each model's latest plan, as long as the model lives


def run_with_weight_cache(
    owner: Any, plan: Plan, params: Weights, buffers: Weights, feeds: Weights, key: Any
) -> list[Any]:
    """`plan.run`, with the work on the weights done once for `owner`."""
    split = plan.split = plan.split or _SplitPlan(plan)
    if split.is_empty or has_tracers((feeds, key)) or not type(params) is type(buffers) is dict:
        return plan.run(params, buffers, feeds, key)
    weights = [*params, *buffers, *params.values(), *buffers.values()]
    settings = (plan, jax.enable_x64.value, jax.default_matmul_precision.value, len(weights))
    entry = _CACHE.get(owner)
    if not entry or entry.settings != settings or not all(map(operator.is_, entry.weights, weights)):
        _CACHE.pop(owner, None)
        if not all(map(_is_on_one_cpu, (*params.values(), *buffers.values()))):
            return plan.run(params, buffers, feeds, key)
        entry = _Entry(settings, weights, *split.work_ahead(params, buffers))
        if not has_tracers(entry.results):  # as they are inside a `jit` that closes over everything
            _CACHE[owner] = entry
    return entry.rest.run(params, {**buffers, **entry.results}, feeds, key)


def _is_on_one_cpu(weight: Any) -> bool:
    is_concrete = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    return is_concrete and [device.platform for device in weight.sharding.device_set] == ["cpu"]
