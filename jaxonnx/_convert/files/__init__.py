"""Bytes on disk: reading and writing ONNX files, and decoding their tensors, types and attributes."""

from jaxonnx._convert.files.cache_folder import CacheFolder
from jaxonnx._convert.files.large_tensors import LargeTensors
from jaxonnx._convert.files.protos import (
    ValueType,
    as_tensor,
    clear_data,
    constant_value,
    decode_attribute,
    decode_sparse,
    decode_tensor,
    decode_type,
    has_data,
)
from jaxonnx._convert.files.reading import Source, file_errors, graphs_of, read_model, sparse_tensors_of
from jaxonnx._convert.files.writing import MAX_INLINE_BYTES, write_arrays, writer_to
