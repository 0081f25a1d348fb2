"""A model's local functions, checked so that inlining them ends soon."""

import graphlib
from collections.abc import Iterable
from typing import TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto

from jaxonnx.convert.reading import all_graphs
from jaxonnx.errors import InvalidError, listing

MAX_DEPTH = 24  # subgraphs and function calls, one inside another
MAX_NODES = 1_000_000  # after inlining

FunctionKey: TypeAlias = tuple[str, str, str]


def call_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def local_functions(proto: ModelProto) -> dict[FunctionKey, FunctionProto]:
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    bodies = {key: _calls(function.node) for key, function in functions.items()}
    sizes: dict[FunctionKey, int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            sizes[key] = 1 + sum(sizes[call] for call in bodies.get(key, ()))
    except graphlib.CycleError as error:
        names = listing([name for _, name, _ in error.args[1][:-1]])
        raise InvalidError(f"the function {names} is recursive, which ONNX forbids") from None
    if sum(sizes.get(call, 1) for call in _calls(proto.graph.node)) > MAX_NODES:
        raise InvalidError(f"with its functions inlined the model has more than {MAX_NODES:,} nodes")
    return functions


def _calls(nodes: Iterable[NodeProto]) -> list[FunctionKey]:
    return [
        call_key(node) for node in (*nodes, *(node for graph in all_graphs(nodes) for node in graph.node))
    ]
