"""A group of nodes under `jax.checkpoint`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxonnx._convert.graph import INTERNAL, GraphBreak
from jaxonnx._convert.run import Body, Scope, to_data, wrap_known
from jaxonnx._core import register, unwrap_known, varying_like


@register("Checkpoint", domain=INTERNAL, runs="graph", outputs=None)
def checkpoint(*, body: Body) -> tuple[Any, ...] | GraphBreak:
    """Known values stay known. A group that does not compile as one segment keeps its intermediates."""
    outer = body.outer

    def traced() -> tuple[Any, dict[str, Any]]:
        errors: dict[str, Any] = {}
        inner = Scope(body.captured, replace(outer.context, deferred_errors=errors), outer)
        results = Body(body.graph, inner)()
        return (results, {}) if isinstance(results, GraphBreak) else (wrap_known(results), errors)

    results, errors = (body(), {}) if outer.context.run_in_segments else _recomputed(traced)
    for message, flag in errors.items():
        outer.context.defer_error(message, flag)
    return results if isinstance(results, GraphBreak) else tuple(unwrap_known(results))


def _recomputed(function: Callable[[], Any]) -> Any:
    """On a CPU, XLA would merge the second computation with the first. It cannot reach into a branch."""
    marked = jax.jit(jax.checkpoint(function), inline=True)
    if jax.default_backend() != "cpu":
        return marked()

    def zeros(like: Any) -> Any:
        return varying_like(lax.broadcast(to_data(np.zeros((), like.dtype)), like.shape), like)

    types = marked.eval_shape()
    return lax.cond(lax.optimization_barrier(np.True_), marked, lambda: jax.tree.map(zeros, types))
