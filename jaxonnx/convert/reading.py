"""From a path, bytes, file or ModelProto to a ModelProto of our own that holds all its data."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from jaxonnx.errors import FileError, InvalidError, MissingFileError, located

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ModelProto

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the data itself. Fetch the data with `git lfs pull`"


def read_model(source: Source) -> ModelProto:
    """Parse `source` and bring in any external data. The caller may edit the result."""
    path = None
    if isinstance(source, ModelProto):
        proto = ModelProto()
        proto.CopyFrom(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        proto = _parse(bytes(source), "the data")
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        with file_errors(path, "read"):
            proto = _parse(path.read_bytes(), repr(str(path)))
    elif hasattr(source, "read") and isinstance(source.read(0), bytes):
        name = getattr(source, "name", None)
        path = Path(name) if isinstance(name, str) else None
        proto = _parse(source.read(), "the file")
    else:
        raise InvalidError(
            f"found a {type(source).__name__}, "
            "expected a path, bytes, a file opened with 'rb' or a ModelProto"
        )
    if not proto.HasField("graph"):
        raise InvalidError("the model has no graph: it is empty, cut off, or not an ONNX model")
    for tensor in all_tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            try:
                tensor.raw_data = _external_bytes(tensor, path)
            except (FileError, ValueError) as error:
                raise located(error, f"the external data of {tensor.name!r}") from error
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return proto


@contextlib.contextmanager
def file_errors(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot {action} {str(path)!r}: {error.strerror or error}") from error


def _parse(data: bytes, what: str) -> ModelProto:
    if not data:
        raise InvalidError(f"{what} is empty, expected an ONNX model")
    if data.startswith(_LFS_POINTER):
        raise InvalidError(f"{what} {_LFS_ADVICE}")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        raise InvalidError(
            f"{what} does not parse: it is cut off or damaged, not a binary ONNX model, "
            "or its subgraphs are nested too deeply"
        ) from error


def all_graphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The subgraphs under `nodes`, at any depth."""
    pending = list(nodes)
    while pending:
        for attribute in pending.pop().attribute:
            if attribute.HasField("g"):
                pending.extend(attribute.g.node)
                yield attribute.g


def all_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    subgraphs = list(all_graphs(nodes))
    for graph in (proto.graph, *subgraphs):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in (*nodes, *(node for graph in subgraphs for node in graph.node)):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _external_bytes(tensor: TensorProto, model_path: Path | None) -> bytes:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = str(fields.get("location", ""))
    if model_path is None:
        raise InvalidError(f"it is in the separate file {location!r}. Load the model by its path")
    path = _inside_folder(location, model_path)
    with file_errors(path, "read"):
        available = path.stat().st_size
    if not path.is_file():
        raise InvalidError(f"{location!r} is not a regular file")
    offset = int(fields.get("offset", 0))
    length = int(fields.get("length", available - offset))
    with file_errors(path, "read"), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InvalidError(f"{location!r} {_LFS_ADVICE}")
        if not 0 <= offset <= offset + length <= available:
            raise InvalidError(f"it claims {length} bytes from {offset}, but {location!r} has {available}")
        file.seek(offset)
        return file.read(length)


def _inside_folder(location: str, model_path: Path) -> Path:
    """Resolve a weights path, which a model must not use to read files from elsewhere."""
    folder = Path(os.path.realpath(model_path.parent))
    path = Path(os.path.realpath(folder / location))
    stays = not os.path.isabs(location) and Path(os.path.normpath(folder / location)).is_relative_to(folder)
    # The Hugging Face cache links both the model and its data into one folder of blobs.
    beside_model = path.parent == Path(os.path.realpath(model_path)).parent
    if not (stays and (path.is_relative_to(folder) or beside_model)):
        raise InvalidError(f"its path {location!r} leaves the model's folder. Put the file beside the model")
    return path
