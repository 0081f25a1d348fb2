"""Functions that exporters decompose into steps which overflow or divide 0 by 0, where the source is finite.

Each becomes one node, which is finite in its value and gradient, and elsewhere agrees with the steps.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxonnx import ops
from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._convert.passes.rewriting import Match, Rule, Settings, applied, internal, with_result_through
from jaxonnx._core import Array, Tensor, in_float32, plain, scalar
from jaxonnx._kernels import ELEMENTWISE


def _only_gradient(match: Match, op_type: str, *names: str) -> list[Node]:
    """The file masks the NaN itself, so the value stays as it is."""
    finite = replace(match.call(op_type, *names)[0], outputs=(derived(match["y"], "finite"),))
    return [finite, *with_result_through(match.node, "jaxonnx::WithGradientOf", finite.outputs[0])]


def _has_no_fallback(match: Match, but_zero: bool = False) -> bool:
    """Whether the file never tests the result for NaN or infinity, to put its own value in their place."""
    graph, values = match.search.graph, [match["y"]]
    for value in values:
        for node, _ in graph.readers[value]:
            compares_with_itself = (node.builtin_type, *node.inputs) == ("Equal", value, value)
            if node.builtin_type in ("IsNaN", "IsInf") or compares_with_itself:
                choices = (reader.outputs[0] for reader, _ in graph.readers[node.outputs[0]])
                if not (
                    but_zero and all(match.search.find(("Where", ("IsNaN", "x"), 0, "x"), y) for y in choices)
                ):
                    return False
            elif (node.is_elementwise or node.operator.rearranges) and node.outputs[0] not in values:
                values.append(node.outputs[0])
    return True


_RULES = [
    Rule(("Log@y", ("Sigmoid", "x")), lambda m: m.call("jaxonnx::LogSigmoid", "x"), _has_no_fallback),
    Rule(  # the other half of a binary cross entropy
        ("Log@y", ("Sub", "one", ("Sigmoid@share", "x"))),
        lambda m: m.call("jaxonnx::LogOneMinusSigmoid", "one", "x"),
        lambda m: m.search.number(m["one"]) == 1 and m.is_read_by("share", "Log") and _has_no_fallback(m),
    ),
    Rule(
        ("Log@y", ("Add", ("Exp", "a"), ("Exp", "b"))),
        lambda m: m.call("jaxonnx::LogAddExp", "a", "b"),
        _has_no_fallback,
    ),
    Rule(
        ("Log@y", ("Add", ("Pow", "base", "a"), ("Pow", "other_base", "b"))),
        lambda m: m.call("jaxonnx::LogAddPow", "base", "a", "other_base", "b"),
        lambda m: m.search.number(m["base"]) == m.search.number(m["other_base"]) == 2 and _has_no_fallback(m),
    ),
    Rule(
        ("Log@y", ("ReduceSum@total", ("Exp", "x"), ...)),
        lambda m: m.call("ReduceLogSumExp", "x", continuing="total"),
        _has_no_fallback,
    ),
    Rule(
        ("Log@y", ("CumSum@totals", ("Exp", "x"), ...)),
        lambda m: m.call("jaxonnx::LogCumSumExp", "x", continuing="totals"),
        lambda m: not any(m.producer("totals").attributes.values()) and _has_no_fallback(m),
    ),
    Rule(  # `atan2`, whose quadrant is then chosen by the sign of `b`. At the origin it is 0
        ("Atan@y", ("Div", "a", "b")),
        lambda m: m.call("jaxonnx::AtanOfQuotient", "a", "b"),
        lambda m: (
            m.is_read_by("y", "Where", "Add", "Sub")
            and m.is_read_by("b", "Less", "GreaterOrEqual", "Greater")
            and _has_no_fallback(m, but_zero=True)
        ),
    ),
    Rule(
        ("Div@y", ("Sin", "x"), "x"),
        lambda m: _only_gradient(m, "jaxonnx::Sinc", "x"),
        lambda m: m.is_read_by("y", "Where"),
    ),
    Rule(
        ("Mul@y", "x", ("Log@logarithm", "p")),
        lambda m: _only_gradient(m, "jaxonnx::XLogY", "x", "logarithm"),
        lambda m: m.is_read_by("x", "Equal") and m.is_read_by("y", "Where"),
    ),
]


def finite_functions(graph: Graph, settings: Settings) -> Graph:
    return applied(_RULES, graph, settings)


def _elementwise(op_type: str) -> Callable[[Callable[..., Array]], object]:
    """Declare an operator whose half-precision operands are widened."""
    declare = internal(op_type, channels_last=ELEMENTWISE)
    return lambda function: declare(functools.partial(in_float32, function))


_elementwise("LogSigmoid")(jax.nn.log_sigmoid)
_elementwise("LogAddExp")(jnp.logaddexp)


@_elementwise("LogOneMinusSigmoid")
def _log_one_minus_sigmoid(one: Array, x: Array) -> Array:
    return one * jax.nn.log_sigmoid(-x)


@_elementwise("LogAddPow")
def _log_add_pow(base: Array, a: Array, other_base: Array, b: Array) -> Array:
    return jnp.logaddexp(a.astype(base.dtype) * jnp.log(base), b.astype(base.dtype) * jnp.log(other_base))


@internal("LogCumSumExp", static=("axis",))
def _log_cum_sum_exp(x: Array, axis: Tensor, **_: int) -> Array:
    return plain(ops.log_cum_sum_exp)(x, axis=scalar(axis, "axis"))


@_elementwise("AtanOfQuotient")
def _atan_of_quotient(y: Array, x: Array) -> Array:
    """`atan(y / x)`. At the origin it is 0 with gradient 0, as PyTorch's `atan2` is."""
    y, x = jnp.broadcast_arrays(y, x)
    size = lax.stop_gradient(jnp.maximum(abs(x), abs(y)))
    # Scaled to about 1, so that the sum of squares in the derivative neither overflows nor vanishes.
    y, x = (
        jnp.where(jnp.isinf(c), jnp.sign(c), plain(ops.div)(c, jnp.where(size == 0, 1, size))) for c in (y, x)
    )
    side = jnp.where(jnp.signbit(x), -1, 1).astype(x.dtype)
    return jnp.where(size == 0, 0, jnp.atan2(y * side, jnp.where(size == 0, 1, x * side)))


@_elementwise("Sinc")
def _sinc(x: Array) -> Array:
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1 - x * x / 6, jnp.sin(safe) / safe)


@_elementwise("XLogY")
def _x_log_y(x: Array, logarithm: Array) -> Array:
    return x * jnp.where((x == 0) & ~jnp.isfinite(logarithm), 0, logarithm)
