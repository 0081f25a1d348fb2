"""Putting a model's weights back into its file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from jaxonnx._convert.files import clear_data, decode_tensor
from jaxonnx._convert.program.program import Program
from jaxonnx._convert.program.quantised_weight import layers_of, rounded_layer
from jaxonnx._convert.program.weights import stored_as
from jaxonnx._core import InvalidError, element_type, known, listing


def to_proto(program: Program, weights: Mapping[str, Any], keep_merged: bool = True) -> ModelProto:
    """The program's file with `weights` in it, each in the type that the file had."""
    proto, built = program.rebuild()
    copies, in_file = dict(program.copies), {new: name for name, new in program.renamed}
    tied = {
        tie.name: tie.value(known(weights[tie.source], f"the weight {tie.source!r}")) for tie in program.ties
    }
    weights = {**weights, **tied}
    if program.dequantized:
        weights = {**weights, **as_quantised(program, weights)}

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
        in_file.get(c, c): current(c)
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


def as_quantised(program: Program, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The dequantised weights as the file stores them, with the scales and zero points that they need."""
    given, quantised = {**program.contents.constants, **weights}, program.contents.quantised
    tensors, copies = program.rebuild()[1].tensors, dict(program.copies)
    stored: dict[str, np.ndarray] = {}
    clipped = []
    arrays = {
        x: known(given[x], f"the weight {x!r}") for weight in quantised.values() for x in weight.tensors
    }
    with np.errstate(all="ignore"):
        results = [
            pair for layer in layers_of(quantised) for pair in zip(layer, rounded_layer(layer, arrays))
        ]
    for weight, result in results:
        name, value = weight.values, arrays[weight.values].astype(np.float32)
        with np.errstate(all="ignore"):
            levels, scale, zero_point = map(_array, result)
            in_file = decode_tensor(tensors[copies.get(name, name)])
            old = weight.levels(in_file)
            is_same = weight.real(old, scale, zero_point) == value
            error = weight.in_steps(weight.real(levels, scale, zero_point) - value, scale)
        if not (np.isfinite(value).all() and np.isfinite(scale.astype(np.float32)).all()):
            raise InvalidError(f"the weight {name!r} is not finite, or too large for its scale's type")
        is_at_limit = (levels == weight.limits[0]) | (levels == weight.limits[1])
        if (is_at_limit & (abs(error) > 1) & ~is_same).any() and not weight.can_rescale:
            clipped.append(name)
        # An untouched weight keeps its value, even one past float32's integers, or under a scale of 0.
        if weight.bits:
            stored[name] = weight.stored(np.where(is_same, old, levels), in_file)
        else:
            stored[name] = np.where(is_same, in_file, weight.stored(levels, in_file))
        stored |= {weight.scale: scale} if weight.writes_scale else {}
        stored |= {weight.zero_point: zero_point} if weight.can_shift else {}
    if clipped:
        program.warn_once(
            "clipped",
            f"the weights {listing(clipped, 3)} have left their range, and are clipped in the model and in "
            "its file. Their scales cannot grow, because other values depend on them",
        )
    return stored


def _array(value: Any) -> Any:
    return None if value is None else np.asarray(value)
