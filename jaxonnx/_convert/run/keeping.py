"""Running a model on its own weights, and keeping what depends on them alone. Only a CPU does so."""

import operator
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxonnx._convert.run.plan import Plan, Weights


class _Kept(NamedTuple):
    """The results, and all that they follow from. JAX's arrays cannot change, so their identity is enough."""

    settings: tuple[Any, ...]
    weights: list[Any]
    rest: Plan
    results: dict[str, jax.Array]


_KEPT = weakref.WeakKeyDictionary[Any, _Kept]()  # for each model's latest plan, as long as the model lives


def run_keeping(
    owner: Any, plan: Plan, params: Weights, buffers: Weights, feeds: Mapping[str, Any], key: Any
) -> list[Any]:
    """`plan.run`, with the work on the weights done once for `owner`."""
    if plan.has_no_work_ahead or _has_tracers((feeds, key)) or not type(params) is type(buffers) is dict:
        return plan.run(params, buffers, feeds, key)
    weights = [*params, *buffers, *params.values(), *buffers.values()]
    settings = (plan, jax.enable_x64.value, jax.default_matmul_precision.value, len(weights))
    kept = _KEPT.get(owner)
    if not kept or kept.settings != settings or not all(map(operator.is_, kept.weights, weights)):
        _KEPT.pop(owner, None)
        if not all(map(_is_on_one_cpu, (*params.values(), *buffers.values()))):
            return plan.run(params, buffers, feeds, key)
        kept = _Kept(settings, weights, *plan.work_ahead(params, buffers))
        if not _has_tracers(kept.results):  # as they are inside a `jit` that closes over everything
            _KEPT[owner] = kept
    return kept.rest.run(params, {**buffers, **kept.results}, feeds, key)


def _has_tracers(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_on_one_cpu(weight: Any) -> bool:
    is_concrete = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer)
    return is_concrete and [device.platform for device in weight.sharding.device_set] == ["cpu"]
