"""`load(remat=)`: groups of nodes whose intermediates the backward pass computes again, and does not keep."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node, knowable, newest
from jaxonnx._convert.passes.rewriting import Settings
from jaxonnx._convert.program import matching_module, module_of


def checkpoints(graph: Graph, settings: Settings) -> Graph:
    remat = settings.program.remat
    if not (remat and settings.mode.may_be_differentiated):
        return graph
    inputs = set(graph.inputs)
    fixed = knowable(graph, (name for name in graph.captures if name not in inputs))
    last_read = {name: i for i, node in enumerate(graph.nodes) for name in node.reads}
    last_read |= dict.fromkeys(graph.outputs, len(graph.nodes))
    if isinstance(remat, bool):
        parts = _even_parts(graph, fixed, last_read, fixed - knowable(graph, settings.constants))
    else:
        parts = _modules(graph, fixed, remat)
    nodes = list(graph.nodes)
    for part in reversed(parts):
        group = graph.nodes[part.start : part.stop]
        results = tuple(y for node in group for y in node.outputs if y and last_read.get(y, 0) >= part.stop)
        body, last = Graph((), results, group), group[-1].origin or group[-1]
        checkpoint = Node(last.name, newest("jaxonnx::Checkpoint"), (), results, {"body": body}, origin=last)
        nodes[part.start : part.stop] = [checkpoint]
    return replace(graph, nodes=tuple(nodes))


def _even_parts(graph: Graph, fixed: set[str], last_read: dict[str, int], weights: set[str]) -> list[range]:
    """Of N layers, about the root of N parts, which needs the least memory. Few tensors cross their ends."""
    nodes = graph.nodes
    changes = [0] * (len(nodes) + 2)
    for i, node in enumerate(nodes):
        for name in (y for y in node.outputs if y not in fixed and y in last_read):
            changes[i + 1] += 1
            changes[last_read[name] + 1] -= 1
    crossing = list(itertools.accumulate(changes))  # the tensors that are kept, if a part starts there
    layers = [i for i, n in enumerate(nodes) if weights.intersection(n.reads) and not fixed >= {*n.reads}]
    layers = layers or list(range(len(nodes)))
    count = min(math.isqrt(len(layers)), len(layers) // 2) or 1
    borders = {0, len(nodes)}
    for part in range(1, count):
        early, even, late = (layers[int((part + step) * len(layers) / count)] for step in (-0.4, 0, 0.4))
        borders.add(min((crossing[i], abs(i - even), i) for i in range(early, late + 1))[2])
    return list(itertools.starmap(range, itertools.pairwise(sorted(borders))))


def _modules(graph: Graph, fixed: set[str], patterns: Sequence[str]) -> list[range]:
    """Each call of a module that matches, with the nodes in its midst that belong to no module."""
    parts: list[range] = []
    current = None
    for i, node in enumerate(graph.nodes):
        if fixed.issuperset(node.outputs) or not (module := module_of(node)):
            continue
        if (match := matching_module(module, patterns)) is not None:
            parts.append(range(parts.pop().start if match == current else i, i + 1))
        current = match
    return parts
