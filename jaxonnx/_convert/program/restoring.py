"""Giving back the weights that PyTorch's default exporter optimised away, from the calls that it recorded.

It stores equal tensors once, such as the ones and zeros of fresh norms, and drops a bias that is zero.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from jaxonnx._convert.graph import (
    Graph,
    Node,
    Slot,
    TensorRecords,
    source_calls,
    source_module,
    source_variables,
)
from jaxonnx._convert.program.naming import before_quantising
from jaxonnx._convert.program.notes import Choice, Notes
from jaxonnx._core import element_type, is_float, require

MAX_RESTORED_ELEMENTS = 2**28


def restore_weights(proto: ModelProto, graph: Graph, records: TensorRecords, notes: Notes) -> bool:
    """Edit `proto`, and list what was added in `notes`. Says whether anything was."""
    if not records.by_variable:
        return False
    restorer = _Restorer(proto, graph, records, notes)
    for name, attributes in restorer.readings().items():
        restorer.separate(name, attributes)
    for call, nodes in restorer.calls.items():
        if len(nodes) == 1 and len(nodes[0].inputs) == 2 and call.layout(nodes[0]) == (0, 1, 2):
            restorer.add_bias(nodes[0], records.by_variable.get(call.argument(2).removeprefix("%"), ""))
    return bool(restorer.added)


class _Restorer:
    def __init__(self, proto: ModelProto, graph: Graph, records: TensorRecords, notes: Notes) -> None:
        self.proto, self.graph, self.records, self.notes = proto, graph, records, notes
        self.stored = {t.name: t for t in proto.graph.initializer if is_float(element_type(t.data_type))}
        self.node_protos = {node.output[0]: node for node in proto.graph.node if node.output}
        self.calls = source_calls(node for node in graph.nodes if node.outputs[0] in self.node_protos)
        self.variables = {name: variable for variable, name in records.by_variable.items()}
        self.in_file = {before_quantising(t.name) for t in proto.graph.initializer}.union(
            *records.folded_from.values()
        )
        called = {records.by_variable.get(variable) for call in self.calls for variable in call.variables}
        # The exporter has computed something from these, and merged that with an equal tensor.
        self.untraced = [
            name for name in records.attributes if name not in self.in_file and name not in called
        ]
        self.taken = {*graph.inputs, *graph.captures, *graph.producers, *self.stored}
        self.added: dict[str, int] = {}  # with their sizes

    def readings(self) -> dict[str, dict[str, list[Slot]]]:
        """For each stored tensor, its readers by the attribute that they stand for. "" is a literal."""
        meant: dict[Slot, str] = {}
        for call, nodes in self.calls.items():
            if not all(self.stored.keys().isdisjoint(node.inputs) for node in nodes):
                meant |= source_variables(call, nodes, self._variable_of, self._is_literal)
        readings: dict[str, dict[str, list[Slot]]] = {}
        for name in self.stored:
            own, found = self.records.attribute_of(name), readings.setdefault(name, defaultdict(list))
            behind = {"": "", name: own}  # the attribute behind each variable that is none itself
            for slot in self.graph.readers[name]:
                variable = meant.get(slot, name)
                if variable not in behind:
                    behind[variable] = self.records.by_variable.get(variable) or self._untraced(
                        own, slot[0], variable
                    )
                found[behind[variable]].append(slot)
        return readings

    def _variable_of(self, name: str) -> str:
        made = source_calls([self.graph.producers[name]] if name in self.graph.producers else ())
        return next(iter(made)).result if made else self.variables.get(name, name)

    def _is_literal(self, name: str) -> bool:
        return (
            name not in self.graph.producers
            and name not in self.graph.inputs
            and not self.records.attribute_of(name)
        )

    def _untraced(self, own: str, reader: Node, variable: str) -> str:
        """The attribute of the reader's module that has left no other trace, if there is one; else `own`."""
        module, (own_module, _, leaf) = source_module(reader), own.rpartition(".")
        choices = [name for name in self.untraced if name.rpartition(".")[0] == module]
        if not own or not choices or (module == own_module and variable.startswith("detach")):
            return own
        self.untraced.remove(found := min(choices, key=lambda name: not name.endswith(leaf)))
        return found

    def separate(self, name: str, attributes: dict[str, list[Slot]]) -> None:
        kinds = {attribute: self.records.attributes.get(attribute, "constant") for attribute in attributes}
        if len(attributes) < 2 or set(kinds.values()) == {"constant"}:
            return
        own = self.records.attribute_of(name)
        keeper = own if own in attributes else next(iter(attributes))
        for attribute, slots in attributes.items():
            new = (
                name
                if attribute == keeper
                else self._add(attribute or f"{name}#literal", self.stored[name], name)
            )
            self._connect(slots, new)
            if kinds[attribute] == "constant" and (attribute or new != name):
                # As a buffer it can take the value that a checkpoint has for the merged tensor.
                self.notes.groups[new] = Choice("buffer", "fixed, and merged by the exporter with a weight")

    def add_bias(self, node: Node, attribute: str) -> None:
        weight, op_type = self.stored.get(node.inputs[1]), node.builtin_type
        if not attribute or attribute in self.in_file or weight is None or len(weight.dims) < 2:
            return
        if attribute not in self.added:
            is_first = op_type == "Conv" or node.attributes.get("trans_b")
            size = weight.dims[0] if is_first else weight.dims[1] * node.attributes.get("group", 1)
            require(0 <= size <= MAX_RESTORED_ELEMENTS, f"a bias of {size} elements", "at most 2**28")
            zeros = numpy_helper.from_array(np.zeros(size, element_type(weight.data_type)))
            attribute = self._add(attribute, zeros, "")
        self._connect([(node, 2)], attribute)

    def _add(self, wanted: str, tensor: TensorProto, merged_with: str) -> str:
        name, number = wanted, 1
        while name in self.taken:
            name, number = f"{wanted}#{number + 1}", number + 1
        self.taken.add(name)
        self.added[name] = int(np.prod(tensor.dims))
        require(
            sum(self.added.values()) <= MAX_RESTORED_ELEMENTS,
            "more in merged weights",
            "at most 2**28 elements",
        )
        self.notes.restored[name] = merged_with
        copy = self.proto.graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name = name
        return name

    def _connect(self, slots: Iterable[Slot], name: str) -> None:
        for node, position in slots:
            if (proto := self.node_protos.get(node.outputs[0])) is not None:
                proto.input.extend([""] * (position + 1 - len(proto.input)))
                proto.input[position] = name
