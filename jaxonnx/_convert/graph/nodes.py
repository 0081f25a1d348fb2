"""A program's immutable graph. Every value has one name, unique across all subgraphs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxonnx._convert.files import ValueType
from jaxonnx._core import Operator, printable
from jaxonnx._kernels import ELEMENTWISE

# Elementwise operators besides those that declare it in order to take the channels last.
_ALSO_ELEMENTWISE = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh", "Expm1", "Log1p", "Shrink", "Mod"),
    *("Ceil", "Floor", "Round", "Sign", "Cast", "CastLike", "IsInf", "IsNaN", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor", "Not"),
    *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
}


def derived(name: str, role: str, number: int = 0) -> str:
    """A name for a value that a pass adds. No file has it, as a lone surrogate is not valid UTF-8."""
    return name and f"{name}\ud800{role}\ud801{number or ''}"


def role_of(name: str) -> str:
    """What a derived name stands for; nothing for one from the file."""
    return " ".join(role.partition("\ud801")[0] for role in name.split("\ud800")[1:])


def in_file(name: str) -> str:
    """The file's name for the value that `name` is, or is derived from."""
    return name.partition("\ud800")[0]


def as_in_file(name: str) -> str:
    """That name, quoted for a message."""
    return repr(in_file(name))


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. An omitted input or output is the empty string.

    Attributes:
        same_type: The positions of inputs that ONNX gives one type; None if the operator has no schema.
        custom: The operator is a user's own function.
        metadata: What the exporter recorded about the node. `records.py` reads it.
        origin: For a node that a pass has made, the file's node that it stands for.
    """

    name: str
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    same_type: tuple[tuple[int, ...], ...] | None = None
    custom: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)
    origin: "Node | None" = None

    @property
    def builtin_type(self) -> str:
        """The operator's name for analyses and rewrites, which must not match a user's own function."""
        domain, op_type = self.operator.domain, self.operator.op_type
        return "" if self.custom else f"{domain}::{op_type}" if domain else op_type

    @property
    def is_elementwise(self) -> bool:
        """Whether the inputs broadcast, and each element of the result follows from one of each."""
        is_listed = self.operator.channels_last is ELEMENTWISE or self.builtin_type in _ALSO_ELEMENTWISE
        return is_listed and not self.custom and not self.operator.static

    @property
    def label(self) -> str:
        """What users know the node by: its name in the file, or else that of its result."""
        node = self.origin or self
        return in_file(node.name or next(filter(None, node.outputs), ""))

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        """The operator's function, given the attributes."""
        given = functools.partial(self.operator.function, **self.attributes)
        return given() if self.operator.is_prepared else given

    @functools.cached_property
    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @functools.cached_property
    def reads(self) -> tuple[str, ...]:
        """The inputs, and the outer values that subgraphs use."""
        captured = (name for graph in self.subgraphs.values() for name in graph.captures)
        return tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))

    @functools.cached_property
    def values_read(self) -> tuple[str, ...]:
        """What the node reads more of than its shape and type."""
        declared = self.operator
        if not declared.metadata:
            return self.reads
        return tuple(self.inputs_for({*declared.inputs} - {*declared.metadata}))

    def inputs_for(self, parameters: Collection[str]) -> list[str]:
        """The values that go to the named parameters of the operator."""
        named = zip(self.inputs, self.operator.inputs) if parameters else ()
        return [name for name, parameter in named if name and parameter in parameters]

    def with_inputs(self, changed: Mapping[int, str]) -> "Node":
        """The node with other values at these positions."""
        return replace(self, inputs=tuple(changed.get(i, name) for i, name in enumerate(self.inputs)))

    def __str__(self) -> str:
        return f"node {self.label!r} ({printable((self.origin or self).operator.op_type)})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. The lookups cover its subgraphs too."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    output_types: tuple[ValueType, ...] = ()

    @functools.cached_property
    def captures(self) -> tuple[str, ...]:
        """What the graph uses but does not define: outer values, and stored tensors."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        used = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple(dict.fromkeys(name for name in used if name not in defined))

    @functools.cached_property
    def all_nodes(self) -> tuple[Node, ...]:
        """Every node, each after those of its subgraphs."""
        nodes: list[Node] = []
        for node in self.nodes:
            for graph in node.subgraphs.values():
                nodes += graph.all_nodes
            nodes.append(node)
        return tuple(nodes)

    @functools.cached_property
    def all_outputs(self) -> frozenset[str]:
        inner = (graph.outputs for node in self.all_nodes for graph in node.subgraphs.values())
        return frozenset(self.outputs).union(*inner)

    @functools.cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.builtin_type for node in self.all_nodes)

    @functools.cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.all_nodes for name in node.outputs if name}

    @functools.cached_property
    def readers(self) -> dict[str, list[tuple[Node, int]]]:
        """For each value, the nodes that read more than its shape, with the input's position."""
        readers = defaultdict(list)
        for node in self.all_nodes:
            for position, name in enumerate(node.inputs):
                if name and node.operator.input_name(position) not in node.operator.metadata:
                    readers[name].append((node, position))
        return readers

    def uses(self, name: str) -> list[tuple[Node, int]]:
        """The readers that compute with a value, behind any that only move or retype it."""
        uses, values, seen = [], [name], set()
        for value in values:
            for node, position in self.readers[value]:
                moves = node.operator.rearranges or node.operator.op_type == "DequantizeLinear"
                if not moves or (position and node.operator.op_type != "Concat"):
                    uses.append((node, position))
                elif node not in seen:
                    seen.add(node)
                    values += node.outputs
        return uses

    def source_of(self, name: str, *op_types: str) -> str:
        """The value that `name` is moved or retyped from: by any operators, or only by these."""
        while (node := self.producers.get(name)) and node.operator.rearranges:
            if op_types and node.builtin_type not in op_types:
                break
            name = node.inputs[0]
        return name

    def upstream(self, names: Iterable[str], through: Callable[[Node], object]) -> set[str]:
        """`names`, and all the values that they are computed from by nodes for which `through` holds."""
        found = set(names) - {""}
        for node in reversed(self.all_nodes if found else ()):
            if not found.isdisjoint(node.outputs) and through(node):
                found.update(node.values_read)
        return found

    def mapped(self, rewrite: Callable[["Graph"], "Graph"]) -> "Graph":
        """Apply `rewrite` to every subgraph, innermost first, and then to this graph."""
        return rewrite(self._with_nodes(_with_subgraphs(n, lambda g: g.mapped(rewrite)) for n in self.nodes))

    def replacing(self, rewrite: Callable[[Node], Iterable[Node] | None]) -> "Graph":
        """Put what `rewrite` gives in each node's place, in the order of `all_nodes`. None keeps the node."""
        nodes: list[Node] = []
        for node in self.nodes:
            node = _with_subgraphs(node, lambda graph: graph.replacing(rewrite))
            nodes += [node] if (new := rewrite(node)) is None else new
        return self._with_nodes(nodes)

    def _with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        """A graph that has not changed stays the same object, and so keeps its lookups."""
        return self if (new := tuple(nodes)) == self.nodes else replace(self, nodes=new)

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs."""
        return self.mapped(lambda graph: graph._with_nodes(graph.between(graph.inputs, graph.outputs).nodes))

    def between(self, inputs: Collection[str], outputs: tuple[str, ...]) -> "Graph":
        """The part that computes `outputs` once the values `inputs` are given."""
        given, needed, kept = set(inputs), set(outputs), []
        for node in reversed(self.nodes):
            if not any(name in needed and name not in given for name in node.outputs):
                continue
            if not given.isdisjoint(node.outputs):
                node = replace(node, outputs=tuple("" if name in given else name for name in node.outputs))
            kept.append(node)
            needed.update(node.reads)
        return Graph(tuple(inputs), outputs, tuple(reversed(kept)))


def _with_subgraphs(node: Node, rewrite: Callable[[Graph], Graph]) -> Node:
    if not node.subgraphs:
        return node
    new = {name: rewrite(graph) for name, graph in node.subgraphs.items()}
    return node if new == node.subgraphs else replace(node, attributes={**node.attributes, **new})
