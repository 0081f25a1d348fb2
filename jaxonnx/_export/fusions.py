"""Replacing a pattern of simple nodes by the one operator that ONNX has for it, which runtimes run faster."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxonnx._core import Pattern, is_float, matches
from jaxonnx._export.building import Builder
from jaxonnx._export.dtypes import can_run
from jaxonnx._export.graph import Node, Tensor, running_order

# Each gets the builder, the result and what its pattern binds, and may give a tensor to replace the result.
_FUSIONS: list[tuple[Pattern, Callable[..., Tensor | None]]] = []


def number(x: Tensor) -> float | None:
    """The value of a constant with one element."""
    return float(x.constant.item()) if x.constant is not None and x.constant.size == 1 else None


class _Graph:
    """The graph as the matcher sees it."""

    number = staticmethod(number)

    def made_by(self, value: Tensor) -> tuple[str, Sequence[Any]] | None:
        node = value.meaning or value.node
        return (node.op_type, node.inputs) if node and not node.is_verbatim else None


_GRAPH = _Graph()


def fuse(builder: Builder, outputs: Sequence[Tensor]) -> None:
    """Change nodes in place, so that their readers need not change.

    What a pattern binds as "costly" is fused only if nothing else reads it, or it would run twice.
    """
    nodes = running_order(outputs)
    readers = Counter([*outputs, *(x for node in nodes for x in node.reads)])
    for node in nodes:
        y = node.outputs[0]
        if node.is_verbatim or node.refusal or not node.scope or not y or not is_float(y.dtype):
            continue
        with builder.inside(node.scope):
            candidates = (
                fusion(builder, y, **found)
                for pattern, fusion in _FUSIONS
                for found in matches(pattern, y, _GRAPH)
                if "costly" not in found or readers[found["costly"]] == 1
            )
            new = next(filter(None, candidates), None)
        if new and (made := new.node) and new.shape == y.shape and can_run(made, builder.opset):
            node.op_type, node.inputs, node.attributes = made.op_type, made.inputs, made.attributes
            y.meaning = new.meaning


def _fusion(*alternatives: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        _FUSIONS.append((list(alternatives), function))
        return function

    return decorate


def _attributes(x: Tensor) -> dict[str, Any]:
    node = x.meaning or x.node
    return node.attributes if node else {}


def _is_along(x: Tensor, whole: Tensor, first: int, last: int) -> bool:
    """Whether `x`, broadcast against `whole`, has exactly its axes from `first` up to `last`."""
    sizes = (1,) * (len(whole.shape) - len(x.shape)) + x.shape
    return sizes == tuple(size if first <= axis < last else 1 for axis, size in enumerate(whole.shape))


# Biases


@_fusion(("Add", [("Conv@costly", "x", "w"), ("ConvTranspose@costly", "x", "w")], "b"))
def _convolution(
    builder: Builder, y: Tensor, costly: Tensor, x: Tensor, w: Tensor, b: Tensor
) -> Tensor | None:
    if not costly.node or not _is_along(b, costly, 1, 2):
        return None
    bias = builder.reshape(b, costly.shape[1:2])
    return builder.like(costly.node.op_type, x, w, bias, shape=costly.shape, **_attributes(costly))


@_fusion(("Add", ("MatMul@costly", "x", "w"), "b"))
def _dense(builder: Builder, y: Tensor, costly: Tensor, x: Tensor, w: Tensor, b: Tensor) -> Tensor | None:
    if len(costly.shape) != 2 or not _is_along(b, costly, 1, 2):
        return None
    turned = next(matches(("Transpose", "w"), w, _GRAPH), None)
    how = {"transB": 1} if turned else {}
    return builder.like("Gemm", x, turned["w"] if turned else w, b, shape=costly.shape, **how)


# Means


@_fusion(("Div", ("ReduceSum@total", "x"), "count"))
def _mean(builder: Builder, y: Tensor, total: Tensor, x: Tensor, count: Tensor) -> Tensor | None:
    axes = _attributes(total)["axes"]
    if not number(count) or number(count) != math.prod(x.shape[axis] for axis in axes):
        return None  # the mean of nothing is NaN in JAX, and 0 in ONNX Runtime
    mean = builder.like("ReduceMean", x, builder.sizes.vector(axes), shape=total.shape)
    mean.meaning = Node("ReduceMean", [x], {"axes": axes})
    return mean


@_fusion(("Div", ("WindowSum@total", "x"), "count"))
def _average(builder: Builder, y: Tensor, total: Tensor, x: Tensor, count: Tensor) -> Tensor | None:
    window = _attributes(total)
    if number(count) != math.prod(window["kernel_shape"]) or max(window["dilations"]) > 1:
        return None
    return builder.like("AveragePool", x, shape=total.shape, count_include_pad=1, **window)


# Activations


@_fusion(("Max", "x", 0))
def _relu(builder: Builder, y: Tensor, x: Tensor) -> Tensor:
    return builder.like("Relu", x)


@_fusion(("Mul", "x", ("Logistic", "x")))
def _silu(builder: Builder, y: Tensor, x: Tensor) -> Tensor:
    return builder.like("Mul", x, builder.like("Sigmoid", x))


@_fusion(("Min", ("Relu", "x"), "high"))
def _clip(builder: Builder, y: Tensor, x: Tensor, high: Tensor) -> Tensor | None:
    if (limit := number(high)) is None or not limit > 0:
        return None
    return builder.like("Clip", x, builder.constant(0, x.dtype), builder.constant(limit, x.dtype))


@_fusion(("Mul", ("Mul", 0.5, "x"), ("Erfc", ("Mul", ("Neg", "x"), math.sqrt(0.5)))))
def _gelu(builder: Builder, y: Tensor, x: Tensor) -> Tensor | None:
    if x.dtype == np.float64:  # for which ONNX Runtime has neither Gelu nor Erf
        return None
    if builder.opset >= 20:
        return builder.like("Gelu", x)
    root, one, half = (builder.constant(n, x.dtype) for n in (math.sqrt(2), 1, 0.5))
    gate = builder.like("Add", builder.like("Erf", builder.like("Div", x, root)), one)
    return builder.like("Mul", builder.like("Mul", x, gate), half)


_CUBIC = ("Add", "x", ("Mul", 0.044715, ("Mul", ("Mul", "x", "x"), "x")))


@_fusion(("Mul", "x", ("Mul", 0.5, ("Add", 1, ("Tanh", ("Mul", math.sqrt(2 / math.pi), _CUBIC))))))
def _gelu_by_tanh(builder: Builder, y: Tensor, x: Tensor) -> Tensor | None:
    return builder.like("Gelu", x, approximate="tanh") if builder.opset >= 20 else None


# Stopping the gradient of the maximum, which is an Identity here, does not change a softmax's gradient.
_SHIFTED = ("Sub", "x", [("ReduceMax@largest", "x"), ("Identity", ("ReduceMax@largest", "x"))])
_TOTAL = ("ReduceSum@total", ("Exp", _SHIFTED))


def _softmax(op_type: str) -> Callable[..., Tensor | None]:
    def fusion(builder: Builder, y: Tensor, x: Tensor, largest: Tensor, total: Tensor) -> Tensor | None:
        axes = _attributes(total)["axes"]
        return (
            builder.like(op_type, x, axis=axes[0])
            if [axes[0]] == axes == _attributes(largest)["axes"]
            else None
        )

    return fusion


_fusion(("Div", ("Exp", _SHIFTED), _TOTAL))(_softmax("Softmax"))
_fusion(("Sub", _SHIFTED, ("Log", _TOTAL)))(_softmax("LogSoftmax"))


# Normalisation, as Flax, Equinox and Keras compute it


def _normalised(mean: Any, variance: Any, may_reshape: bool = False) -> Pattern:
    def shaped(pattern: Pattern) -> Pattern:
        return [pattern, ("Reshape", pattern, ...)] if may_reshape else pattern

    centred, root = ("Sub", "x", mean), shaped(("Sqrt", ("Add", variance, "epsilon")))
    inverse = shaped(("Reciprocal", root))
    standard, gain = [("Mul", centred, inverse), ("Div", centred, root)], shaped(("Mul", inverse, "scale"))
    return [
        ("Add", [("Mul", centred, gain), ("Mul", standard, "scale")], "bias"),
        ("Add", ("Mul", "x", gain), shaped(("Add", ("Mul", ("Neg", mean), gain), "bias"))),
    ]


_MEAN = ("ReduceMean@mean", "x")
_VARIANCES = [
    ("ReduceMean@spread", ("Mul", ("Sub", "x", _MEAN), ("Sub", "x", _MEAN))),
    ("Sub", ("ReduceMean@spread", ("Mul", "x", "x")), ("Mul", _MEAN, _MEAN)),
]


@_fusion(_normalised(_MEAN, [*_VARIANCES, ("Relu", _VARIANCES)]))
def _layer_normalization(builder: Builder, y: Tensor, x: Tensor, **found: Tensor) -> Tensor | None:
    axes, rank, epsilon = _attributes(found["mean"])["axes"], len(x.shape), number(found["epsilon"])
    affine = [found["scale"], found["bias"]]
    if not axes == _attributes(found["spread"])["axes"] == list(range(axes[0], rank)) or epsilon is None:
        return None
    if x.dtype == np.float64 or not all(_is_along(p, x, axes[0], rank) for p in affine):
        return None
    scale, bias = (builder.reshape(p, x.shape[axes[0] :]) for p in affine)
    return builder.like("LayerNormalization", x, scale, bias, axis=axes[0] - rank, epsilon=epsilon)


@_fusion(_normalised("mean", "variance", may_reshape=True))
def _batch_normalization(builder: Builder, y: Tensor, x: Tensor, **found: Tensor) -> Tensor | None:
    parameters = [found[name] for name in ("scale", "bias", "mean", "variance")]
    stored = [next(matches([("Reshape", "w", ...), "w"], p, _GRAPH))["w"] for p in parameters]
    epsilon, channels = number(found["epsilon"]), x.shape[1:2]
    if not channels or epsilon is None or not all(w.group in ("param", "buffer") for w in stored):
        return None
    if any(math.prod(p.shape) != channels[0] for p in parameters) or not _is_by_channel(y, x):
        return None
    if any(w.is_declared and w.group == "param" for w in stored[2:]):  # they train, so they are no statistics
        return None
    for statistic in stored[2:]:
        statistic.group = "buffer"
    return builder.like(
        "BatchNormalization", x, *(builder.reshape(p, channels) for p in parameters), epsilon=epsilon
    )


def _is_by_channel(y: Tensor, x: Tensor) -> bool:
    """Whether all that is applied on the way from `x` to `y` lies along the channels."""
    while y is not x and y.node:
        data = [t for t in y.node.inputs if t and (t is x or not t.is_fixed)]
        if len(data) != 1 or not all(_is_along(t, x, 1, 2) for t in y.node.inputs if t and t is not data[0]):
            return False
        y = data[0]
    return y is x
