"""Products with half-precision weights. A CPU multiplies in float32, so the cast weights are cached."""

from collections.abc import Callable
from typing import Any

import jax

from jaxonnx._core import Array, Preparation, is_half, widened


def _widen(weights: Array, **_: Any) -> Array | None:
    return widened(weights) if is_half(weights) else None


def _run_widened(function: Callable[..., Any], x: Array, *rest: Any, **attributes: Any) -> Any:
    result = function(*(widened(a) if is_half(a) else a for a in (x, *rest)), **attributes)
    return jax.tree.map(lambda y: y.astype(x.dtype), result)


WIDENED_WEIGHTS = Preparation((1,), _widen, _run_widened)
