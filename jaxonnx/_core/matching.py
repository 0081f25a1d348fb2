"""Finding a pattern of nodes in a graph. The converter's passes and the exporter's fusions both use it.

A pattern describes a value by how it is computed:

    "x"                       any value, which is bound to "x". The same name means the same value
    2                         a constant with one element, of that value
    ("Add", "x", 1)           the result of an Add of these inputs, in either order
    ("Add|Sub@y", "x", ...)   of an Add or a Sub, with any further inputs. The result is bound to "y"
    [first, second]           either of these patterns
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

Pattern: TypeAlias = str | float | tuple[Any, ...] | list[Any]
Value = TypeVar("Value")
Asked = TypeVar("Asked", contravariant=True)

_COMMUTATIVE = ("Add", "Mul", "Max", "Min", "Equal", "And", "Or")


class Searchable(Protocol[Asked]):
    """What the matcher asks of a graph."""

    def made_by(self, value: Asked) -> tuple[str, Sequence[Any]] | None:
        """The operator and the inputs of the node that computes `value`, if a pattern may match it."""

    def number(self, value: Asked) -> float | None:
        """The value of a constant with one element."""


def matches(
    pattern: Pattern, value: Value, graph: Searchable[Value], found: dict[str, Value] | None = None
) -> Iterator[dict[str, Value]]:
    """Each way in which `value` fits `pattern`, as the values of its names, given those in `found`."""
    found = found or {}
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from matches(alternative, value, graph, found)
    elif isinstance(pattern, str):
        if found.get(pattern, value) == value:
            yield found | {pattern: value}
    elif not isinstance(pattern, tuple):
        if (number := graph.number(value)) is not None and math.isclose(number, pattern, rel_tol=1e-7):
            yield found
    elif node := graph.made_by(value):
        (op_types, _, name), (op_type, inputs) = pattern[0].partition("@"), node
        if op_type in op_types.split("|"):
            for bound in matches(name, value, graph, found) if name else [found]:
                yield from _match_all(pattern[1:], inputs, graph, bound)
                if op_type in _COMMUTATIVE:
                    yield from _match_all(pattern[1:], inputs[::-1], graph, bound)


def _match_all(
    patterns: Sequence[Any], inputs: Sequence[Value], graph: Searchable[Value], found: dict[str, Value]
) -> Iterator[dict[str, Value]]:
    if (patterns and patterns[0] is ...) or not (patterns or inputs):
        yield found
    elif patterns and inputs:
        for bound in matches(patterns[0], inputs[0], graph, found):
            yield from _match_all(patterns[1:], inputs[1:], graph, bound)
