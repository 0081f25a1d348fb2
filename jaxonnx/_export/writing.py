"""From the built graph to a ModelProto."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TypeProto, helper, numpy_helper

from jaxonnx._convert.graph import schema_of
from jaxonnx._core import __version__, is_symbolic
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Node, Scope, Tensor, running_order

_SCALARS: dict[Any, Any] = {AttributeProto.INT: int, AttributeProto.FLOAT: float}
_LISTS: dict[Any, Any] = {AttributeProto.INTS: int, AttributeProto.FLOATS: float, AttributeProto.STRINGS: str}


def write(builder: Builder, output_names: Sequence[str], weights: Sequence[Tensor]) -> onnx.ModelProto:
    """The builder's main graph as a file. Each weight's doc string says whether it trains."""
    main = builder.scopes[0]
    writer = _Writer(builder, output_names, weights)
    opsets = {"": builder.opset} | {d: builder.domains[d] for d in sorted(writer.domains - {""})}
    model = helper.make_model(
        GraphProto(name="main"),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=helper.find_min_ir_version_for([helper.make_opsetid("", builder.opset)]),
        producer_name="jaxonnx",
        producer_version=__version__,
    )
    writer.fill(model.graph, main)
    for tensor, stored_name in writer.names.items():
        if tensor.group:
            proto = model.graph.initializer.add()
            proto.CopyFrom(numpy_helper.from_array(np.asarray(tensor.stored), stored_name))
            proto.doc_string = "" if tensor.group == "constant" else tensor.group
    return model


class _Writer:
    def __init__(self, builder: Builder, output_names: Sequence[str], weights: Sequence[Tensor]) -> None:
        self._opset, self._main = builder.opset, builder.scopes[0]
        self.names: dict[Tensor, str] = {}
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._node_names: set[str] = set()
        for tensor, name in zip(self._main.outputs, output_names):
            tensor.name = name
        for tensor in (*self._main.inputs, *self._main.outputs, *weights):
            self._name(tensor)
        self._nodes: dict[Scope | None, list[Node]] = defaultdict(list)
        for node in running_order(self._main.outputs):
            self._nodes[node.scope].append(node)
        self.domains = {node.domain for nodes in self._nodes.values() for node in nodes}

    def _unique(self, wanted: str, taken: set[str]) -> str:
        name = wanted
        while name in taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        taken.add(name)
        return name

    def _name(self, tensor: Tensor | None) -> str:
        if tensor and tensor not in self.names:
            stem = tensor.node.op_type.lower() if tensor.node else tensor.group or "state"
            self.names[tensor] = self._unique(tensor.name or stem, self._taken)
        return self.names[tensor] if tensor else ""

    def fill(self, graph: GraphProto, scope: Scope) -> None:
        tensors = [*scope.inputs, *scope.outputs]
        types = scope.declared or [_type(tensor, scope is self._main) for tensor in tensors]
        for position, (tensor, type_) in enumerate(zip(tensors, types)):
            (graph.input if position < len(scope.inputs) else graph.output).add(
                name=self._name(tensor), type=type_
            )
        for node in self._nodes[scope]:
            inputs, outputs = list(map(self._name, node.inputs)), list(map(self._name, node.outputs))
            name = self._unique(node.name or next(filter(None, outputs)), self._node_names)
            proto = graph.node.add(
                op_type=node.op_type, domain=node.domain, name=name, input=inputs, output=outputs
            )
            helper.set_metadata_props(proto, node.metadata)
            for key, value in node.attributes.items():
                self._add_attribute(proto, key, value)

    def _add_attribute(self, node: NodeProto, name: str, value: Any) -> None:
        if isinstance(value, Scope):
            attribute = node.attribute.add(name=name, type=AttributeProto.GRAPH)
            attribute.g.name = f"{node.name}_{name}"
            self.fill(attribute.g, value)
        elif isinstance(value, AttributeProto):
            node.attribute.append(value)
        else:
            schema = schema_of("", node.op_type, self._opset)
            assert schema
            kind: Any = int(schema.attributes[name].type)  # type: ignore[call-overload]
            if kind in _LISTS:
                value = list(map(_LISTS[kind], np.ravel(value)))
            elif kind == AttributeProto.TENSOR:
                value = numpy_helper.from_array(value)
            node.attribute.append(
                helper.make_attribute(name, _SCALARS.get(kind, lambda x: x)(value), attr_type=kind)
            )


def give_outputs_their_own_nodes(main: Scope) -> None:
    """ONNX wants each output of a graph to come from a node in that graph, and to be no other output."""
    attributes = [value for node in running_order(main.outputs) for value in node.attributes.values()]
    for scope in (main, *(value for value in attributes if isinstance(value, Scope))):
        for position, y in enumerate(scope.outputs):
            if not y.node or y.node.scope is not scope or y in scope.outputs[:position]:
                scope.outputs[position] = copy = Tensor(y.dtype, y.shape)
                copy.node = Node("Identity", [y], {}, [copy], scope)


def _type(tensor: Tensor, names_axes: bool) -> TypeProto:
    shape = [(str(n) if names_axes else None) if is_symbolic(n) else int(n) for n in tensor.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
