"""The public function that does what a node does."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxonnx import ops
from jaxonnx._convert.graph import INTERNAL, Node, builtin, qualified, schema_of, snake_case
from jaxonnx._core import element_type, plain
from jaxonnx._source.code import identifier, quoted
from jaxonnx._source.printing import HELPERS
from jaxonnx._source.values import Refusal, Value, constant_value, type_code

_INTERNAL = {
    **{"StopGradient": "lax.stop_gradient", "Widen": "at_least_float32"},
    **{"LogSigmoid": "jax.nn.log_sigmoid", "LogAddExp": "jnp.logaddexp"},
}
_WINDOW_DEFAULTS = {"strides": 1, "dilations": 1, "pads": 0}


class Code(str):
    """An argument that is Python code already."""


class Call(NamedTuple):
    """`function(*leading, *inputs, **attributes)`.

    Attributes:
        results: How many results it gives as a tuple; 0 for one array.
        defaults: The attributes that need not be written.
        then: Gets the result as code, and gives the code of a statement that follows.
    """

    function: str
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    results: int = 0
    leading: tuple[str, ...] = ()
    defaults: frozenset[str] = frozenset()
    then: Callable[[str], str] | None = None


@functools.cache
def _public_names() -> dict[Callable[..., Any], str]:
    return {plain(getattr(ops, name)): name for name in ops.__all__}


def call_for(node: Node, inputs: Sequence[Value | None], opsets: Mapping[str, int]) -> Call:
    declared, attributes = node.operator, dict(node.attributes)
    count = 0 if declared.outputs == 1 else declared.outputs or len(node.outputs)
    if declared.domain == INTERNAL:
        return _internal(node, inputs)
    function = declared.function
    if isinstance(function, functools.partial):
        attributes = function.keywords | attributes
        function = function.func
    if function in _public_names():
        return _public(_public_names()[function], inputs, attributes, count)
    return _by_todays_operators(node, inputs) or _as_model(node, inputs, opsets)


def _public(name: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any], count: int = 0) -> Call:
    parameters = getattr(ops, name).__signature__.parameters
    attributes = {key: x for key, x in attributes.items() if not (name == "conv" and key == "kernel_shape")}
    defaults = set()
    for key, value in attributes.items():
        if isinstance(value, np.ndarray):
            continue
        if key in ("to", "dtype") and element_type(value).kind != "O":
            attributes[key] = Code(type_code(element_type(value)))
        is_list = isinstance(value, list | tuple)
        is_neutral = is_list and parameters[key].default is None and set(value) == {_WINDOW_DEFAULTS.get(key)}
        if is_neutral or (not is_list and parameters[key].default == value):
            defaults.add(key)
    return Call(f"ops.{name}", inputs, attributes, count, defaults=frozenset(defaults))


def _internal(node: Node, inputs: Sequence[Value | None]) -> Call:
    op_type = node.operator.op_type
    if op_type == "LogCumSumExp" and inputs[1] and inputs[1].constant is not None:
        return _public("log_cum_sum_exp", inputs[:1], {"axis": inputs[1].constant.item()})
    name = _INTERNAL.get(op_type) or identifier(
        op_type.removesuffix("OnFloats")
    ) + "_on_floats" * op_type.endswith("OnFloats")
    if op_type == "RoundWeights":
        raise Refusal("rounds weights for dequantize=True; load the model without that")
    if (op_type not in _INTERNAL and name not in HELPERS) or "channels_last" in node.attributes:
        raise Refusal("has a gradient that no public function gives")
    return Call(name, inputs, node.attributes)


def _by_todays_operators(node: Node, inputs: Sequence[Value | None]) -> Call | None:
    """The usual old revisions and fused operators, where one or two calls do the same."""
    op_type, attributes, count = node.builtin_type, dict(node.attributes), node.operator.outputs
    second = inputs[1] if len(inputs) > 1 else None
    if op_type in ("Softmax", "LogSoftmax", "Hardmax"):
        if attributes.get("axis") == -1:
            return _public(snake_case(op_type), inputs, {})
        return Call("over_last_axes", inputs, attributes, leading=(f"ops.{snake_case(op_type)}",))
    if op_type == "Squeeze" and (second is None or second.constant is not None):
        return _public("squeeze", inputs if second and second.items else inputs[:1], {})
    if op_type == "Split":
        parts = {} if second else {"num_outputs": len(node.outputs)}
        return _public("split", inputs, attributes | parts, len(node.outputs))
    if op_type == "BatchNormalization" and count == 1 and attributes.pop("spatial", 1):
        attributes.pop("momentum", None)
        return _public("batch_normalization", inputs, attributes)
    if op_type == "Pad" and inputs[0] and (dtype := inputs[0].dtype) is not None:
        fill = [constant_value(np.array(attributes.pop("value"), dtype))] if "value" in attributes else []
        return _public("pad", [*inputs[:2], *fill], attributes)
    if op_type == "AffineGrid" and inputs[0] and str(inputs[0].dtype) in ("float32", "float64"):
        return _public("affine_grid", inputs, attributes)
    if op_type == "QuantizeLinear":
        return _public("quantize_linear", inputs, attributes | {"precision": Code("np.float32")})
    if op_type == "Attention" and count == 1 and not any(inputs[3:4]):
        return _public("attention", inputs, attributes)
    if (
        op_type == "com.microsoft::FusedConv"
        and not any(inputs[3:])
        and attributes.pop("activation", "") == "Relu"
    ):
        attributes.pop("activation_params", None)
        return _public("conv", inputs[:3], attributes)._replace(then="ops.relu({})".format)
    return None


def _as_model(node: Node, inputs: Sequence[Value | None], opsets: Mapping[str, int]) -> Call:
    declared = node.operator
    domain, op_type = declared.domain, declared.op_type
    count = max(i + 1 for i, name in enumerate(node.outputs) if name)
    choices = (opsets.get(domain, 1), declared.since)  # a local function may have an opset of its own
    opset = next((n for n in choices if builtin(domain, op_type, n, count) is declared), None)
    schema = schema_of(domain, op_type, opset) if opset else None
    if opset is None or "key" in declared.keywords or (schema and len(inputs) > schema.max_input):
        raise Refusal("is an old revision that no public function gives")
    spelled = {snake_case(name): name for name in (schema.attributes if schema else ())}
    attributes = {spelled.get(name, name): value for name, value in node.attributes.items()}
    for name, value in list(attributes.items()):
        if isinstance(value, list | tuple) and not value:
            del attributes[name]
        elif isinstance(value, np.ndarray):
            raise Refusal("has a tensor as an attribute, and no public function")
    leading = (quoted(qualified(domain, op_type)), str(opset))
    return Call(
        "onnx_node",
        inputs,
        attributes | ({"outputs": count} if count > 1 else {}),
        count * (count > 1),
        leading,
    )
