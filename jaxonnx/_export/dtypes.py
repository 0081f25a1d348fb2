"""Giving each node types that its schema allows and that ONNX Runtime has a kernel for.

Rules build nodes in JAX's types. Afterwards `widen` puts casts around a node where those change no result,
and refuses the node where no such cast exists.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, defs, helper

from jaxonnx._convert.graph import schema_of
from jaxonnx._core import is_float
from jaxonnx._export.building import Builder, cast_attributes
from jaxonnx._export.graph import Node, Tensor, running_order, words
from jaxonnx._export.opsets import later_opset

_FLOATS = "float16 float32 float64"
_COMMON = words(f"{_FLOATS} bool int8 int16 int32 int64 uint8 uint16 uint32 uint64")
# The types of data that ONNX Runtime takes on a CPU, where they are not the common ones.
_KERNELS = {
    op_type: words(types)
    for types, op_types in {
        "float16 float32": """
            Acos Acosh Asin Asinh Atan Atanh Attention AveragePool Celu Col2Im Conv ConvTranspose Cosh Det Elu
            Erf Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish Hardmax
            InstanceNormalization LRN LeakyRelu LpPool MaxRoiPool MaxUnpool Mean Mish PRelu
            RNN RotaryEmbedding Selu Sinh Softplus Softsign Tan ThresholdedRelu""",
        # Its ReduceProd of integers multiplies doubles, and saturates where JAX wraps.
        _FLOATS: "Gemm ReduceProd",
        # Its ReduceSum saturates too, so narrower integers are summed in int64 and wrap when cast back.
        f"{_FLOATS} int64": "ReduceSum",
        "float32": "MeanVarianceNormalization QLinearMatMul",
        "float16 float32 int32 int8 uint8": "DequantizeLinear QuantizeLinear Resize",
        "float16 float32 int64": "OneHot",
        f"{_FLOATS} int8 uint8": "DepthToSpace MaxPool SpaceToDepth",
        f"{_FLOATS} int8 int32": "Relu",
        f"{_FLOATS} int32 int64": """
            ArgMax ArgMin CumSum Einsum EyeLike Pow ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
            ReduceMean ReduceMin ReduceSumSquare TopK Trilu Where""",
        f"{_FLOATS} int32 int64 uint32 uint64": "CenterCropPad Clip CumProd MatMul Max Min Pad",
        "float32 float64 int32 int64 uint32 uint64": "ScatterElements ScatterND",
    }.items()
    for op_type in op_types.split()
}
# These only move elements about, so they give the same in any type that holds the values.
_MOVING = words("""
    CenterCropPad Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape
    ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where
""")
_CHOOSING = words("Clip Max MaxPool Min ReduceMax ReduceMin Relu TopK")  # likewise, by comparing
_WRAPPING = words("CumSum ReduceSum ScatterElements ScatterND")  # the same bits, signed or not
_TAKING_BFLOAT16 = words("Concat Gather Identity Reshape Shape Slice Split Transpose If Loop Scan")
_CASTS = words("BitCast Cast CastLike Pack Unpack")
# The type is part of what these compute.
_OF_FIXED_TYPE = _CASTS | words("""
    DequantizeLinear DequantizePacked DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear
""")
_TYPED_ATTRIBUTES = words("body then_branch dtype value")  # which would have to change with the type
_WIDER = tuple(map(np.dtype, ("int32", "uint32", "int64", "float32", "float64")))


def onnx_name(dtype: np.dtype) -> str:
    """A type as schemas write it."""
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def formal_at(formals: Sequence[Any], position: int) -> Any:
    """A schema's input or output at a position. The last one may stand for several."""
    return formals[min(position, len(formals) - 1)]


def has_kernel(op_type: str, dtype: np.dtype) -> bool:
    """Whether ONNX Runtime runs the operator on data of this type."""
    is_moved = dtype.name == "bfloat16" and op_type in _TAKING_BFLOAT16
    is_passed = dtype.name.startswith("float8") and op_type in ("Identity", "If", "Loop", "Scan")
    return is_moved or is_passed or op_type in _CASTS or dtype.name in _KERNELS.get(op_type, _COMMON)


def _only_picks(node: Node) -> bool:
    """Whether each element of the result is one of the operands'."""
    mode = node.attributes.get("mode", "nearest" if node.op_type == "Resize" else "linear")
    is_nearest = node.op_type in ("GridSample", "Resize") and mode == "nearest"
    return is_nearest or node.op_type in _MOVING | _CHOOSING


