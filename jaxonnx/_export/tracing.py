"""Tracing the user's function with the recorder on, and saying what to change if that fails."""

import re
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxonnx._core import OPERAND_ERRORS, RECORDER, UnsupportedError, canonical, listing, located
from jaxonnx._export.closures import is_a, on_copies
from jaxonnx._export.inlining import record_model
from jaxonnx._export.operators import record_operator
from jaxonnx._export.sampling import points_by_affine_grid, read_by_grid_sample
from jaxonnx._export.weights import TRAINING_REMEDY, Weights

# By what JAX's own message holds.
_ADVICE = {
    "_DimExpr": "A free size is no number: write `x.shape[0]` for `len(x)`, and loop with lax.scan",
    "floordiv(": "JAX cannot compare rounded sizes: give the free axis as a multiple, like '32*h'",
}


class _Recorder:
    """What lower layers call in place of their own work while `RECORDER` is set."""

    operator_call = staticmethod(record_operator)
    model_call = staticmethod(record_model)
    interpolate = staticmethod(read_by_grid_sample)
    affine_points = staticmethod(points_by_affine_grid)


def trace(function: Callable[..., Any], types: tuple[Any, ...], weights: Weights) -> tuple[Any, Any]:
    """The function's jaxpr, and the pytree of its results' types.

    A layer that is set to training is only refused if it acts so, as its call may override the setting.
    """
    layers = weights.in_training
    _refuse([path for path, layer in layers.items() if is_a(layer, "equinox.nn", "BatchNorm")])

    def traced(*arguments: Any) -> Any:
        copies: dict[int, Any] = {}
        own = on_copies(function, copies)
        statistics = [(v, v.get_value()) for module in copies.values() for v in _running_statistics(module)]
        results = own(*arguments)
        if any(variable.get_value() is not before for variable, before in statistics):
            _refuse(
                [path for path, layer in layers.items() if getattr(layer, "use_running_average", 1) is False]
            )
        return results

    narrowed = jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, canonical(t.dtype)), types)
    try:
        with RECORDER(_Recorder):
            return jax.make_jaxpr(traced, return_shape=True)(*narrowed)
    except Exception as error:
        text = str(error)
        if re.search(r"requires a key|no key|no `rngs`|Cannot mutate", text):
            _refuse(list(layers))
        if not isinstance(error, OPERAND_ERRORS):
            raise
        if advice := next((advice for sign, advice in _ADVICE.items() if sign in text), None):
            raise UnsupportedError(f"cannot export: {text.splitlines()[0].rstrip('.')}. {advice}") from error
        raise located(error, "cannot export") from error


def _running_statistics(module: Any) -> list[Any]:
    if not is_a(module, "flax.nnx", "Module"):
        return []
    return [x for _, x in sys.modules["flax.nnx"].iter_graph(module) if is_a(x, "flax.nnx", "BatchStat")]


def _refuse(in_training: list[str]) -> None:
    if in_training:
        raise UnsupportedError(f"a module is in training mode, at {listing(in_training)}. {TRAINING_REMEDY}")
