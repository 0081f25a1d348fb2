"""A call of an imported model as that model's own nodes, on its present weights."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnx.inliner
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto

from jaxonnx._convert.files import ValueType, constant_value, decode_attribute, decode_tensor, decode_type
from jaxonnx._convert.graph import STOP_GRADIENT, build, domain_of, in_running_order, schema_of
from jaxonnx._convert.program import Program, to_proto
from jaxonnx._core import (
    RECORDER,
    UnsupportedError,
    as_data,
    describe,
    element_type,
    is_float,
    is_integer,
    is_symbolic,
    is_text,
    listing,
    printable,
    require,
)
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Node, Scope, Tensor
from jaxonnx._export.recorded import Call
from jaxonnx._export.revisions import carry
from jaxonnx._export.translating import Translator
from jaxonnx._export.views import View, dense, view
from jaxonnx.model import Model

_WEIGHT = "jaxonnx weight "  # and its name, in the doc string of a tensor that is to be replaced


def record_model(
    model: Model, params: Mapping[str, Any], feeds: dict[str, Any], outputs: Sequence[str]
) -> list[Any]:
    """What the model gives for `outputs`, as one recorded call."""
    program = model._program
    if program.operators:
        names = listing([name for name, _ in program.operators])
        raise UnsupportedError(
            f"a model cannot be exported with your own functions for {names}. Load it without"
        )
    weights = {name: as_data(w, repr(name)) for name, w in program.weights(params, model.buffers).items()}
    # Inputs that are not traced become constants, since they may decide a shape.
    known = {name: np.asarray(x) for name, x in feeds.items() if not _is_data(x) and x is not None}
    traced = {name: as_data(x, f"input {name!r}") for name, x in feeds.items() if _is_data(x)}

    def function(*operands: Any) -> list[Any]:
        given = dict(zip(weights, operands))
        groups = {
            "params": {n: given[n] for n in model.params},
            "buffers": {n: given[n] for n in model.buffers},
        }
        inputs = feeds | dict(zip(traced, operands[len(weights) :]))
        # The file's random nodes need no key, and only the types of these results are read.
        with_weights = dataclasses.replace(model, **groups)  # type: ignore[arg-type]
        results = with_weights.run(inputs, outputs=outputs, key=jax.random.key(0))
        for name, y in results.items():
            if not hasattr(y, "dtype") or is_text(y):
                raise UnsupportedError(f"the output {name!r} is {describe(y)}; only arrays of numbers export")
        return [results[name] for name in outputs]

    def emit(translator: Translator, *operands: View) -> list[View]:
        tensors = [dense(translator.builder, x) for x in operands]
        fed = {name: translator.builder.constant(x) for name, x in known.items()}
        fed |= zip(traced, tensors[len(weights) :])
        return _Inliner(translator.builder, program, dict(zip(weights, tensors))).results(fed, outputs, types)

    for name in feeds:
        if program.contents.input_types.get(name, ValueType()).containers and feeds[name] is not None:
            raise UnsupportedError(f"the input {name!r} is no plain tensor, so the model cannot be exported")
    operands = [*weights.values(), *traced.values()]
    with RECORDER(None):
        types = _declared_types(model, traced, outputs, function, operands)
        types = types or jax.eval_shape(function, *operands)
    return Call(emit, types, function)(*operands)


def _declared_types(
    model: Model, feeds: Mapping[str, Any], outputs: Sequence[str], function: Any, operands: Sequence[Any]
) -> list[Any]:
    """The output types that a language model's file declares, if a trace at small sizes agrees with them.

    Such a model slices a table of positions, which JAX can trace for a free length only if that has an
    upper bound. Taking the declared types spares the user that constraint.
    """
    free = list(dict.fromkeys(size for x in feeds.values() for size in x.shape if is_symbolic(size)))
    has_tokens = any(is_integer(x.dtype) and is_symbolic(x.shape[1:]) for x in feeds.values())
    if not has_tokens or not all(str(size).isidentifier() for size in free):
        return []
    named = [(info.shape or (), feeds[info.name].shape) for info in model.inputs if info.name in feeds]
    sizes = {name: size for axes in named for name, size in zip(*axes) if isinstance(name, str)}
    declared = {info.name: info.shape for info in model.outputs if info.shape is not None}
    if not all(y in declared and all(isinstance(n, int) or n in sizes for n in declared[y]) for y in outputs):
        return []

    def small(shape: Sequence[Any]) -> tuple[int, ...]:
        return tuple(3 + 2 * free.index(size) if is_symbolic(size) else size for size in shape)

    shapes = [tuple(sizes[n] if isinstance(n, str) else n for n in declared[name]) for name in outputs]
    found = jax.eval_shape(function, *(jax.ShapeDtypeStruct(small(x.shape), x.dtype) for x in operands))
    agrees = [y.shape for y in found] == list(map(small, shapes))
    return [jax.ShapeDtypeStruct(shape, y.dtype) for shape, y in zip(shapes, found)] if agrees else []


def _is_data(x: Any) -> bool:
    """Whether an input is data. So is a JAX matrix that the function holds, which may be a weight."""
    is_weight = isinstance(x, jax.Array) and is_float(x.dtype) and x.ndim > 1
    return is_weight or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


class _Inliner:
    def __init__(self, builder: Builder, program: Program, weights: dict[str, Tensor]) -> None:
        self._builder, self._program = builder, program
        proto, built = program.rebuild()
        self._in_file = {name: original for original, name in program.renamed}
        self._stopped = {self._in_file.get(name, name) for name in program.contents.stop_gradient}
        if quantised := program.contents.quantised.values():  # quantise them again, as `save` does
            require(
                all(w.group for w in weights.values()), "dequantised weights that are computed", "stored ones"
            )
            proto = to_proto(program, {name: w.stored for name, w in weights.items()})
            built = build(proto, {}, dict(program.renamed))
            integers = {name for q in quantised for name in (q.values, q.scale, q.zero_point)}
            weights = {name: w for name, w in weights.items() if name not in integers}
        for name in weights.keys() & built.tensors.keys():
            built.tensors[name].doc_string = _WEIGHT + name
        types = program.contents.weight_types
        self._weights = {name: self._builder.cast(w, types[name].dtype) for name, w in weights.items()}
        for tie in program.ties:
            source = self._weights[tie.source]
            if tie.is_transposed:
                source = self._builder.transpose(source, range(len(source.shape))[::-1])
            self._weights[tie.name] = self._builder.reshape(source, tie.shape)
            if tie.name in built.tensors:
                built.tensors[tie.name].doc_string = _WEIGHT + tie.name
        self._proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        self._opsets = {domain_of(entry.domain): entry.version for entry in self._proto.opset_import}

    @functools.cached_property
    def _types(self) -> dict[str, ValueType]:
        """What inference can tell about the values of the main graph."""
        graph = onnx.shape_inference.infer_shapes(self._program.skeleton).graph
        stored = {t.name: ValueType((), element_type(t.data_type), tuple(t.dims)) for t in graph.initializer}
        return stored | {
            v.name: decode_type(v.type) for v in (*graph.value_info, *graph.output, *graph.input)
        }

    def results(self, feeds: dict[str, Tensor], outputs: Sequence[str], types: Sequence[Any]) -> list[View]:
        builder, graph = self._builder, self._proto.graph
        copies = {copy: self._weights[copy] for copy, _ in self._program.copies if copy in self._weights}
        given = {self._in_file.get(name, name): x for name, x in (copies | feeds).items()}
        for name, x in given.items():
            dtype = self._types.get(name, ValueType()).dtype
            given[name] = x if dtype is None else builder.cast(x, dtype)
        outputs = [self._in_file.get(name, name) for name in outputs]
        values: dict[str, Tensor] = dict(given)
        for value in graph.input:
            if value.name not in given and value.type.HasField("optional_type"):
                values[value.name] = absent = Tensor()
                builder.add(Node("Optional", [], {"type": value.type.optional_type.elem_type}, [absent]))
        self._graph(graph, values, given, self._types)
        for name, type_ in zip(outputs, types):
            values[name].shape = tuple(type_.shape)
        stopped = self._stopped | self._program.contents.detached_outputs
        results = (
            self._without_gradient(values[name]) if name in stopped else values[name] for name in outputs
        )
        return [view(builder.cast(y, type_.dtype)) for y, type_ in zip(results, types)]

    def _without_gradient(self, x: Tensor) -> Tensor:
        """What `load` knew from the file's names, as a node that says so by itself."""
        stopped = Tensor(x.dtype, x.shape)
        node = Node("Identity", [x], {}, [stopped], is_verbatim=True)
        node.is_imported, node.metadata = True, {STOP_GRADIENT: "1"}
        self._builder.add(node)
        return stopped

    def _stored(self, tensor: TensorProto) -> Tensor:
        is_weight = tensor.doc_string.startswith(_WEIGHT)
        weight = self._weights.get(tensor.doc_string.removeprefix(_WEIGHT)) if is_weight else None
        return weight or self._builder.constant(decode_tensor(tensor))

    def _graph(
        self,
        graph: GraphProto,
        values: MutableMapping[str, Tensor],
        given: Any,
        types: Mapping[str, ValueType],
    ) -> None:
        values.update({t.name: self._stored(t) for t in graph.initializer if t.name not in given})
        for proto in in_running_order(list(graph.node), set()):
            if proto.op_type == "Constant" and not domain_of(proto.domain):
                (form,) = proto.attribute
                is_tensor = form.HasField("t")
                made = [
                    self._stored(form.t)
                    if is_tensor
                    else self._builder.constant(constant_value(form, form.name))
                ]
            else:
                typed = [types.get(name, ValueType()) for name in proto.output]
                made = [Tensor(t.dtype, t.shape or (), name) for name, t in zip(proto.output, typed)]
                self._node(proto, values, made)
            values.update({name: y for name, y in zip(proto.output, made) if name not in given})

    def _node(self, proto: NodeProto, values: MutableMapping[str, Tensor], outputs: list[Tensor]) -> None:
        builder, domain = self._builder, domain_of(proto.domain)
        source = self._opsets.get(domain, 1)
        # An input that is missing here is not fed, and so no wanted output follows from it.
        inputs = [values.get(name) or Tensor() if name else None for name in proto.input]
        for position, (name, x) in enumerate(zip(proto.input, inputs)):
            if x and (
                name in self._stopped or (proto.output[0], position) in self._program.contents.detached[1]
            ):
                inputs[position] = self._without_gradient(x)
        named = [y if y.name else None for y in outputs]
        node = Node(proto.op_type, inputs, {}, named, domain=domain, name=str(proto.name), is_verbatim=True)
        node.is_imported, node.metadata = True, {entry.key: entry.value for entry in proto.metadata_props}
        old, new = (schema_of(domain, proto.op_type, opset) for opset in (source, builder.opset))
        is_same = (
            bool(domain) or not old or (new and new.since_version == old.since_version and not new.deprecated)
        )
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                node.attributes[attribute.name] = self._subgraph(attribute.g, values)
            else:
                node.attributes[attribute.name] = attribute if is_same else _decoded(attribute)
        try:
            if domain and builder.domains.setdefault(domain, source) != source:
                raise UnsupportedError(f"another model has another version of the domain {domain!r}")
            builder.add(node) if is_same else carry(builder, node, source)
        except UnsupportedError as error:
            reason = f"in the imported model, {printable(str(error))}"
            builder.add(Node("", inputs, {}, outputs, refusal=reason))

    def _subgraph(self, graph: GraphProto, outer: MutableMapping[str, Tensor]) -> Scope:
        stored = {tensor.name for tensor in graph.initializer}  # which old files list as inputs too
        inputs = [value for value in graph.input if value.name not in stored]
        values = ChainMap({value.name: Tensor() for value in inputs}, outer)
        with self._builder.inside(Scope([values[value.name] for value in inputs])) as scope:
            self._graph(graph, values, (), {})
        scope.outputs = [values.get(value.name) or Tensor() for value in graph.output]
        scope.declared = [_without_names(value.type) for value in (*inputs, *graph.output)]
        return scope


def _decoded(attribute: AttributeProto) -> Any:
    return attribute if attribute.HasField("tp") else decode_attribute(attribute)


def _without_names(type_: TypeProto) -> TypeProto:
    """The names of free axes are the imported file's own, and may mean something else in this one."""
    for size in type_.tensor_type.shape.dim:
        size.ClearField("dim_param")
    return type_
