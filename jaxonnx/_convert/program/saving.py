"""Putting a model's weights back into its file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from jaxonnx._convert.files import clear_data, decode_tensor
from jaxonnx._convert.program.program import Program
from jaxonnx._convert.program.weights import stored_as
from jaxonnx._core import element_type, known


def to_proto(program: Program, weights: Mapping[str, Any], keep_merged: bool = True) -> ModelProto:
    """The program's file with `weights` in it, each in the type that the file had."""
    proto, built = program.rebuild()
    copies = dict(program.copies)

    def current(name: str) -> np.ndarray:
        if name not in weights:
            return program.contents.constants[name]
        value, tensor = known(weights[name], f"the weight {name!r}"), built.tensors[copies.get(name, name)]
        dtype = element_type(tensor.data_type)
        kept = tensor.raw_data or tensor.double_data or tensor.int64_data or tensor.uint64_data
        if kept and value.dtype != dtype:
            original = decode_tensor(tensor)
            with np.errstate(over="ignore"):
                if original.astype(value.dtype).tobytes() == value.tobytes():
                    return original  # narrowed on loading, and unchanged since
        return stored_as(name, value, dtype, "That is its type in the file: clip or rescale it")

    unmerged = {
        c: current(c)
        for c, source in copies.items()
        if not keep_merged or current(c).tobytes() != current(source).tobytes()
    }
    for name in weights.keys() - copies.keys():
        data = numpy_helper.from_array(current(name)).raw_data
        clear_data(built.tensors[name])
        built.tensors[name].raw_data = data
    for index in reversed(range(len(proto.graph.node))):
        if not unmerged.keys().isdisjoint(proto.graph.node[index].output):
            del proto.graph.node[index]
    for name, value in unmerged.items():
        tensor = numpy_helper.from_array(value, name)
        proto.graph.initializer.append(tensor)
        if proto.ir_version < 4:  # then every initializer had to be an input too
            proto.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    return proto
