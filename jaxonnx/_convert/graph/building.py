"""From a ModelProto to a graph: unique names, sorted nodes, inlined functions, operators looked up."""

import graphlib
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from jaxonnx._convert.files import (
    as_tensor,
    constant_value,
    decode_attribute,
    decode_sparse,
    decode_tensor,
    decode_type,
)
from jaxonnx._convert.graph import lookup
from jaxonnx._convert.graph.functions import MAX_DEPTH, FunctionKey, call_key, local_functions
from jaxonnx._convert.graph.nodes import Graph, Node
from jaxonnx._convert.graph.nonstandard import standard_attributes
from jaxonnx._convert.graph.records import NODE_RECORDS
from jaxonnx._core import OPERAND_ERRORS, InvalidError, listing, located, printable


@dataclass
class Built:
    """A model's graph, with the places in its proto that weights come from and are saved to."""

    graph: Graph = field(default_factory=lambda: Graph((), (), ()))
    tensors: dict[str, TensorProto] = field(default_factory=dict)  # initializers and Constant nodes
    from_constant_nodes: set[str] = field(default_factory=set)
    literals: dict[str, np.ndarray] = field(default_factory=dict)  # never weights
    replaced: set[tuple[str, str, str]] = field(default_factory=set)  # the user's nodes: domain, type, name
    unsupported: Counter[str] = field(default_factory=Counter)
    oldest_unsupported_opset: int = lookup.OLDEST_OPSET  # of ai.onnx


@dataclass(frozen=True)
class _Scope:
    names: MutableMapping[str, str]  # the file's name -> the unique one
    opsets: Mapping[str, int]
    depth: int = 0
    call: Mapping[str, "_Given"] | None = None  # inside a function: the attributes of the call
    prefix: str = ""


class _Given(NamedTuple):
    """An attribute, and the scope that it was written in: a caller's, if it came by reference."""

    attribute: AttributeProto
    scope: _Scope


def build(proto: ModelProto, functions: lookup.Custom, renamed: Mapping[str, str] | None = None) -> Built:
    """`renamed` maps unique names to those that the graph has in their place. The proto keeps its own."""
    builder = _Builder(proto, functions, renamed or {})
    if not proto.opset_import:
        raise InvalidError("the model imports no opset: it is cut off, or was written without one")
    builder.built.graph = builder.graph(proto.graph, _Scope({}, _opsets(proto)))
    return builder.built


