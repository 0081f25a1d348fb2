"""A graph as text, one node a line."""

import numpy as np

from jaxonnx._convert.graph.lookup import qualified
from jaxonnx._convert.graph.nodes import Graph
from jaxonnx._core import describe, printable

_LONGEST_ATTRIBUTE = 60  # characters


def printed(graph: Graph, indent: str = "") -> list[str]:
    """Lines such as `y = Conv<group=4>(x, w)`. A value that a pass derived from `y` is `y[its role]`."""
    lines = []
    for node in graph.nodes:
        plain = [
            f"{name}={_attribute(v)}" for name, v in node.attributes.items() if name not in node.subgraphs
        ]
        operator = qualified(node.operator.domain, node.operator.op_type)
        operator += f"<{', '.join(plain)}>" if plain else ""
        lines.append(printable(f"{indent}{_names(node.outputs)} = {operator}({_names(node.inputs)})"))
        for name, inner in node.subgraphs.items():
            lines.append(printable(f"{indent}  {name}({_names(inner.inputs)}) -> {_names(inner.outputs)}:"))
            lines += printed(inner, indent + "    ")
    return lines


def _names(names: tuple[str, ...]) -> str:
    def readable(name: str) -> str:
        first, *roles = name.split("\ud800")
        return first + "".join("[{}]".format(role.replace("\ud801", " ").strip()) for role in roles)

    return ", ".join(map(readable, names))


def _attribute(value: object) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.size <= 4 else describe(value)
    text = str(value)
    return text if len(text) <= _LONGEST_ATTRIBUTE else text[:_LONGEST_ATTRIBUTE] + "..."