def _exact_types(node: Node, dtype: np.dtype, opset: int) -> Iterator[np.dtype]:
    """`dtype`, and then the types in which the node's result, once cast back, is the same."""
    yield dtype
    cast = schema_of("", "Cast", opset)
    is_fixed = node.op_type in _OF_FIXED_TYPE or node.attributes.keys() & _TYPED_ATTRIBUTES
    if is_fixed or not cast or onnx_name(dtype) not in cast.inputs[0].types:
        return
    if dtype == np.uint64 and node.op_type in _MOVING | _WRAPPING:
        yield np.dtype(np.int64)
    for wide in _WIDER if dtype.itemsize < 8 else ():
        if np.can_cast(dtype, wide) and (is_float(wide) == is_float(dtype) or _only_picks(node)):
            yield wide


def _typed(node: Node, schema: defs.OpSchema) -> Iterator[tuple[Any, Tensor]]:
    """The node's tensors whose types are known, each with its place in the schema."""
    for formals, tensors in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for position, x in enumerate(tensors):
            formal = formal_at(formals, position)
            is_tensor = any(name.startswith("tensor(") for name in formal.types)  # and not a sequence
            if x and is_tensor and x.dtype is not None and x.dtype != object:
                yield formal, x


def running_types(node: Node, opset: int) -> dict[tuple[str, Tensor], np.dtype | None]:
    """The type in which the node can take or give each tensor, or None. Keys are (type variable, tensor).

    An imported node need only fit its schema, as in the file that it came from.
    """
    schema, types = schema_of(node.domain, node.op_type, opset), {}
    for formal, x in _typed(node, schema) if schema and not node.domain else ():
        needs_kernel = "tensor(float)" in formal.types and not node.is_imported
        options = (t for t in _exact_types(node, x.dtype, opset) if onnx_name(t) in formal.types)
        found = next((t for t in options if not needs_kernel or has_kernel(node.op_type, t)), None)
        types[formal.type_str, x] = found
    return types


def can_run(node: Node, opset: int) -> bool:
    return all(dtype is not None for dtype in running_types(node, opset).values())


def widen(builder: Builder, outputs: Sequence[Tensor]) -> None:
    """Change the nodes behind `outputs` in place, so that each runs in types that it can."""
    before_cast: dict[Tensor, Tensor] = {}  # for a result that was cast back without loss, the wide one
    for node in running_order(outputs):
        types = running_types(node, builder.opset)
        if odd := [x.dtype for (_, x), dtype in types.items() if dtype is None]:
            node.refusal = _refusal(node, odd[0], builder.opset)
        elif any(x.dtype != dtype for (_, x), dtype in types.items()):
            with builder.inside(node.scope or builder.scopes[0]):
                _put_casts_around(builder, node, types, before_cast)
        elif node.op_type == "Cast":
            node.inputs = [x and before_cast.get(x, x) for x in node.inputs]


def _put_casts_around(builder: Builder, node: Node, types: Any, before_cast: dict[Tensor, Tensor]) -> None:
    schema = schema_of("", node.op_type, builder.opset)
    assert schema
    inputs, outputs = list(node.inputs), list(node.outputs)
    for position, x in enumerate(inputs):
        dtype = types.get((formal_at(schema.inputs, position).type_str, x))
        if x and dtype is not None and dtype != x.dtype:
            inputs[position] = builder.cast(before_cast.get(x, x), dtype)
    for position, y in enumerate(outputs):
        dtype = types.get((formal_at(schema.outputs, position).type_str, y))
        if y and dtype is not None and dtype != y.dtype:
            outputs[position] = wide = Tensor(dtype, y.shape, node=node)
            builder.add(Node("Cast", [wide], cast_attributes(y.dtype), [y], is_verbatim=True))
            if _only_picks(node) and np.can_cast(y.dtype, dtype):
                before_cast[y] = wide
    node.inputs, node.outputs = inputs, outputs


def _refusal(node: Node, dtype: np.dtype, opset: int) -> str:
    remedy = later_opset(opset, lambda later: can_run(node, later))
    remedy = remedy or f". Use {'float32' if is_float(dtype) else 'int32'} there"
    return f"{node.op_type} does not run on {dtype} at opset {opset}{remedy}"
