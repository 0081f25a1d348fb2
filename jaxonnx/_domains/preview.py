"""FlexAttention, whose attributes are graphs."""

import functools
from collections.abc import Callable
from typing import Any

from jaxonnx._core import Array, as_data, describe, register, require
from jaxonnx._kernels import modified_attention

Modifier = Callable[..., list[Any]] | None


@register("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    softmax_precision: int | None = None,
    score_mod: Modifier = None,
    prob_mod: Modifier = None,
) -> Array:
    modifiers = (functools.partial(_modify, body) for body in (score_mod, prob_mod))
    return modified_attention(q, k, v, scale, softmax_precision, *modifiers)


def _modify(body: Modifier, x: Array) -> Array:
    results = [x] if body is None else body(x)
    found = f"a modifier that gives {', '.join(map(describe, results))}"
    require([result.shape for result in results] == [x.shape], found, describe(x))
    return as_data(results[0])
