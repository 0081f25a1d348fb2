"""A call of `jaxonnx.ops` as that one node. If the opset lacks it, its JAX definition is exported instead."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from onnx import AttributeProto, TensorProto, defs, helper

from jaxonnx._convert.graph import REVIEWED, schema_of, snake_case
from jaxonnx._core import (
    RECORDER,
    Known,
    Operator,
    UnsupportedError,
    canonical,
    is_float,
    is_symbolic,
    surely,
)
from jaxonnx._export.batching import ELEMENTWISE, Invocation, batched
from jaxonnx._export.building import Builder
from jaxonnx._export.dtypes import can_run, formal_at, onnx_name
from jaxonnx._export.graph import Node, Tensor
from jaxonnx._export.opsets import obstacle
from jaxonnx._export.recorded import Call
from jaxonnx._export.revisions import carry, keeps_meaning
from jaxonnx._export.translating import Translator
from jaxonnx._export.views import View, dense, in_layout, view
from jaxonnx._export.weights import TRAINING_REMEDY

# Operators take a number or a list of one for these inputs, and ONNX only one of the two.
_LISTS = {"axes", "starts", "ends", "steps", "shape", "repeats", "split", "K"}
_NUMBERS = {"min", "max", "constant_value", "axis", "k", "start", "limit", "delta", "ratio"}
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype"}


def record_operator(
    declared: Operator, run: Callable[..., Any], inputs: Sequence[Any], key: Any, attributes: Any
) -> Any:
    """What `run(inputs, key, attributes)` gives, as one recorded call. Static inputs are `Known`."""
    places = [i for i, x in enumerate(inputs) if x is not None and not isinstance(x, Known)]
    static = [None if i in places else x for i, x in enumerate(inputs)]

    def function(*operands: Any) -> Any:
        return run(list((dict(enumerate(static)) | dict(zip(places, operands))).values()), key, attributes)

    operands = [inputs[i] for i in places]
    with RECORDER(None):
        types, structure = jax.tree.flatten(jax.eval_shape(function, *operands))
    weak = {i for i in places if jax.typeof(inputs[i]).weak_type}
    invocation = Invocation(declared, static, places, dict(attributes), weak, types)

    def again(inputs: Sequence[Any], **changed: Any) -> list[jax.Array]:
        return jax.tree.leaves(
            record_operator(declared, run, inputs, key, tuple((dict(attributes) | changed).items()))
        )

    plain = Call(_emit, types, lambda *operands: jax.tree.leaves(function(*operands)))
    emit = functools.partial(_emit, invocation, plain)
    call = dataclasses.replace(
        plain, emit=emit, batched=functools.partial(batched, invocation, again, plain.run)
    )
    return jax.tree.unflatten(structure, call(*operands))


def _emit(invocation: Invocation, plain: Call, translator: Translator, *operands: View) -> list[View]:
    builder, op_type, types = translator.builder, invocation.operator.op_type, invocation.types
    given = dict(zip(invocation.places, operands))
    is_training = op_type == "Dropout" and 2 in given and not given[2].tensor.holds(False)
    if "key" in invocation.operator.keywords and (is_training or op_type != "Dropout"):
        raise UnsupportedError(
            f"{op_type} takes no key in a file. Draw with `jax.random`, from a key that is an input. "
            f"If a module is in training mode: {TRAINING_REMEDY}"
        )
    schema = schema_of("", op_type, builder.opset)
    reduces_nothing = op_type.startswith("Reduce") and 0 in operands[0].shape  # on which runtimes differ
    if schema and not reduces_nothing and keeps_meaning(op_type, REVIEWED[""], builder.opset, len(types)):
        keeps_layout = op_type in ELEMENTWISE and operands[0].shape and not any(x.shape for x in operands[1:])
        layout = operands[0].full_layout if keeps_layout else None
        tensors = {i: dense(builder, x, layout if x.shape else None) for i, x in given.items()}
        if node := _node(builder, invocation, schema, tensors):
            outputs = list(zip(filter(None, node.outputs), types))
            for y, type_ in outputs:
                y.shape = tuple(in_layout(type_.shape, layout) if layout else type_.shape)
            carry(builder, node, REVIEWED[""])
            return [view(builder.cast(y, type_.dtype), layout, type_.shape) for y, type_ in outputs]

    def definition(*arrays: Any) -> Any:  # Python numbers must again take the type of the other operands
        return plain.run(*(x.item() if isinstance(x, np.ndarray) else x for x in arrays))

    numbers = {i for i in invocation.weak if given[i].tensor.group == "constant" and not given[i].shape}
    with translator.explaining(f"opset {builder.opset} has no such {op_type}, and in its definition "):
        return translator.call(definition, *(x.known() if i in numbers else x for i, x in given.items()))


def _node(
    builder: Builder, invocation: Invocation, schema: defs.OpSchema, data: dict[int, Tensor]
) -> Node | None:
    """The node, if this opset has one for these attributes and types."""
    op_type, types = invocation.operator.op_type, invocation.types
    newest = schema_of("", op_type, REVIEWED[""]) or schema
    given = [_static(builder, x.array) if x else data.get(i) for i, x in enumerate(invocation.static)]
    formals = [formal_at((schema if i < schema.max_input else newest).inputs, i) for i in range(len(given))]
    results = [formal_at(schema.outputs, i) for i in range(len(types))]
    # Python numbers take the type of the other operands, or of the result.
    shared = {
        formals[i].type_str: data[i].dtype for i in sorted(data, key=lambda i: i not in invocation.weak)
    }
    shared |= {formal.type_str: np.dtype(type_.dtype) for formal, type_ in zip(results, types)}
    inputs: list[Tensor | None] = []
    for formal, x in zip(formals, given):
        if x:
            is_variable = not formal.type_str.startswith("tensor(")
            dtype = _in_schema(formal, shared.get(formal.type_str, x.dtype) if is_variable else x.dtype)
            if formal.name in _LISTS | _NUMBERS and x.shape in ((), (1,)):
                x = builder.reshape(x, (1,) * (formal.name in _LISTS))
            x = builder.cast(x, np.int64 if (op_type, formal.name) == ("OneHot", "indices") else dtype)
        inputs.append(x)
    outputs = [Tensor(_in_schema(formal, np.dtype(type_.dtype))) for formal, type_ in zip(results, types)]
    node = Node(op_type, inputs, _attributes(invocation, newest, data), outputs, is_verbatim=True)
    exists = _completed(builder, node, types) and not obstacle(node, builder.opset)
    return node if exists and can_run(node, builder.opset) else None


def _in_schema(formal: Any, dtype: np.dtype) -> np.dtype:
    """The type that ONNX declares where JAX has `dtype`. Its int64 is JAX's int32 in 32-bit mode."""
    options = [dtype]
    if "tensor(float)" not in formal.types:
        options += map(np.dtype, [np.int64, np.int32] if dtype.kind in "iu" else [])
    elif formal.type_str == "tensor(float)":
        options += [np.dtype(np.float32)]
    return next((option for option in options if onnx_name(option) in formal.types), dtype)


