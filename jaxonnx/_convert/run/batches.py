"""Noticing a BatchNormalization that would take each example for a whole batch."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxonnx._convert.run.plan import Plan
from jaxonnx._core import InvalidError

_ADVICE = (
    "so BatchNormalization would normalise each example by itself. To pool the examples, give `vmap` and "
    "this call the same `axis_name`. Or pass `batch_statistics`: False for the running statistics, True for "
    "each example's own"
)


def require_pooled_batch(plan: Plan, feeds: Mapping[str, Any]) -> None:
    if not any("TrainingBatchNormalization" in op_type for op_type in plan.graph.op_types):
        return
    types = plan.program.contents.input_types
    images = {name: x for name, x in feeds.items() if len(types[name].shape or getattr(x, "shape", ())) > 1}
    if images and all((types[name].shape or ())[:1] == (1,) for name in images):
        raise InvalidError(f"the file's batch is fixed at 1, {_ADVICE}")
    if images and all(getattr(x, "shape", ())[:1] == (1,) for x in images.values()):
        _refuse_vmap(jax.lax.stop_gradient([x for x in images.values() if isinstance(x, jax.core.Tracer)]))


@jax.custom_batching.custom_vmap
def _refuse_vmap(inputs: list[jax.Array]) -> list[jax.Array]:
    return inputs


@_refuse_vmap.def_vmap
def _refuse(*_: Any) -> Any:
    raise InvalidError(f"under `vmap` the batch is 1, {_ADVICE}")
