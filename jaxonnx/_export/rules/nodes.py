"""ONNX nodes as JAX functions, for the rules that are JAX code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxonnx._core import Array
from jaxonnx._export.building import kernel_type
from jaxonnx._export.recorded import Call, recorded
from jaxonnx._export.translating import Translator, rule
from jaxonnx._export.views import View, dense, view


@rule(recorded.name, folds=False)
def _recorded(translator: Translator, *operands: View, out: Any, call: Call) -> Sequence[View]:
    return call.emit(translator, *operands)


def emitted(emit: Callable[..., View], *operands: Any, shape: Sequence[Any], dtype: Any) -> Array:
    """The array that `emit(translator, *views)` gives."""
    return Call(lambda *given: [emit(*given)], [jax.ShapeDtypeStruct(tuple(shape), dtype)])(*operands)[0]


def node(op_type: str, *operands: Any, shape: Sequence[Any], **attributes: Any) -> Array:
    """One node, whose result has the first operand's type. Operands of other types are indices."""
    dtype = operands[0].dtype
    wide = kernel_type(op_type, dtype)

    def emit(translator: Translator, *views: View) -> View:
        builder = translator.builder
        inputs = [builder.cast(dense(builder, x), wide if x.dtype == dtype else np.int64) for x in views]
        return view(builder.cast(builder.node(op_type, inputs, wide, tuple(shape), **attributes), dtype))

    return emitted(emit, *operands, shape=shape, dtype=dtype)
