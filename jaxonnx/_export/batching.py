"""`vmap` over a recorded operator: still one node where ONNX can take another axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Known, Operator
from jaxonnx._export.graph import words

ELEMENTWISE = words("""
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow
    PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan
    Tanh ThresholdedRelu Where Xor
""")
_ALONG_AN_AXIS = words("Softmax LogSoftmax Hardmax LayerNormalization RMSNormalization LpNormalization TopK")
# How many of the first inputs have a batch axis, for operators that treat each item by itself.
_ITEM_INPUTS = {"GridSample": 2} | dict.fromkeys(
    words("""
        AffineGrid AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace
        GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN
        MaxPool QLinearConv SpaceToDepth
    """),
    1,
)
_PLAIN_IN_JAX = ("Reduce", "Arg", "Gemm", "MatMul", "Einsum", "Pad", "Clip", "PRelu", "Gather", "CumSum")


class Invocation(NamedTuple):
    """A call of an operator. `static` has its known inputs, and None at the `places` of the traced ones."""

    operator: Operator
    static: Sequence[Known | None]
    places: Sequence[int]
    attributes: dict[str, Any]
    weak: set[int]  # the places of Python numbers
    types: Sequence[Any]

    def inputs(self, operands: Sequence[Any]) -> list[Any]:
        return list((dict(enumerate(self.static)) | dict(zip(self.places, operands))).values())


def batched(
    call: Invocation,
    again: Callable[..., Any],
    run: Callable[..., Any],
    operands: Sequence[Array],
    mapped: Sequence[bool],
) -> Sequence[Array] | None:
    """`again(inputs, **attributes)` records the operator anew, and `run(*operands)` is its JAX definition."""
    op_type, attributes = call.operator.op_type, call.attributes
    size = next(x.shape[0] for x, own in zip(operands, mapped) if own)
    only_first = mapped[0] and not any(mapped[1:])
    if op_type in ELEMENTWISE and (only_first or op_type not in ("Clip", "PRelu")):
        rank = len(call.types[0].shape) + 1
        return again(
            call.inputs(
                [
                    jnp.expand_dims(x, range(1, rank + 1 - x.ndim)) if own else x
                    for x, own in zip(operands, mapped)
                ]
            )
        )
    if op_type in _ALONG_AN_AXIS and only_first:
        axis = attributes.get("axis", -1)
        return again(call.inputs(operands), axis=axis + (axis >= 0))
    count = _ITEM_INPUTS.get(op_type, 0)
    if count and not any(mapped[count:]) and len(call.types) == 1 and not attributes.get("training_mode"):
        items = (
            x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in zip(operands[:count], mapped)
        )
        inputs = call.inputs([*(lax.collapse(x, 0, 2) for x in items), *operands[count:]])
        if op_type == "AffineGrid":
            inputs[1] = Known(np.array([inputs[0].shape[0], *inputs[1].array.tolist()[1:]]))
        return [again(inputs)[0].reshape(size, *call.types[0].shape)]
    if op_type == "Resize" and only_first and (resized := _resized(call, again, operands)):
        return resized
    if call.operator.folds or op_type.startswith(_PLAIN_IN_JAX):
        return jax.vmap(run, [0 if own else None for own in mapped])(*operands)
    return None


def _resized(call: Invocation, again: Callable[..., Any], operands: Sequence[Array]) -> list[Array] | None:
    """Runtimes resize only some ranks, so the mapped axis joins the first, unless that is resized."""
    (x, *others), shape = call.inputs(operands), call.types[0].shape
    roi, scales, sizes = (
        None if v is None else getattr(v, "array", v) for v in [*others, None, None, None][:3]
    )
    is_usual = roi is None and not call.attributes.keys() & {"axes", "keep_aspect_ratio_policy"}
    if not is_usual or x.shape[1] != shape[0] or (scales is not None and scales.size and scales[0] != 1):
        return None
    merged = lax.collapse(x, 0, 2)
    if sizes is not None and sizes.size:
        others[2] = Known(np.array([merged.shape[0], *shape[1:]]))
    return [again([merged, *others])[0].reshape(x.shape[0], *shape)]
