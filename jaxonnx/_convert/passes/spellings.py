"""Functions that exporters spell out in steps which overflow or divide 0 by 0, where the source is finite.

Each becomes one node, which is finite in its value and gradient, and elsewhere agrees with the steps.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxonnx import ops
from jaxonnx._convert.graph import Graph, Node, newest
from jaxonnx._core import Array, Operator, Tensor, in_float32, plain, scalar


def with_finite_spellings(graph: Graph, constants: Mapping[str, Any]) -> Graph:
    finder = _Finder(graph, constants)
    rules = {"Log": finder.logarithm, "Atan": finder.atan2, "Div": finder.sinc, "Mul": finder.xlogy}
    nodes = (
        rules[node.builtin_type](node) or node if node.builtin_type in rules else node for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


class _Finder:
    def __init__(self, graph: Graph, constants: Mapping[str, Any]) -> None:
        self.constants, self.producers = constants, {node.outputs[0]: node for node in graph.nodes}
        self.readers: dict[str, list[Node]] = {}
        for node in graph.nodes:
            for name in node.inputs:
                self.readers.setdefault(name, []).append(node)

    def operands(self, name: str, op_type: str) -> tuple[str, ...]:
        """The inputs of the node that makes `name`, if that is of this type."""
        node = self.producers.get(name)
        return node.inputs if node and node.builtin_type == op_type else ()

    def is_read_by(self, name: str, *op_types: str) -> bool:
        return any(node.builtin_type in op_types for node in self.readers.get(name, ()))

    def is_number(self, name: str, number: float) -> bool:
        while cast := self.operands(name, "Cast") or self.operands(name, "CastLike"):
            name = cast[0]
        value = self.constants.get(name)
        return value is not None and value.size == 1 and value.item() == number

    def logarithm(self, node: Node) -> Node | None:
        (x,) = node.inputs
        if logits := self.operands(x, "Sigmoid"):
            return _as_call(node, jax.nn.log_sigmoid, *logits)
        one, share = self.operands(x, "Sub") or ("", "")
        if (
            self.is_number(one, 1)
            and self.is_read_by(share, "Log")
            and (logits := self.operands(share, "Sigmoid"))
        ):
            return _as_call(node, _log_complement, one, *logits)  # the other half of a binary cross entropy
        if terms := self.operands(x, "Add"):
            if all(exponents := [self.operands(term, "Exp") for term in terms]):
                return _as_call(node, jnp.logaddexp, *(name for (name,) in exponents))
            powers = [self.operands(term, "Pow") for term in terms]
            if all(power and self.is_number(power[0], 2) for power in powers):
                return _as_call(node, _log_of_powers_of_two, *powers[0], *powers[1])
        for op_type, stable in (("ReduceSum", newest("ReduceLogSumExp")), ("CumSum", _LOG_OF_RUNNING_SUM)):
            if (summed := self.operands(x, op_type)) and (exponents_of := self.operands(summed[0], "Exp")):
                inputs = (*exponents_of, *summed[1:])
                return replace(
                    self.producers[x], name=node.name, operator=stable, inputs=inputs, outputs=node.outputs
                )
        return None

    def atan2(self, node: Node) -> Node | None:
        """An arc tangent of a quotient, whose quadrant is then chosen by the sign of the divisor."""
        slope = self.operands(node.inputs[0], "Div")
        is_corrected = self.is_read_by(node.outputs[0], "Where", "Add", "Sub")
        if slope and is_corrected and self.is_read_by(slope[1], "Less", "GreaterOrEqual", "Greater"):
            return _as_call(node, _angle_of_slope, *slope)
        return None

    def sinc(self, node: Node) -> Node | None:
        is_sinc = self.operands(node.inputs[0], "Sin") == node.inputs[1:]
        return _as_call(node, _sinc, node.inputs[1]) if is_sinc and self.is_masked(node) else None

    def xlogy(self, node: Node) -> Node | None:
        x, logarithm = node.inputs
        is_xlogy = self.operands(logarithm, "Log") and self.is_read_by(x, "Equal")
        return (
            _as_call(node, _product_with_logarithm, x, logarithm)
            if is_xlogy and self.is_masked(node)
            else None
        )

    def is_masked(self, node: Node) -> bool:
        return self.is_read_by(node.outputs[0], "Where")


def _as_call(node: Node, function: Callable[..., Array], *inputs: str) -> Node:
    operator = Operator(lambda *operands: in_float32(function, *operands), node.operator.op_type)
    return replace(node, operator=operator, inputs=inputs, same_type=None)


def _log_complement(one: Array, logits: Array) -> Array:
    return one * jax.nn.log_sigmoid(-logits)


def _log_of_powers_of_two(base: Array, a: Array, other_base: Array, b: Array) -> Array:
    return jnp.logaddexp(a.astype(base.dtype) * jnp.log(base), b.astype(base.dtype) * jnp.log(other_base))


def _log_of_running_sum(x: Array, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Array:
    if exclusive or reverse:
        return plain(ops.log)(
            plain(ops.cum_sum)(plain(ops.exp)(x), axis, exclusive=exclusive, reverse=reverse)
        )
    return plain(ops.log_cum_sum_exp)(x, axis=scalar(axis, "axis"))


_LOG_OF_RUNNING_SUM = Operator(_log_of_running_sum, "Log", static=("axis",))


def _angle_of_slope(y: Array, x: Array) -> Array:
    """`atan(y / x)`. At the origin it is 0 with gradient 0, as PyTorch's `atan2` is."""
    y, x = jnp.broadcast_arrays(y, x)
    size = lax.stop_gradient(jnp.maximum(abs(x), abs(y)))
    # Scaled to about 1, so that the sum of squares in the derivative neither overflows nor vanishes.
    y, x = (
        jnp.where(jnp.isinf(c), jnp.sign(c), plain(ops.div)(c, jnp.where(size == 0, 1, size))) for c in (y, x)
    )
    side = jnp.where(jnp.signbit(x), -1, 1).astype(x.dtype)
    return jnp.where(size == 0, 0, jnp.atan2(y * side, jnp.where(size == 0, 1, x * side)))


def _sinc(x: Array) -> Array:
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1 - x * x / 6, jnp.sin(safe) / safe)


def _product_with_logarithm(x: Array, logarithm: Array) -> Array:
    return x * jnp.where((x == 0) & ~jnp.isfinite(logarithm), 0, logarithm)
