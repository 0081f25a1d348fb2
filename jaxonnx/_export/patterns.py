"""Matching a few nodes against a pattern.

A pattern is a name, which binds a tensor; a number, which is a constant; `(op_type, *input patterns)`;
or a list of alternatives. "Add@y" also binds the node's output to "y". "~Mul" looks through a Reshape.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from jaxonnx._export.graph import Tensor

Found: TypeAlias = dict[str, Tensor]
_COMMUTATIVE = ("Add", "Mul", "Max", "Min")


def matches(pattern: Any, x: Tensor, found: Found) -> Iterator[Found]:
    """Each way in which `x` is `pattern`, given the names that are bound already."""
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(alternative, x, found)
    elif isinstance(pattern, str):
        if found.get(pattern, x) is x:
            yield found | {pattern: x}
    elif not isinstance(pattern, tuple):
        if (value := number(x)) is not None and math.isclose(value, pattern, rel_tol=1e-7):
            yield found
    else:
        op_type, _, name = pattern[0].lstrip("~").partition("@")
        x = unshaped(x) if pattern[0].startswith("~") else x
        node = x.meaning or x.node
        if node and node.op_type == op_type and not node.is_verbatim and len(node.inputs) == len(pattern) - 1:
            for bound in matches(name, x, found) if name else [found]:
                yield from _all(pattern[1:], node.inputs, bound)
                if op_type in _COMMUTATIVE:
                    yield from _all(pattern[1:], node.inputs[::-1], bound)


def _all(patterns: Sequence[Any], inputs: Sequence[Any], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for bound in matches(patterns[0], inputs[0], found):
        yield from _all(patterns[1:], inputs[1:], bound)


def number(x: Tensor) -> float | None:
    """The value of a constant that has only one."""
    return float(x.constant.item()) if x.constant is not None and x.constant.size == 1 else None


def unshaped(x: Tensor) -> Tensor:
    node = x.node
    return node.inputs[0] or x if node and node.op_type == "Reshape" and not node.is_verbatim else x
