"""Reading large initializers from a file straight into arrays. Protobuf would copy them four times."""

import math
import secrets
from typing import IO

import numpy as np
from onnx import GraphProto, ModelProto, StringStringEntryProto, TensorProto, helper

from jaxonnx._convert.files.protos import decode_tensor

SMALLEST = 2**16  # bytes
_MOST_FIELDS = 2**18  # protobuf's own parser is quicker with more
_ALIGNMENT = 64  # a CPU's JAX takes such an array without copying it
_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT8, TensorProto.UINT8)
_WAY_TO_DATA = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


class LargeTensors:
    """The data of one model's large initializers. Each has an entry in `external_data` in its place."""

    def __init__(self) -> None:
        self._key = secrets.token_hex()  # no file can have it
        self._arrays: list[np.ndarray] = []
        self._fields = 0

    def skim(self, file: IO[bytes], size: int) -> bytes:
        """The file without that data. One that seems damaged comes whole, for the parser to judge."""
        try:
            return self._skimmed(file, size, _WAY_TO_DATA)
        except (KeyError, ValueError):
            file.seek(0)
            return file.read()

    def read_skipped(self, proto: ModelProto, file: IO[bytes]) -> None:
        for tensor in proto.graph.initializer:
            if place := self._take_entry(tensor):
                self.read(tensor, file, *map(int, place.split()))

    def read(self, tensor: TensorProto, file: IO[bytes], offset: int, length: int) -> None:
        """Into an array, or into the tensor if its data is small, or needs decoding or checking."""
        file.seek(offset)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type) if tensor.data_type in _TYPES else None
        is_plain = min(tensor.dims, default=0) > 0 and not tensor.HasField("segment")
        if not (dtype and is_plain and SMALLEST <= length == math.prod(tensor.dims) * dtype.itemsize):
            tensor.raw_data = file.read(length)
            return
        memory = np.empty(length + _ALIGNMENT, np.uint8)
        data = memory[-memory.ctypes.data % _ALIGNMENT :][:length]
        if file.readinto(data.data) < length:  # type: ignore[attr-defined]
            raise OSError("it became shorter while it was read")
        tensor.ClearField("raw_data")
        tensor.external_data.add(key=self._key, value=str(len(self._arrays)))
        self._arrays.append(data.view(dtype).reshape(tensor.dims))

    def decode(self, tensor: TensorProto) -> np.ndarray:
        numbers = [entry.value for entry in tensor.external_data if entry.key == self._key]
        return self._arrays[int(numbers[0])] if numbers else decode_tensor(tensor)

    def forget(self, tensor: TensorProto) -> None:
        self._take_entry(tensor)

    def put_back(self, proto: ModelProto) -> None:
        """Give each tensor its data, unless that has been forgotten."""
        for tensor in proto.graph.initializer:
            if number := self._take_entry(tensor):
                tensor.raw_data = self._arrays[int(number)].tobytes()

    def _take_entry(self, tensor: TensorProto) -> str:
        """Remove our entries, and give the last one's value."""
        found = [(i, entry.value) for i, entry in enumerate(tensor.external_data) if entry.key == self._key]
        for i, _ in reversed(found):
            del tensor.external_data[i]
        return found[-1][1] if found else ""

    def _skimmed(self, file: IO[bytes], end: int, way: tuple[int, ...]) -> bytes:
        """The message that runs up to `end`. `way` has the numbers of the fields that lead to the data."""
        parts = []
        while file.tell() < end:
            tag, self._fields = _read_varint(file), self._fields + 1
            number, kind = divmod(tag, 8)
            value = _read_varint(file) if kind in (_VARINT, _SIZED) else _FIXED_SIZES[kind]
            size = 0 if kind == _VARINT else value
            if not number or self._fields > _MOST_FIELDS or file.tell() + size > end:
                raise ValueError
            if (number, kind) == (way[0], _SIZED) and len(way) == 1:
                entry = StringStringEntryProto(key=self._key, value=f"{file.tell()} {size}")
                parts.append(TensorProto(external_data=[entry]).SerializeToString())
                file.seek(size, 1)
            elif (number, kind) == (way[0], _SIZED) and size >= SMALLEST:
                inner = self._skimmed(file, file.tell() + size, way[1:])
                parts += [_varint(tag), _varint(len(inner)), inner]
            else:
                parts += [_varint(tag), b"" if kind in _FIXED_SIZES else _varint(value), file.read(size)]
        return b"".join(parts)


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
