"""Writing an ONNX file, so that an interrupted save loses nothing."""

import contextlib
import functools
import io
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from onnx import ModelProto, TensorProto

from jaxonnx._convert.files.reading import all_tensors, file_errors
from jaxonnx._core import FileError, InvalidError

# Protobuf cannot write a message of 2 GiB. This leaves room for the graph.
MAX_INLINE_BYTES = 2**31 - 2**27
_SMALLEST_EXTERNAL = 1024


def writer_to(target: str | os.PathLike[str] | IO[bytes]) -> Callable[[ModelProto], None]:
    """What writes a model to a path or an open file. A bad target fails here, before the model is built."""
    if isinstance(target, str | os.PathLike) or not hasattr(target, "write"):
        return functools.partial(_write_to_path, path=file_to_write(target))
    if isinstance(target, io.IOBase) and (target.closed or not target.writable()):
        raise FileError("cannot write the file: it is closed, or not open for writing")
    if getattr(target, "encoding", None):
        raise InvalidError("found a file that is open for text, expected one opened with 'wb'")
    return functools.partial(_write_to_open_file, file=target)


def file_to_write(path: object) -> Path:
    """`path`, if a regular file may take its place."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidError(f"found a {type(path).__name__}, expected the path of a file")
    text, place = os.fspath(path), Path(path)
    if os.path.basename(text) in ("", ".", "..") or "\0" in text:
        raise FileError(f"cannot write {text!r}: it is not the name of a file")
    with file_errors(place, "write"):
        is_stream = place.is_symlink() and place.readlink().parent.name == "fd"  # such as /dev/stdout
        is_special = is_stream or (place.exists() and not place.is_file())
    if is_special:
        raise FileError(f"cannot write {text!r}: it is a folder, pipe or device, not a regular file")
    return place


def _data_size(proto: ModelProto) -> int:
    return sum(len(tensor.raw_data) or tensor.ByteSize() for tensor in all_tensors(proto))


def _write_to_open_file(proto: ModelProto, file: IO[bytes]) -> None:
    if (size := _data_size(proto)) > MAX_INLINE_BYTES:
        raise InvalidError(f"the weights take {size:,} bytes, too many for one ONNX file. Save to a path")
    data = proto.SerializeToString()
    with file_errors(Path(str(getattr(file, "name", "the file"))), "write"):
        written = file.write(data)
        while isinstance(file, io.RawIOBase) and written != len(data):  # it may take only a part
            if not written:
                raise OSError("it takes no more data")
            written = file.write(data := data[written:])


def _write_to_path(proto: ModelProto, path: Path) -> None:
    """Write the model so that `path` holds a whole model at every moment: the old one or the new.

    Earlier data files stay as they are, since a copy of the old model, kept anywhere, still needs them.
    """
    with file_errors(path, "write"), contextlib.ExitStack() as undo:
        if _data_size(proto) > MAX_INLINE_BYTES:
            data_path = _unused_data_path(path)
            with replacing(data_path) as file:
                _move_data_out(proto, file, data_path.name)
            undo.callback(_remove_unless_used, data_path, path)
        with replacing(path) as file:
            file.write(proto.SerializeToString())
        undo.pop_all()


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


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file. The keyword arguments of `np.savez` would clash with an array named "file"."""
    with (
        file_errors(path, "write"),
        replacing(file_to_write(path)) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _move_data_out(proto: ModelProto, file: IO[bytes], location: str) -> None:
    for tensor in all_tensors(proto):
        if len(data := tensor.raw_data) >= _SMALLEST_EXTERNAL:
            file.write(bytes(-file.tell() % 4096))  # aligned, so that runtimes can map it
            for key, value in (("location", location), ("offset", file.tell()), ("length", len(data))):
                tensor.external_data.add(key=key, value=str(value))
            file.write(data)
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL


def _unused_data_path(model_path: Path) -> Path:
    while True:
        path = model_path.with_name(f"{model_path.name}.{secrets.token_hex(4)}.data")
        if not os.path.lexists(path):
            return path


def _remove_unless_used(data_path: Path, model_path: Path) -> None:
    if not (model_path.is_file() and os.fsencode(data_path.name) in model_path.read_bytes()):
        data_path.unlink(missing_ok=True)
