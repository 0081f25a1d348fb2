"""A program's immutable graph. Every value has one name, unique across all subgraphs."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxonnx._convert.files import ValueType
from jaxonnx._core import Operator, printable


def derived(name: str, role: str, number: int = 0) -> str:
    """A name for a value that a rewrite adds. No file has it, as a lone surrogate is not valid UTF-8."""
    return f"{name}\ud800{role}\ud801{number}"


def role_of(name: str) -> str:
    """What a derived name stands for; nothing for one from the file."""
    return " ".join(role.partition("\ud801")[0] for role in name.split("\ud800")[1:])


def in_file(name: str) -> str:
    """The file's name for a value, even if a rewrite has made a twin of it."""
    return name.partition("\ud800")[0]


def as_in_file(name: str) -> str:
    """That name, quoted for a message."""
    return repr(in_file(name))


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. An omitted input or output is the empty string."""

    name: str
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    # Positions of the inputs that ONNX gives one type; None if the operator has no schema.
    same_type: tuple[tuple[int, ...], ...] | None = None
    custom: bool = False

    @property
    def builtin_type(self) -> str:
        """The operator's name for analyses and rewrites, which must not match a user's own function."""
        domain, op_type = self.operator.domain, self.operator.op_type
        return "" if self.custom else f"{domain}::{op_type}" if domain else op_type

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

    def inputs_for(self, parameters: Collection[str]) -> list[str]:
        """The values that go to the named parameters of the operator."""
        named = zip(self.inputs, self.operator.inputs) if parameters else ()
        return [name for name, parameter in named if name and parameter in parameters]

    def __str__(self) -> str:
        label = as_in_file(self.name or next(filter(None, self.outputs), ""))
        return f"node {label} ({printable(self.operator.op_type)})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run."""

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

    def walk(self) -> Iterator[Node]:
        """Every node, each after those of its subgraphs."""
        for node in self.nodes:
            for graph in node.subgraphs.values():
                yield from graph.walk()
            yield node

    def mapped(self, rewrite: Callable[["Graph"], "Graph"]) -> "Graph":
        """Apply `rewrite` to every subgraph, innermost first, and then to this graph."""
        nodes = (
            replace(n, attributes={**n.attributes, **{k: g.mapped(rewrite) for k, g in n.subgraphs.items()}})
            if n.subgraphs
            else n
            for n in self.nodes
        )
        return rewrite(replace(self, nodes=tuple(nodes)))

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs."""
        return replace(self, nodes=self.between(self.inputs, self.outputs).nodes)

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
