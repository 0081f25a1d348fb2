"""Writing a node as the file's opset has it: some inputs were once attributes, and some values are new."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, defs

from jaxonnx._convert.files import decode_attribute
from jaxonnx._convert.graph import REVIEWED, schema_of
from jaxonnx._core import UnsupportedError
from jaxonnx._export.graph import Node, Tensor

OPSETS = range(17, min(REVIEWED[""], defs.onnx_opset_version()) + 1)

# Values of attributes that came in a later opset than their operator.
_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", how): 18 for op in ("ScatterND", "ScatterElements") for how in ("max", "min")},
    **{(op, "reduction", "mean"): 29 for op in ("ScatterND", "ScatterElements")},
}
_INPUT_TYPES = {"min": np.float32, "max": np.float32, "ratio": np.float32}  # the rest are int64


def later_opset(opset: int, works: Callable[[int], bool]) -> str:
    """The end of an error that names the first later opset that works, if one does."""
    return next((f". Export with opset={n}" for n in OPSETS if n > opset and works(n)), "")


def at_opset(node: Node, opset: int, constant: Callable[[Any, Any], Tensor]) -> Node:
    """The node with its attributes and inputs where the opset has them, or an error."""
    if reason := obstacle(node, opset):
        raise UnsupportedError(
            f"{reason} at opset {opset}{later_opset(opset, lambda n: not obstacle(node, n))}"
        )
    schema = schema_of("", node.op_type, opset)
    assert schema
    inputs, attributes = dict(enumerate(node.inputs)), dict(node.attributes)
    for position, name in _inputs_that_are_attributes(node, opset).items():
        attributes[name] = inputs.pop(position).stored.tolist()  # type: ignore[union-attr]
    for name in [name for name in attributes if name not in schema.attributes]:
        value, names = attributes.pop(name), [formal.name for formal in schema.inputs]
        if name in names:
            inputs[names.index(name)] = constant(value, _INPUT_TYPES.get(name, np.int64))
    if node.op_type == "GridSample" and attributes.get("mode", "nearest") != "nearest":
        attributes["mode"] = "bi" * (opset < 20) + attributes["mode"].removeprefix("bi")
    count = max((position + 1 for position, tensor in inputs.items() if tensor), default=0)
    node.inputs = [inputs.get(position) for position in range(count)]
    node.attributes = {name: value for name, value in attributes.items() if not _is_empty_axes(name, value)}
    return node


def obstacle(node: Node, opset: int) -> str:
    """Why the node cannot be written for an opset, if it cannot."""
    op_type, schema = node.op_type, schema_of("", node.op_type, opset)
    if schema is None or schema.deprecated:
        return f"there is no {op_type}"
    names = [formal.name for formal in schema.inputs]
    for name, value in node.attributes.items():
        is_unknown = name not in schema.attributes and name not in names and not _is_default(node, name)
        if is_unknown or (isinstance(value, str) and _SINCE.get((op_type, name, value), 0) > opset):
            return f"{op_type} has no {name}={value!r}"
    moved = _inputs_that_are_attributes(node, opset)
    if any(
        x and position not in moved for position, x in enumerate(node.inputs) if position >= schema.max_input
    ):
        return f"{op_type} takes only {schema.max_input} inputs"
    if len(node.outputs) > schema.max_output:
        return f"{op_type} has only {schema.max_output} outputs"
    if op_type == "GridSample" and opset < 20 and any(x and len(x.shape) not in (0, 4) for x in node.inputs):
        return "GridSample takes only 2-D images"
    return ""


def _inputs_that_are_attributes(node: Node, opset: int) -> dict[int, str]:
    """The constant inputs that this opset takes as attributes, such as a reduction's axes."""
    schema, newest = schema_of("", node.op_type, opset), schema_of("", node.op_type, OPSETS[-1])
    if not schema or not newest or len(node.inputs) <= schema.max_input:
        return {}
    return {
        position: formal.name
        for position, (formal, tensor) in enumerate(zip(newest.inputs, node.inputs))
        if position >= schema.max_input
        and formal.name in schema.attributes
        and tensor
        and tensor.group == "constant"
    }


def _is_default(node: Node, name: str) -> bool:
    """Whether an attribute has its default, so that an opset which lacks it means the same."""
    value = node.attributes[name]
    if name == "dilations":
        return all(step == 1 for step in value)
    if (node.op_type, name) == ("BatchNormalization", "spatial"):
        return bool(value == 1)
    schemas = filter(None, (schema_of("", node.op_type, opset) for opset in OPSETS))
    defaults = (schema.attributes[name].default_value for schema in schemas if name in schema.attributes)
    typed = (default for default in defaults if default.type != AttributeProto.UNDEFINED)
    return any(decode_attribute(default) == value for default in itertools.islice(typed, 1))


def _is_empty_axes(name: str, value: Any) -> bool:
    return name == "axes" and len(value) == 0
