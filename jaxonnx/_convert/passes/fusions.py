"""Activations and norms that exporters decompose, as one node each. Training then keeps none of the steps."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.passes.rewriting import Match, Rule, Settings, applied, internal
from jaxonnx._core import Array, Pattern, axes_of, widened
from jaxonnx._kernels import softmax_without_nan, standardized


def _half_of_x_times(factor: Pattern) -> list[tuple[Any, ...]]:
    return [
        ("Mul", ("Mul", "x", factor), 0.5),
        ("Mul", "x", ("Mul", factor, 0.5)),
        ("Mul", ("Mul", "x", 0.5), factor),
    ]


def _gelu(match: Match) -> list[Node]:
    approximate = "tanh" if "tanh" in match.found else "none"
    return [replace(match.call("Gelu", "x")[0], attributes={"approximate": approximate})]


def _axes(mean: Node, constants: Mapping[str, Any]) -> tuple[int, ...]:
    """Those of a ReduceMean that keeps them, if they are constant."""
    axes = constants.get(mean.inputs[1], ()) if mean.inputs[1:] else mean.attributes.get("axes", ())
    return tuple(np.ravel(axes).tolist()) if mean.attributes.get("keepdims", 1) else ()


def _norm_rule(constants: Mapping[str, Any]) -> Rule:
    def fits(match: Match) -> bool:
        axes, others = (_axes(match.producer(name), constants) for name in ("mean", "variance"))
        return bool(axes) and axes == others and match.search.number(match["epsilon"]) is not None

    def standardize(match: Match) -> list[Node]:
        axes, epsilon = _axes(match.producer("mean"), constants), match.search.number(match["epsilon"])
        (node,) = match.call("jaxonnx::Standardize", "x")
        return [replace(node, attributes={"axes": axes, "epsilon": epsilon})]

    centred = ("Sub@centred", "x", ("ReduceMean@mean", "x", ...))
    variance = ("ReduceMean@variance", [("Pow", "centred", 2), ("Mul", "centred", "centred")], ...)
    return Rule(("Div", centred, ("Sqrt", ("Add", variance, "epsilon"))), standardize, fits)


_ERF = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_CUBE = [("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))]
_TANH = ("Tanh@tanh", ("Mul", ("Add", "x", ("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi)))

_RULES = [
    *(Rule(pattern, _gelu) for pattern in _half_of_x_times(("Add", [_ERF, _TANH], 1))),
    Rule(("Mul", "x", ("Sigmoid", "x")), lambda match: match.call("Swish", "x")),
    Rule(  # how PyTorch's attention treats a row that is all masked
        ("Where", ("IsNaN", "y"), 0, ("Softmax@y", "x")),
        lambda match: match.call("jaxonnx::SoftmaxWithoutNaN", "x"),
        lambda match: match.producer("y").attributes.get("axis") == -1,
    ),
]


def fused_layers(graph: Graph, settings: Settings) -> Graph:
    if settings.program.contents.has_double_data:  # the patterns match constants to seven digits
        return graph
    # A constant of a higher rank could add axes to the result.
    scalars = {name: x for name, x in settings.constants.items() if getattr(x, "ndim", None) == 0}
    return applied([*_RULES, _norm_rule(settings.constants)], graph, settings._replace(constants=scalars))


@internal("Standardize")
def _standardize(x: Array, *, axes: tuple[int, ...], epsilon: float) -> Array:
    return standardized(widened(x), axes_of(axes, x.ndim), epsilon)[0].astype(x.dtype)


@internal("SoftmaxWithoutNaN")
def _softmax_without_nan(x: Array) -> Array:
    return softmax_without_nan(widened(x), -1).astype(x.dtype)