def _opsets(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {lookup.domain_of(entry.domain): entry.version for entry in proto.opset_import}


class _Builder:
    def __init__(self, proto: ModelProto, functions: lookup.Custom, renamed: Mapping[str, str]) -> None:
        self.built = Built()
        self.custom, self.renamed = functions, renamed
        self.functions: dict[FunctionKey, FunctionProto] = local_functions(proto)
        self.repeats: Counter[str] = Counter()
        self.decoded: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        # The main graph's names are the ones that users know, so subgraphs give way to them.
        self.taken = set(_defined(proto.graph))

    def define(self, name: str, scope: _Scope) -> str:
        if not name:
            return ""
        if not isinstance(name, str):
            raise InvalidError(f"the name {name!r} is not valid UTF-8")
        unique = name
        if scope.depth:
            unique = wanted = scope.prefix + name
            while unique in self.taken:
                self.repeats[wanted] += 1
                unique = f"{wanted}#{self.repeats[wanted] + 1}"
            self.taken.add(unique)
        scope.names[name] = self.renamed.get(unique, unique)
        return scope.names[name]

    def once(self, decode: Callable[..., Any], message: Any, *arguments: str) -> Any:
        """`decode(message, ...)`, shared by all the calls of the function that holds the message."""
        key = (decode, id(message), *arguments)
        if key not in self.decoded:
            self.decoded[key] = (decode(message, *arguments), message)  # keeping it alive keeps its id
        return self.decoded[key][0]

    def graph(self, proto: GraphProto, outer: _Scope) -> Graph:
        scope = replace(outer, names=ChainMap({}, outer.names) if outer.depth else {})
        for sparse in proto.sparse_initializer:
            proto.initializer.append(numpy_helper.from_array(decode_sparse(sparse), sparse.values.name))
        proto.ClearField("sparse_initializer")
        local = {value.name: self.define(value.name, scope) for value in proto.input}
        for tensor in proto.initializer:
            if tensor.name not in local:
                local[tensor.name] = self.define(tensor.name, scope)
            self.store(local[tensor.name], tensor, scope)
        nodes = self.nodes(proto.node, scope, local)
        return Graph(
            tuple(local[value.name] for value in proto.input),
            tuple(_resolve(value.name, scope, "an output of the graph") for value in proto.output),
            tuple(nodes),
            tuple(decode_type(value.type) for value in proto.output),
        )

    def store(self, name: str, tensor: TensorProto, scope: _Scope) -> None:
        if scope.call is None:
            self.built.tensors[name] = tensor
        else:  # every call of a function shares its tensors, so they cannot be saved apart
            self.built.literals[name] = self.once(decode_tensor, tensor)

    def nodes(self, unsorted: Iterable[NodeProto], scope: _Scope, defined: Iterable[str]) -> list[Node]:
        if scope.depth > MAX_DEPTH:
            raise InvalidError(f"subgraphs and functions are nested more than {MAX_DEPTH} deep")
        nodes: list[Node] = []
        for proto in in_running_order(list(unsorted), set(defined)):
            try:
                nodes += self.node(proto, scope)
            except OPERAND_ERRORS as error:
                label = proto.name or next(iter(proto.output), "")
                raise located(error, f"node {label!r} ({printable(proto.op_type)})") from error
        return nodes

    def node(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        domain, op_type = lookup.domain_of(proto.domain), proto.op_type
        opset = scope.opsets.get(domain, 1)
        inputs = [name and _resolve(name, scope, "an input") for name in proto.input]
        bound = _attributes(proto, scope)
        given = {name: attribute for name, (attribute, _) in bound.items()}
        label = scope.prefix + str(proto.name or next(filter(None, proto.output), ""))
        is_replaceable = self.custom and (domain, op_type) != ("", "Constant")
        key = lookup.custom_key(self.custom, domain, op_type, label) if is_replaceable else None
        custom = lookup.custom(self.custom[key], domain, op_type, opset) if key is not None else None
        if custom:
            self.built.replaced.add((domain, op_type, label))
        if not custom and call_key(proto) in self.functions:
            return self.inline(self.functions[call_key(proto)], proto, inputs, bound, scope)
        if (domain, op_type) == ("", "Constant"):
            self.constant(proto, given, scope)
            return []
        count = max((i + 1 for i, name in enumerate(proto.output) if name), default=0)
        found = custom or lookup.builtin(domain, op_type, opset, count)
        if not count:
            return []
        if found and not custom:
            try:
                lookup.check_node(proto, given, found, opset)
            except InvalidError as error:
                raise InvalidError(f"{error}{'' if domain else lookup.opset_advice(opset)}") from None
        inner = replace(scope, depth=scope.depth + 1)
        attributes = {lookup.snake_case(name): self.attribute(value, scope) for name, value in bound.items()}
        outputs = tuple(self.define(name, scope) for name in proto.output)
        if not found:
            self.built.unsupported[f"{lookup.qualified(domain, op_type)} (opset {opset})"] += 1
            if not domain:
                self.built.oldest_unsupported_opset = min(self.built.oldest_unsupported_opset, opset)
            return []
        if attributes and not custom:
            stored = ChainMap[str, Any](self.built.tensors, self.built.literals)
            attributes = standard_attributes(proto, opset, attributes, stored)
        # What old revisions give as attributes, new ones give as inputs.
        for position, name in enumerate(() if custom else found.inputs):
            if name in attributes:
                inputs += [""] * (position + 1 - len(inputs))
                inputs[position] = self.define(f"{proto.name or op_type}.{name}", replace(inner, names={}))
                self.built.literals[inputs[position]] = as_tensor(attributes.pop(name))
        tied = lookup.same_type(domain, op_type, opset, len(proto.input))
        metadata = {
            entry.key: str(entry.value) for entry in proto.metadata_props if entry.key in NODE_RECORDS
        }
        name = scope.prefix + str(proto.name)
        return [Node(name, found, tuple(inputs), outputs, attributes, tied, bool(custom), metadata)]

    def attribute(self, given: _Given, scope: _Scope) -> Any:
        if not given.attribute.HasField("g"):
            return self.once(decode_attribute, given.attribute)
        if given.scope is not scope:  # a graph from a caller, which may read the caller's values too
            names = ChainMap(scope.names, given.scope.names)
            scope = replace(scope, names=names, call=given.scope.call or {})
        return self.graph(given.attribute.g, replace(scope, depth=scope.depth + 1))

    def constant(self, proto: NodeProto, given: dict[str, AttributeProto], scope: _Scope) -> None:
        if len(given) != 1 or len(proto.output) != 1:
            raise InvalidError(
                f"found {len(given)} attributes and {len(proto.output)} outputs, expected one each"
            )
        name, ((form, attribute),) = self.define(proto.output[0], scope), given.items()
        if attribute.HasField("t"):
            self.store(name, attribute.t, scope)
            self.built.from_constant_nodes.add(name)
        else:
            self.built.literals[name] = self.once(constant_value, attribute, form)

    def inline(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: list[str],
        given: dict[str, _Given],
        outer: _Scope,
    ) -> list[Node]:
        defaults = {a.name: _Given(a, _Scope({}, outer.opsets)) for a in function.attribute_proto}
        if unknown := sorted(given.keys() - defaults.keys() - set(function.attribute)):
            raise InvalidError(
                f"found the attributes {listing(unknown)}, which the function does not declare"
            )
        if len(inputs) > len(function.input) or len(call.output) > len(function.output):
            raise InvalidError("found more inputs or outputs than the function declares")
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs))
        prefix = f"{outer.prefix}{call.name or function.name}/"
        scope = _Scope(
            names, {**outer.opsets, **_opsets(function)}, outer.depth + 1, defaults | given, prefix
        )
        nodes = self.nodes(function.node, scope, function.input)
        identity = lookup.newest("Identity")
        for inner, name in zip(function.output, call.output):
            result = _resolve(inner, scope, "an output of the function")
            nodes.append(Node(prefix + inner, identity, (result,), (self.define(name, outer),)))
        return nodes


