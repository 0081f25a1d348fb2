"""Rewrites of a pruned graph, applied before it is interpreted."""

from collections.abc import Mapping
from typing import Any

from jaxonnx.convert.graph import Graph, ValueType


def rewritten(
    graph: Graph, constants: dict[str, Any], weights: Mapping[str, ValueType], training: bool
) -> tuple[Graph, tuple[str, ...]]:
    return graph, ()
