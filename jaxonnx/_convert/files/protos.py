"""Decoding ONNX's tensors, types and attributes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from jaxonnx._core import (
    InvalidError,
    UnsupportedError,
    check_bounds,
    element_type,
    located,
    printable,
    require,
)

_TYPED_FIELDS = ("float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data")
_READABLE_TYPES = frozenset(TensorProto.DataType.values())


@dataclass(frozen=True)
class ValueType:
    """What a file declares about an input or output. None stands for "not declared"."""

    containers: tuple[str, ...] = ()  # outermost first: "optional", "sequence", "map"
    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None

    def __str__(self) -> str:
        text = "?" if self.dtype is None else "string" if self.dtype.kind == "O" else self.dtype.name
        if self.shape is not None:
            text += f"[{','.join('?' if n is None else printable(str(n)) for n in self.shape)}]"
        for container in reversed(self.containers):
            text = f"{container}({text})"
        return text


def decode_tensor(tensor: TensorProto) -> np.ndarray:
    try:
        dtype = element_type(tensor.data_type)
        if tensor.data_type not in _READABLE_TYPES:
            raise UnsupportedError(
                f"tensor {tensor.name!r} holds {dtype}, which onnx {onnx.__version__} lacks. Upgrade onnx"
            )
        require(min(tensor.dims, default=0) >= 0, f"the shape {list(tensor.dims)}", "no negative size")
        count = math.prod(tensor.dims)
        packed = dtype.kind == "V" and dtype.itemsize == 1
        # Unpacking allocates the claimed size before it looks at the data; other types fail at once.
        if not packed or count <= 4 * (len(tensor.raw_data) + len(tensor.int32_data)):
            return numpy_helper.to_array(tensor)
        raise ValueError("too little data")
    except InvalidError as error:
        raise located(error, f"tensor {tensor.name!r}") from error
    except (ValueError, TypeError) as error:
        entries = sum(len(getattr(tensor, field)) for field in _TYPED_FIELDS)
        held = f"{entries} values" if entries else f"{len(tensor.raw_data)} bytes"
        raise InvalidError(
            f"tensor {tensor.name!r} claims the shape {list(tensor.dims)} of {dtype}, "
            f"but holds {held} ({error})"
        ) from error


def has_data(tensor: TensorProto) -> bool:
    return tensor.HasField("raw_data") or any(getattr(tensor, field) for field in _TYPED_FIELDS)


def clear_data(tensor: TensorProto) -> None:
    for field in ("raw_data", *_TYPED_FIELDS):
        tensor.ClearField(field)


def decode_sparse(sparse: onnx.SparseTensorProto) -> np.ndarray:
    values, indices, shape = decode_tensor(sparse.values), decode_tensor(sparse.indices), tuple(sparse.dims)
    try:
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        target = dense.reshape(-1) if indices.ndim == 1 else dense
        check_bounds(indices, target.shape)
        target[tuple(np.atleast_2d(indices.T))] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise located(error, f"sparse tensor {sparse.values.name!r}") from error
    return dense


def decode_type(proto: onnx.TypeProto) -> ValueType:
    containers = []
    while (which := proto.WhichOneof("value")) in ("optional_type", "sequence_type"):
        containers.append(which.removesuffix("_type"))
        proto = getattr(proto, which).elem_type
    if which == "map_type":
        return ValueType((*containers, "map"), decode_type(proto.map_type.value_type).dtype)
    tensor = proto.sparse_tensor_type if which == "sparse_tensor_type" else proto.tensor_type
    dtype = element_type(tensor.elem_type) if tensor.elem_type else None
    # Some exporters write -1 for a size that may vary.
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    return ValueType(tuple(containers), dtype, shape if tensor.HasField("shape") else None)


def decode_attribute(attribute: AttributeProto) -> Any:
    """Any attribute but a graph, as numbers, strings, tuples and NumPy arrays."""
    return _decode(helper.get_attribute_value(attribute))


def _decode(value: Any) -> Any:
    match value:
        case bytes():
            return value.decode()
        case list():
            return tuple(map(_decode, value))
        case TensorProto():
            return decode_tensor(value)
        case onnx.SparseTensorProto():
            return decode_sparse(value)
        case onnx.TypeProto():
            return decode_type(value)
    return value


def as_tensor(value: Any) -> np.ndarray:
    """A decoded attribute in the type that the file has it in: float32 or int64, unless it is a tensor."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray) or array.dtype.kind != "f":
        return array
    return array.astype(np.float32 if array.size else np.int64)


def constant_value(attribute: AttributeProto, name: str) -> np.ndarray:
    """The tensor that a Constant node's attribute `name` stands for. A call may name it otherwise."""
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    form = str(name).removesuffix("s")
    require(form in (*types, "value", "sparse_value"), f"the attribute {name!r}", "a value")
    return np.asarray(decode_attribute(attribute), types.get(form))
