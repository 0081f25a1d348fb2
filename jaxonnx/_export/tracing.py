"""Tracing the user's function with the recorder on, and saying what to change if that fails."""

import contextlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import OPERAND_ERRORS, RECORDER, UnsupportedError, is_symbolic, listing, located
from jaxonnx._export.closures import is_a, on_copies
from jaxonnx._export.inlining import record_model
from jaxonnx._export.operators import record_operator
from jaxonnx._export.sampling import points_by_affine_grid, read_by_grid_sample
from jaxonnx._export.signature import constrained, narrowed
from jaxonnx._export.weights import TRAINING_REMEDY, Weights

# What to advise if JAX's message has this text.
_ADVICE = {
    "_DimExpr": "A free size is no number: write `x.shape[0]` for `len(x)`, and loop with lax.scan",
    "floordiv(": "JAX cannot compare rounded sizes: give the free axis as a multiple, like '32*h'",
}


class _Recorder:
    """What operators, models and the sampler call while `RECORDER` is set, instead of computing."""

    operator_call = staticmethod(record_operator)
    model_call = staticmethod(record_model)
    interpolate = staticmethod(read_by_grid_sample)
    affine_points = staticmethod(points_by_affine_grid)


def trace(function: Callable[..., Any], types: Any, weights: Weights) -> tuple[Any, Any, Any]:
    """The input types, with any constraints that padding needs; the jaxpr; and the results' types."""
    layers = weights.in_training
    _refuse([path for path, layer in layers.items() if is_a(layer, "equinox.nn", "BatchNorm")])
    constraints: list[str] = []
    while True:
        needed: list[str] = []
        try:
            return types, *_traced(function, types, weights, needed)
        except Exception as error:
            if more := [constraint for constraint in dict.fromkeys(needed) if constraint not in constraints]:
                types, constraints = constrained(types, more), constraints + more
                continue
            text = str(error)
            if re.search(r"requires a key|no key|no `rngs`|Cannot mutate", text):
                _refuse(list(layers))
            if not isinstance(error, OPERAND_ERRORS):
                raise
            if advice := next((advice for sign, advice in _ADVICE.items() if sign in text), None):
                first_line = text.splitlines()[0].rstrip(".")
                raise UnsupportedError(f"cannot export: {first_line}. {advice}") from error
            raise located(error, "cannot export") from error


def _constraints_for_padding(error: Exception) -> Iterator[str]:
    """If the error came from `jnp.pad`, what JAX must know to reflect or wrap the free axes of that call."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        call = frame.f_locals if frame.f_code is inspect.unwrap(jnp.pad).__code__ else {}
        if call.get("mode") not in ("reflect", "symmetric", "wrap") or is_symbolic(call["pad_width"]):
            continue
        shape = call["array"].shape
        for size, widths in zip(shape, np.broadcast_to(call["pad_width"], (len(shape), 2)).tolist()):
            for width in filter(None, widths) if is_symbolic(size) else ():
                yield f"{size} >= {width + 1}"
                if call["mode"] == "wrap":  # JAX does not draw these conclusions itself
                    yield from (f"mod({width}, {size}) == {width}", f"floordiv({width}, {size}) == 0")


def _traced(function: Any, types: Any, weights: Weights, needed: list[str]) -> tuple[Any, Any]:
    """The jaxpr and the results' types. If this fails, `needed` gets any constraints that would help.

    A layer that is set to training is refused only if it acts so, since a call may override that.
    """

    def run(*arguments: Any) -> Any:
        copies: dict[int, Any] = {}
        own = on_copies(function, copies)
        statistics = [(v, v.get_value()) for module in copies.values() for v in _running_statistics(module)]
        try:
            results = own(*arguments)
        except Exception as error:  # here, because JAX removes its own frames from what leaves the trace
            needed.extend(_constraints_for_padding(error))
            raise
        if any(variable.get_value() is not before for variable, before in statistics):
            layers = weights.in_training.items()
            _refuse([path for path, x in layers if getattr(x, "use_running_average", True) is False])
        return results

    with RECORDER(_Recorder), _keras_variables_unchanged(weights):
        arguments = jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, narrowed(t.dtype)), types)
        return jax.make_jaxpr(run, return_shape=True)(*arguments)


@contextlib.contextmanager
def _keras_variables_unchanged(weights: Weights) -> Iterator[None]:
    """In training mode Keras assigns to variables. Its stateless scope keeps tracers out of them."""
    with getattr(sys.modules.get("keras"), "StatelessScope", contextlib.nullcontext)() as scope:
        yield
    if new := [layer.name for layer in weights.unbuilt if layer.weights]:
        raise UnsupportedError(f"the Keras layer {new[0]!r} had no weights yet. Build and train it first")
    if scope and scope.state_mapping:
        raise UnsupportedError("a Keras layer changes its variables. Call it with `training=False`")


def _running_statistics(module: Any) -> list[Any]:
    if not is_a(module, "flax.nnx", "Module"):
        return []
    return [x for _, x in sys.modules["flax.nnx"].iter_graph(module) if is_a(x, "flax.nnx", "BatchStat")]


def _refuse(in_training: list[str]) -> None:
    if in_training:
        raise UnsupportedError(f"a module is in training mode, at {listing(in_training)}. {TRAINING_REMEDY}")
