"""Carrying a node from one opset to another, where its operator's meaning changed in between."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxonnx._convert.graph import builtin
from jaxonnx._core import UnsupportedError
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Node, Tensor
from jaxonnx._export.opsets import OPSETS, at_opset


def keeps_meaning(op_type: str, source: int, target: int, output_count: int) -> bool:
    """Whether `carry` can convert the operator: by an adapter, or because one function serves both opsets."""
    old, new = (builtin("", op_type, opset, output_count) for opset in (source, target))
    return op_type in _ADAPTERS or not old or not new or old.function is new.function


def carry(builder: Builder, node: Node, source: int) -> None:
    """Add a node that was written for the opset `source`."""
    count = max((i + 1 for i, y in enumerate(node.outputs) if y), default=0)
    if not keeps_meaning(node.op_type, source, builder.opset, count):
        raise _changed(node, source, builder)
    if node.op_type in _ADAPTERS:
        _ADAPTERS[node.op_type](builder, node, source)
    builder.add(at_opset(node, builder.opset, builder.constant))


def _changed(node: Node, source: int, builder: Builder) -> UnsupportedError:
    remedy = f"Export with opset={source}" if source in OPSETS else "Export the model anew at a later opset"
    return UnsupportedError(f"{node.op_type} changed between opsets {source} and {builder.opset}. {remedy}")


def _made(builder: Builder, op_type: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    y = Tensor()
    builder.add(Node(op_type, inputs, attributes, [y], is_verbatim=True))
    return y


def _softmax(builder: Builder, node: Node, source: int) -> None:
    """Before opset 13 it ran over all the axes from `axis` on."""
    (x,), axis = node.inputs, node.attributes.get("axis", 1)
    if source < 13 and x and axis in (-1, len(x.shape) - 1):
        node.attributes = {}
    elif source < 13:
        y = _made(builder, node.op_type, _made(builder, "Flatten", x, axis=axis))
        node.op_type, node.inputs, node.attributes = (
            "Reshape",
            [y, _made(builder, "Shape", x)],
            {"allowzero": 1},
        )


def _resize(builder: Builder, node: Node, source: int) -> None:
    """Before opset 11 positions were plain multiples, and the nearest pixel depended on the direction."""
    if source >= 11:
        return
    x, *rest = node.inputs
    scales = rest[0] if rest else builder.constant(node.attributes["scales"], np.float32)
    how = {"mode": node.attributes.get("mode", "nearest"), "coordinate_transformation_mode": "asymmetric"}
    surely_grows = scales and scales.constant is not None and (scales.constant >= 1).all()
    if node.op_type == "Resize" and how["mode"] == "nearest" and not surely_grows:
        one = builder.constant(1, np.float32)
        x = _made(builder, "Resize", x, None, _made(builder, "Min", scales, one), nearest_mode="ceil", **how)
        scales = _made(builder, "Max", scales, one)
    node.op_type, node.inputs, node.attributes = "Resize", [x, None, scales], how | {"nearest_mode": "floor"}


def _numbers_as_inputs(*names: str) -> Callable[[Builder, Node, int], None]:
    """Before opset 11 these were attributes. As inputs they must have the type of the data."""

    def adapt(builder: Builder, node: Node, source: int) -> None:
        def as_input(name: str) -> Tensor | None:
            if (value := node.attributes.pop(name, None)) is None or name == "pads":
                return value and builder.constant(value, np.int64)
            number, x = builder.constant(value, np.float32), node.inputs[0]
            return number if x and x.dtype == np.float32 else _made(builder, "CastLike", number, x)

        if source < 11:
            node.inputs = [node.inputs[0], *map(as_input, names)]

    return adapt


def _split(builder: Builder, node: Node, source: int) -> None:
    node.attributes.pop("num_outputs", None)
    if builder.opset >= 18 and "split" not in node.attributes and not any(node.inputs[1:]):
        node.attributes["num_outputs"] = len(node.outputs)


def _top_k(builder: Builder, node: Node, source: int) -> None:
    if source < 10:
        node.inputs = [node.inputs[0], builder.constant([node.attributes.pop("k")], np.int64)]


def _dft(builder: Builder, node: Node, source: int) -> None:
    if not any(node.inputs[2:]):
        node.attributes.setdefault("axis", 1 if source < 20 else -2)


def _roi_align(builder: Builder, node: Node, source: int) -> None:
    if source < 16:
        node.attributes["coordinate_transformation_mode"] = "output_half_pixel"


def _scatter(builder: Builder, node: Node, source: int) -> None:
    node.op_type = "ScatterElements"


def _one_hot(builder: Builder, node: Node, source: int) -> None:
    """Before opset 11 a negative index chose nothing, as one past the end still does."""
    indices, depth, values = node.inputs
    if source < 11:
        whole, count = (_made(builder, "Cast", x, to=7) for x in (indices, depth))
        is_negative = _made(builder, "Less", whole, builder.constant(0, np.int64))
        node.inputs = [_made(builder, "Where", is_negative, count, whole), depth, values]


def _first_output_unchanged(since: int) -> Callable[[Builder, Node, int], None]:
    def adapt(builder: Builder, node: Node, source: int) -> None:
        if source < since and any(node.outputs[1:]):
            raise _changed(node, source, builder)

    return adapt


_ADAPTERS: dict[str, Callable[[Builder, Node, int], None]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Clip": _numbers_as_inputs("min", "max"),
    "Pad": _numbers_as_inputs("pads", "value"),
    "Split": _split,
    "TopK": _top_k,
    "DFT": _dft,
    "RoiAlign": _roi_align,
    "Scatter": _scatter,
    "OneHot": _one_hot,
    "BatchNormalization": _first_output_unchanged(14),
    "Dropout": _first_output_unchanged(10),
    "QuantizeLinear": _first_output_unchanged(0),  # later revisions only let half precision divide as such
}