def _resolve(name: str, scope: _Scope, role: str) -> str:
    if name not in scope.names:
        raise InvalidError(f"{name!r} is {role}, but it is undefined: no node, input or initializer gives it")
    return scope.names[name]


def _attributes(proto: NodeProto, scope: _Scope) -> dict[str, _Given]:
    """A node's attributes, with references to those of the enclosing call filled in."""
    call = scope.call or {}
    return {
        attribute.name: call[attribute.ref_attr_name] if attribute.ref_attr_name else _Given(attribute, scope)
        for attribute in proto.attribute
        if not attribute.ref_attr_name or attribute.ref_attr_name in call
    }


def _defined(graph: GraphProto) -> list[str]:
    stored = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return [value.name for value in (*graph.input, *stored)] + [o for node in graph.node for o in node.output]


def free_names(node: NodeProto) -> set[str]:
    """What a node reads from the graph around it, through its subgraphs too."""
    names = set(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        used = {value.name for value in graph.output}.union(*map(free_names, graph.node))
        names |= used.difference(_defined(graph))
    return names


def in_running_order(nodes: list[NodeProto], defined: set[str]) -> list[NodeProto]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in defined:
                raise InvalidError(f"the value {name!r} is defined twice")
            producers[name] = index
    needs = {i: [producers[n] for n in free_names(node) if n in producers] for i, node in enumerate(nodes)}
    if all(earlier < index for index, all_earlier in needs.items() for earlier in all_earlier):
        return nodes
    try:
        return [
            nodes[i]
            for i in graphlib.TopologicalSorter({i: sorted(n) for i, n in needs.items()}).static_order()
        ]
    except graphlib.CycleError as error:
        cycle = [nodes[i].name or nodes[i].output[0] for i in error.args[1][:-1]]
        raise InvalidError(f"the graph has a cycle through the nodes {listing(cycle)}") from None