def _completed(builder: Builder, node: Node, types: Sequence[Any]) -> bool:
    """Add what ONNX needs beyond our arguments. False for a call that the node cannot serve."""
    attributes = node.attributes
    match node.op_type:
        case "BatchNormalization" if attributes.get("training_mode"):
            node.outputs = [*node.outputs, Tensor(), Tensor()][:3]
        case "BatchNormalization":
            return len(types) == 1
        case "LayerNormalization":
            return len(types) == 1 or attributes.get("stash_type") != TensorProto.DOUBLE
        case "MeanVarianceNormalization":
            attributes.setdefault("axes", (0, 2, 3))
        case "LRN":  # ONNX Runtime takes no others
            return attributes["size"] % 2 == 1 and len(types[0].shape) == 4
        case "Pad" if attributes.get("mode") == "reflect":  # which ONNX Runtime does only once
            return not _reflects_twice(*node.inputs)
        case "Mod":
            return bool(attributes.get("fmod")) or not is_float(types[0].dtype)
        case "Split" if not any(node.inputs[1:]):
            attributes.pop("num_outputs", None)
            node.inputs = [
                node.inputs[0],
                builder.sizes.vector([t.shape[attributes.get("axis", 0)] for t in types]),
            ]
    return True


def _reflects_twice(x: Any, pads: Any, _value: Any = None, axes: Any = None) -> bool:
    if pads.constant is None:
        return False
    sizes = [x.shape[axis] for axis in axes.constant] if axes else x.shape
    sides = zip(*pads.constant.reshape(2, -1).tolist(), sizes)  # a negative one crops before the other pads
    return not surely(lambda: all(max(a, b) < size + min(a, b, 0) for a, b, size in sides if max(a, b) > 0))


def _static(builder: Builder, array: np.ndarray) -> Tensor:
    if is_symbolic(array):
        return builder.reshape(builder.sizes.vector(array.ravel().tolist()), array.shape)
    is_whole = array.dtype.kind != "f" or array.size == 0
    return builder.constant(array, np.int64 if is_whole else canonical(array.dtype))


def _attributes(invocation: Invocation, schema: defs.OpSchema, data: dict[int, Tensor]) -> dict[str, Any]:
    """Those that differ from their defaults, under ONNX's names."""
    parameters, result = invocation.operator.signature.parameters, np.dtype(invocation.types[0].dtype)
    names = {snake_case(name): name for name in schema.attributes}
    attributes = {}
    for name, value in invocation.attributes.items():
        if value is None or (not isinstance(value, Known) and value == parameters[name].default):
            continue
        if name in _TYPE_ATTRIBUTES:
            value = helper.np_dtype_to_tensor_dtype(result)
        elif name in names and schema.attributes[names[name]].type == AttributeProto.TENSOR:
            value = np.reshape(value.array if isinstance(value, Known) else value, 1).astype(result)
        attributes[names.get(name, name)] = value
    if "hidden_size" in names:  # optional in the specification, but ONNX Runtime needs it
        attributes["hidden_size"] = data[2].shape[-1]
    return attributes
