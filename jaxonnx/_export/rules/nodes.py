"""Tools for the rules that are JAX code, such as ONNX nodes as JAX functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxonnx._core import Array, surely
from jaxonnx._export.recorded import Call, recorded
from jaxonnx._export.translating import Translator, rule
from jaxonnx._export.views import View, dense, view


@rule(recorded.name, folds=False, on="both")
def _recorded(translator: Translator, *operands: View, out: Any, call: Call) -> Sequence[View]:
    return call.emit(translator, *operands)


def emitted(emit: Callable[..., View], *operands: Any, shape: Sequence[Any], dtype: Any) -> Array:
    """The array that `emit(translator, *views)` gives."""
    return Call(lambda *given: [emit(*given)], [jax.ShapeDtypeStruct(tuple(shape), dtype)])(*operands)[0]


def node(op_type: str, *operands: Any, shape: Sequence[Any], **attributes: Any) -> Array:
    """One node, whose result has the first operand's type."""
    dtype = operands[0].dtype

    def emit(translator: Translator, *views: View) -> View:
        builder = translator.builder
        inputs = [dense(builder, x) for x in views]
        return view(builder.node(op_type, inputs, dtype, tuple(shape), **attributes))

    return emitted(emit, *operands, shape=shape, dtype=dtype)


def merged(x: Array, first: int, last: int) -> Array:
    """`x` with its axes from `first` up to `last` as one. Unlike `lax.collapse`, it takes empty arrays."""
    return lax.reshape(x, (*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))


def may_be_empty(*sizes: Any) -> bool:
    return not surely(lambda: all(size >= 1 for size in sizes))
