"""A model's local functions, checked so that inlining them ends soon and fits in memory."""

import graphlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto

from jaxonnx._convert.files import graphs_of, sparse_tensors_of
from jaxonnx._core import InvalidError, listing

MAX_DEPTH = 24  # subgraphs and function calls, one inside another
MAX_NODES = 1_000_000  # after inlining
MAX_SPARSE_ELEMENTS = 2**28  # in all sparse tensors together, after inlining

FunctionKey: TypeAlias = tuple[str, str, str]
_Part: TypeAlias = GraphProto | NodeProto | AttributeProto


@dataclass
class _Size:
    """What a body comes to, once the functions that it calls are inlined."""

    nodes: int = 0
    sparse_elements: int = 0
    references: Counter[str] = field(default_factory=Counter)  # uses of each attribute of its own call


def call_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def local_functions(proto: ModelProto) -> dict[FunctionKey, FunctionProto]:
    """The functions by what calls them. Refuses a model that is past the limits, before anything is built."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    calls = {key: _calls(function) & functions.keys() for key, function in functions.items()}
    sizes: dict[FunctionKey, _Size] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = _size(functions[key].node, functions, sizes)
    except graphlib.CycleError as error:
        names = listing([name for _, name, _ in error.args[1][:-1]])
        raise InvalidError(f"the function {names} is recursive, which ONNX forbids") from None
    total = _size([proto.graph], functions, sizes)
    if total.nodes > MAX_NODES:
        raise InvalidError(f"with its functions inlined the model has more than {MAX_NODES:,} nodes")
    if total.sparse_elements > MAX_SPARSE_ELEMENTS:
        raise InvalidError("made dense, the model's sparse tensors have more than 2**28 elements in all")
    return functions


def _calls(function: FunctionProto) -> set[FunctionKey]:
    def inside(attributes: Iterable[AttributeProto]) -> list[NodeProto]:
        return [node for attribute in attributes for graph in graphs_of(attribute) for node in graph.node]

    nodes = [*function.node, *inside(function.attribute_proto)]
    for node in nodes:
        nodes += inside(node.attribute)
    return set(map(call_key, nodes))


def _size(
    parts: Iterable[_Part], functions: Mapping[FunctionKey, FunctionProto], sizes: Mapping[FunctionKey, _Size]
) -> _Size:
    total, pending = _Size(), [(part, 1) for part in parts]
    while pending and total.nodes <= MAX_NODES:
        part, times = pending.pop()
        if isinstance(part, GraphProto):
            total.sparse_elements += times * _elements(part.sparse_initializer)
            pending += [(node, times) for node in part.node]
        elif isinstance(part, AttributeProto) and part.ref_attr_name:
            total.references[part.ref_attr_name] += times
        elif isinstance(part, AttributeProto):
            total.sparse_elements += times * _elements(sparse_tensors_of(part))
            pending += [(graph, times) for graph in graphs_of(part)]
        elif (called := sizes.get(call_key(part))) is None:
            total.nodes += times
            pending += [(attribute, times) for attribute in part.attribute]
        else:
            total.nodes += times * (1 + called.nodes)
            total.sparse_elements += times * called.sparse_elements
            given = {attribute.name for attribute in part.attribute if not attribute.ref_attr_name}
            defaults = (a for a in functions[call_key(part)].attribute_proto if a.name not in given)
            pending += [(a, times * max(called.references[a.name], 1)) for a in (*part.attribute, *defaults)]
    return total


def _elements(tensors: Iterable[SparseTensorProto]) -> int:
    return sum(abs(math.prod(tensor.dims)) for tensor in tensors)
