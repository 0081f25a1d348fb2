"""What passes are made of: their settings, new nodes, and rules that replace a pattern."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonnx._convert.graph import INTERNAL, Graph, Node, derived, newest
from jaxonnx._convert.program import Program
from jaxonnx._core import Array, Pattern, is_text, matches, register
from jaxonnx._kernels import ELEMENTWISE

# Declares an operator that only passes use. They call it as "jaxonnx::Name".
internal = functools.partial(register, domain=INTERNAL)


class Mode(NamedTuple):
    """How a call wants the graph to run.

    Attributes:
        training, batch_statistics, axis_name: As `apply_training` has them.
        compute_type: The float type that the weights have been cast to, if any.
        in_float64: The graph computes in float64, although JAX is in its 32-bit mode.
        may_be_differentiated: If not, the graph is spared `remat`, and the float nodes of quantised ones.
    """

    training: bool = False
    batch_statistics: bool | tuple[str, ...] | None = None
    axis_name: Hashable = None
    compute_type: np.dtype | None = None
    in_float64: bool = False
    may_be_differentiated: bool = True


class Settings(NamedTuple):
    """What a pass may know besides the graph. `constants` leaves out those that the call feeds."""

    program: Program
    mode: Mode
    constants: Mapping[str, Any]


def call(like: Node, op_type: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> Node:
    """A new node that does some of the work of `like`, under whose name it reports errors."""
    operator, origin = newest(op_type, len(outputs)), like.origin or like
    return Node(like.name, operator, tuple(inputs), outputs, attributes, same_type=(), origin=origin)


def with_result_through(node: Node, op_type: str, *operands: str, **attributes: Any) -> list[Node]:
    """The node, and a new one that takes its first result and the `operands`, and gives it back its name."""
    result, *others = node.outputs
    before = derived(result, f"before {op_type.rpartition(':')[2]}")
    first = replace(node, outputs=(before, *others))
    return [first, call(node, op_type, [before, *operands], result, **attributes)]


@internal("WithGradientOf", channels_last=ELEMENTWISE)
def with_gradient_of(y: Array, other: Array) -> Array:
    """The value of `y`, with the derivatives of `other`."""
    return _with_gradient_of(jax.lax.stop_gradient(y), other.astype(y.dtype))


_with_gradient_of = jax.custom_jvp(lambda y, other: y)
_with_gradient_of.defjvp(lambda primals, tangents: (_with_gradient_of(*primals), tangents[1]))


@dataclass(frozen=True)
class Search:
    """A graph and its constants, as the matcher sees them."""

    graph: Graph
    constants: Mapping[str, Any]

    def made_by(self, value: str) -> tuple[str, Sequence[str]] | None:
        node = self.graph.producers.get(value)
        return (node.builtin_type, node.inputs) if node and node.outputs[0] == value else None

    def number(self, value: str) -> float | None:
        while found := self.find(("Cast|CastLike", "x", ...), value):
            value = found["x"]
        constant = self.constants.get(value)
        is_number = constant is not None and constant.size == 1 and not is_text(constant)
        return constant.item().real if constant is not None and is_number else None

    def find(self, pattern: Pattern, value: str) -> dict[str, str] | None:
        """The first way in which `value` fits the pattern."""
        return next(matches(pattern, value, self), None)


@dataclass(frozen=True)
class Match:
    """A node whose result fits a pattern. Indexing gives the values of the pattern's names."""

    node: Node
    found: Mapping[str, str]
    search: Search

    def __getitem__(self, name: str) -> str:
        return self.found[name]

    def producer(self, name: str) -> Node:
        return self.search.graph.producers[self[name]]

    def is_read_by(self, name: str, *op_types: str) -> bool:
        return any(node.builtin_type in op_types for node, _ in self.search.graph.readers[self[name]])

    def call(self, op_type: str, *names: str, continuing: str = "") -> list[Node]:
        """One node in place of the match, with the attributes and later inputs of `continuing`'s node."""
        source = self.producer(continuing) if continuing else replace(self.node, inputs=(), attributes={})
        inputs = [*(self[name] for name in names), *source.inputs[1:]]
        new = call(self.node, op_type, inputs, *self.node.outputs, **source.attributes)
        return [replace(new, same_type=None)]


class Rule(NamedTuple):
    """Where a node's result fits `pattern` and `condition` holds, `replacement` gives its new nodes."""

    pattern: tuple[Any, ...]
    replacement: Callable[[Match], list[Node]]
    condition: Callable[[Match], object] = lambda match: True


def applied(rules: Sequence[Rule], graph: Graph, settings: Settings) -> Graph:
    """The graph after the first rule that fits each node. All are matched against the graph as it was."""
    search, by_type = Search(graph, settings.constants), dict[str, list[Rule]]()
    for rule in rules:
        for op_type in rule.pattern[0].partition("@")[0].split("|"):
            by_type.setdefault(op_type, []).append(rule)

    def rewrite(node: Node) -> list[Node] | None:
        for rule in by_type.get(node.builtin_type, ()):
            for found in matches(rule.pattern, node.outputs[0], search):
                if rule.condition(match := Match(node, found, search)):
                    return rule.replacement(match)
        return None

    return graph if graph.op_types.isdisjoint(by_type) else graph.replacing(rewrite)
