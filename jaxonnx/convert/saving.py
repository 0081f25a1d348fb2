"""Writing a model back as standard ONNX, with only its weights changed."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from jaxonnx.convert import protos
from jaxonnx.convert.program import Program
from jaxonnx.convert.reading import all_tensors, file_errors
from jaxonnx.ops._values import known

# Protobuf cannot write a message of 2 GiB. This leaves room for the graph.
MAX_INLINE_BYTES = 2**31 - 2**27
_SMALLEST_EXTERNAL = 1024


def to_proto(program: Program, weights: Mapping[str, Any], keep_merged: bool = True) -> ModelProto:
    """The program's file with `weights` in it, each in the type that the file had."""
    proto, built = program.rebuild()
    types, copies = program.contents.weight_types, dict(program.copies)

    def current(name: str) -> np.ndarray:
        if name not in weights:
            return program.contents.constants[name]
        value, tensor = known(weights[name], f"the weight {name!r}"), built.tensors[copies.get(name, name)]
        kept = tensor.raw_data or tensor.double_data or tensor.int64_data or tensor.uint64_data
        if kept and value.dtype != types[name].dtype:
            original = protos.decode_tensor(tensor)
            with np.errstate(over="ignore"):
                if original.astype(value.dtype).tobytes() == value.tobytes():
                    return original  # narrowed on loading, and unchanged since
        return value.astype(types[name].dtype, copy=False)

    apart = {
        c: current(c)
        for c, source in copies.items()
        if not keep_merged or current(c).tobytes() != current(source).tobytes()
    }
    for name in weights.keys() - copies.keys():
        data = numpy_helper.from_array(current(name)).raw_data
        protos.clear_data(built.tensors[name])
        built.tensors[name].raw_data = data
    for index in reversed(range(len(proto.graph.node))):
        if not apart.keys().isdisjoint(proto.graph.node[index].output):
            del proto.graph.node[index]
    for name, value in apart.items():
        tensor = numpy_helper.from_array(value, name)
        proto.graph.initializer.append(tensor)
        if proto.ir_version < 4:  # then every initializer had to be an input too
            proto.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    return proto


def write(proto: ModelProto, path: Path) -> None:
    """Write the model so that `path` holds a whole model at every moment: the old one or the new."""
    size = sum(len(tensor.raw_data) or tensor.ByteSize() for tensor in all_tensors(proto))
    with file_errors(path, "write"), contextlib.ExitStack() as undo:
        replaced_data = _own_data_files(path)
        if size > MAX_INLINE_BYTES:
            # A fresh name: the model being replaced needs its own data until the last step.
            data_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
            with replacing(data_path) as file:
                _move_data_out(proto, file, data_path.name)
            undo.callback(_remove_unless_used, data_path, path)
        with replacing(path) as file:
            file.write(proto.SerializeToString())
        undo.pop_all()
        for stale in replaced_data:
            stale.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, and move the file there only once it is whole."""
    temporary = path.with_name(f".jaxonnx-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _move_data_out(proto: ModelProto, file: IO[bytes], location: str) -> None:
    for tensor in all_tensors(proto):
        if len(data := tensor.raw_data) >= _SMALLEST_EXTERNAL:
            file.write(bytes(-file.tell() % 4096))  # aligned, so that runtimes can map it
            for key, value in (("location", location), ("offset", file.tell()), ("length", len(data))):
                tensor.external_data.add(key=key, value=str(value))
            file.write(data)
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL


def _own_data_files(path: Path) -> set[Path]:
    """The data files that an earlier `save` to this path wrote, and that the model there still uses."""
    prefix, pattern = path.name + ".", "[0-9a-f]" * 8 + ".data"
    ours = {p for p in path.parent.glob("*." + pattern) if p.name[: -len("01234567.data")] == prefix}
    if not ours or not path.is_file():
        return set()
    model = path.read_bytes()
    return {data for data in ours if os.fsencode(data.name) in model}


def _remove_unless_used(data_path: Path, model_path: Path) -> None:
    if data_path not in _own_data_files(model_path):
        data_path.unlink(missing_ok=True)
