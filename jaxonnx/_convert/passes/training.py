"""Switching BatchNormalization and Dropout to training, whatever mode the file was exported in."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from jaxonnx._convert.graph import Graph, Node, derived, newest
from jaxonnx._core import UnsupportedError

_ON = derived("training_mode", "on")


def in_training_mode(
    graph: Graph, constants: dict[str, Any], buffers: Collection[str]
) -> tuple[Graph, tuple[str, ...]]:
    constants[_ON] = np.array(True)
    graph = graph.mapped(lambda part: replace(part, nodes=tuple(map(_dropping, part.nodes))))
    stored = {name: name for name in buffers}  # a value -> the buffer that it is, perhaps cast
    latest: dict[str, str] = {}  # a buffer -> its newest value, for a layer that runs twice
    nodes = []
    for node in graph.nodes:
        if node.builtin_type in ("Identity", "Cast") and node.inputs[0] in stored:
            stored[node.outputs[0]] = stored[node.inputs[0]]
        for inner in (inner for body in node.subgraphs.values() for inner in body.walk()):
            if inner.builtin_type == "BatchNormalization":
                raise UnsupportedError(f"{inner} is inside control flow, where it cannot train. Use apply")
        if node.builtin_type == "BatchNormalization":
            if not node.attributes.get("spatial", 1):
                raise UnsupportedError(f"{node} has spatial=0, with which it cannot train. Use apply")
            statistics = node.inputs[3:5]
            declared = (*node.outputs, "", "")[1:3]
            new = [
                name or derived(node.outputs[0], role) for name, role in zip(declared, ("mean", "variance"))
            ]
            kept = {
                name: node.attributes[name] for name in ("epsilon", "momentum") if name in node.attributes
            }
            node = replace(
                node,
                operator=newest("BatchNormalization", 3),
                inputs=(*node.inputs[:3], *(latest.get(stored.get(name, ""), name) for name in statistics)),
                outputs=(node.outputs[0], *new),
                attributes={**kept, "training_mode": 1},
                same_type=(),  # running statistics keep their own type
            )
            latest.update((stored[old], name) for old, name in zip(statistics, new) if old in stored)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), outputs=(*graph.outputs, *latest.values())), tuple(latest)


def _dropping(node: Node) -> Node:
    if node.builtin_type != "Dropout":
        return node
    inputs = (*(*node.inputs, "")[:2], _ON)
    return replace(node, operator=newest("Dropout", len(node.outputs)), inputs=inputs)
