"""From a path, bytes, file or ModelProto to a ModelProto of our own, and all its data."""

import contextlib
import math
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, TensorProto

from jaxonnx._convert.files.large_tensors import SMALLEST, LargeTensors
from jaxonnx._core import FileError, InvalidError, MissingFileError, bit_width, element_type, located

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ModelProto

# Tied weights may share external data. All of it may be read twice, or this much again if that is more.
MAX_REREAD_BYTES = 2**30

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the data itself. Fetch the data with `git lfs pull`"


def read_model(source: Source) -> tuple[ModelProto, LargeTensors]:
    """Parse `source` and bring in any external data. The caller may edit the result."""
    path, large = None, LargeTensors()
    if isinstance(source, ModelProto):
        proto = ModelProto()
        proto.CopyFrom(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        proto = _parse(bytes(source), "the data")
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        with file_errors(path, "read"), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # of a pipe, 0
            proto = _parse(large.skim(file, size) if size >= SMALLEST else file.read(), repr(str(path)))
            large.read_skipped(proto, file)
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
    _bring_in(proto, path, large)
    return proto, large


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


def graphs_of(attribute: AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else list(attribute.graphs)


def sparse_tensors_of(attribute: AttributeProto) -> list[onnx.SparseTensorProto]:
    return [attribute.sparse_tensor] * attribute.HasField("sparse_tensor") + list(attribute.sparse_tensors)


def all_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    """Every tensor, wherever in a file it can be."""
    graphs = [
        proto.graph,
        *(g for info in proto.training_info for g in (info.initialization, info.algorithm)),
    ]
    attributes = [a for function in proto.functions for node in function.node for a in node.attribute]
    attributes += [default for function in proto.functions for default in function.attribute_proto]
    while graphs or attributes:
        if graphs:
            graph = graphs.pop()
            dense, sparse = list(graph.initializer), list(graph.sparse_initializer)
            attributes += [attribute for node in graph.node for attribute in node.attribute]
        else:
            attribute = attributes.pop()
            dense = [attribute.t] * attribute.HasField("t") + list(attribute.tensors)
            sparse = sparse_tensors_of(attribute)
            graphs += graphs_of(attribute)
        yield from dense
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


class _Extent(NamedTuple):
    """Where a tensor's data lies."""

    file: tuple[int, int]  # device and inode, which are the same for every name of a file
    offset: int
    length: int
    path: Path


def _bring_in(proto: ModelProto, model_path: Path | None, large: LargeTensors) -> None:
    """Read external data into its tensors, once all of it is seen to be there and within the limit."""
    tensors, extents = [t for t in all_tensors(proto) if t.data_location == TensorProto.EXTERNAL], []
    for tensor in tensors:
        with _naming(tensor):
            extents.append(_extent(tensor, model_path))
    claimed, held = sum(extent.length for extent in extents), _distinct_bytes(extents)
    if claimed - held > max(held, MAX_REREAD_BYTES):
        raise InvalidError(
            f"the model's tensors overlap in its external data: they claim {claimed:,} bytes "
            f"from {held:,}, expected at most twice as many or 2**30 more"
        )
    initializers = {id(tensor): tensor for tensor in proto.graph.initializer}
    for tensor, extent in zip(tensors, extents):
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        with _naming(tensor), file_errors(extent.path, "read"), extent.path.open("rb") as file:
            if id(tensor) in initializers:
                large.read(tensor, file, extent.offset, extent.length)
            else:
                file.seek(extent.offset)
                tensor.raw_data = file.read(extent.length)


@contextlib.contextmanager
def _naming(tensor: TensorProto) -> Iterator[None]:
    try:
        yield
    except (FileError, MemoryError, ValueError) as error:
        raise located(error, f"the external data of {tensor.name!r}") from error


def _distinct_bytes(extents: Iterable[_Extent]) -> int:
    total, reached = 0, dict[tuple[int, int], int]()
    for file, offset, length, _ in sorted(extents):
        start = max(offset, reached.get(file, 0))
        reached[file] = max(start, offset + length)
        total += reached[file] - start
    return total


def _extent(tensor: TensorProto, model_path: Path | None) -> _Extent:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = str(fields.get("location", ""))
    if model_path is None:
        raise InvalidError(f"it is in the separate file {location!r}. Load the model by its path")
    path = _inside_folder(location, model_path)
    with file_errors(path, "read"):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InvalidError(f"{location!r} is not a regular file")
    with file_errors(path, "read"), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InvalidError(f"{location!r} {_LFS_ADVICE}")
    dtype, count, available = element_type(tensor.data_type), math.prod(tensor.dims), status.st_size
    needed = (count * (bit_width(dtype) if dtype.kind == "V" else 8 * dtype.itemsize) + 7) // 8
    offset = int(fields.get("offset") or 0)
    length = int(fields.get("length") or 0) or min(needed, available - offset)
    if not 0 <= offset <= offset + length <= available:
        raise InvalidError(f"it claims {length} bytes from {offset}, but {location!r} has {available}")
    if length > count * dtype.itemsize:
        raise InvalidError(f"it claims {length} bytes, but the shape {list(tensor.dims)} needs {needed}")
    return _Extent((status.st_dev, status.st_ino or hash(path)), offset, length, path)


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
