"""Keeping the channels last from one convolution to the next, which XLA does not do by itself.

Each node that can work on that layout gets a twin which does. The tensor under the file's name is then a
transpose of the twin's result, and is computed only if something else reads it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxonnx import ops
from jaxonnx._convert.graph import Graph, Node, derived
from jaxonnx._core import Array, Ints, Operator, axes_of, axis_of, divided, plain, require_rank, widened
from jaxonnx._kernels import pad_pairs, per_axis
from jaxonnx._kernels.convolution import add_bias, conv_window, convolve

Function = Callable[..., Any]


def _last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


def _first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


def _moved(axes: Ints | None, rank: int) -> list[int]:
    """Where the given axes, by default all, lie once the channels are last."""
    places = [0, rank - 1, *range(1, rank - 1)]
    return places if axes is None else [places[axis] for axis in axes_of(axes, rank)]


def _conv(function: Function, x: Array, w: Array, b: Array | None = None, **attributes: Any) -> Array:
    window = conv_window((len(x), x.shape[-1], *x.shape[1:-1]), w.shape, **attributes)
    return add_bias(convolve(x, w, window, attributes.get("group", 1), x.ndim - 1), b, x.ndim - 1)


def _pool(function: Function, x: Array, *, kernel_shape: Ints, **attributes: Any) -> Array:
    """The channels become one more spatial axis, over which the window is 1 wide."""
    rank = x.ndim - 2
    for name in ("strides", "dilations"):
        attributes[name] = (*per_axis(attributes.get(name), name, rank), 1)
    before, after = zip(*pad_pairs(attributes.get("pads"), rank))
    attributes["pads"] = (*before, 0, *after, 0)
    kernel = (*per_axis(kernel_shape, "kernel_shape", rank), 1)
    return function(x[:, None], kernel_shape=kernel, **attributes)[:, 0]


def _global_pool(function: Function, x: Array) -> Array:
    total = widened(x).sum(range(1, x.ndim - 1), keepdims=True)
    return divided(total, float(math.prod(x.shape[1:-1]))).astype(x.dtype)


def _batch_norm(function: Function, x: Array, *rest: Any, **attributes: Any) -> Any:
    result = function(jax.lax.collapse(x, 0, -1), *rest, **attributes)
    return (result[0].reshape(x.shape), *result[1:]) if isinstance(result, tuple) else result.reshape(x.shape)


def _along_axis(function: Function, x: Array, *rest: Any, axis: int = 0, **attributes: Any) -> Any:
    return function(x, *rest, axis=_moved([axis_of(axis, x.ndim)], x.ndim)[0], **attributes)


def _pad(
    function: Function, x: Array, pads: Ints, value: Any = None, axes: Any = None, **attributes: Any
) -> Array:
    return function(x, pads, value, _moved(axes, x.ndim), **attributes)


def _resize(function: Function, x: Array, *rest: Any, axes: Ints | None = None, **attributes: Any) -> Array:
    return function(x, *rest, axes=_moved(axes, x.ndim), **attributes)


_OF_FIRST_INPUT: dict[Function, Function] = {
    plain(ops.conv): _conv,
    plain(ops.max_pool): _pool,
    plain(ops.average_pool): _pool,
    plain(ops.global_average_pool): _global_pool,
    plain(ops.batch_normalization): _batch_norm,
    plain(ops.batch_normalization_with_statistics): _batch_norm,
    plain(ops.pad): _pad,
    plain(ops.resize): _resize,
}
_ELEMENTWISE = {
    plain(getattr(ops, name))
    for name in (
        *("add", "sub", "mul", "div", "pow", "sum", "min", "max", "clip", "neg", "abs", "sqrt", "exp", "erf"),
        *("relu", "leaky_relu", "prelu", "elu", "selu", "gelu", "sigmoid", "tanh", "softplus", "mish"),
        *("swish", "hard_sigmoid", "hard_swish", "identity"),
    )
}


def _elementwise(function: Function, moved: list[bool], *inputs: Any, **attributes: Any) -> Array:
    """Operands broadcast as they would with the channels first."""
    rank = max(x.ndim for x in inputs if x is not None)

    def aligned(x: Any, is_moved: bool) -> Any:
        if x is None or x.ndim == 0 or (is_moved and x.ndim == rank):
            return x
        return _last(jax.lax.broadcast_to_rank(_first(x) if is_moved else x, rank))

    return function(*map(aligned, inputs, moved), **attributes)


def _concat(function: Function, moved: list[bool], *inputs: Array, axis: int) -> Array:
    return _along_axis(
        function, *(x if is_moved else _last(x) for x, is_moved in zip(inputs, moved)), axis=axis
    )


def _to_last(x: Array) -> Array:
    require_rank(x, "x", 3, or_more=True)
    return _last(x)


def with_channels_last(graph: Graph) -> Graph:
    if not any(node.kind == "Conv" for node in graph.nodes):
        return graph
    twins: dict[str, str] = {}
    nodes: list[Node] = []

    def add_twin(name: str) -> str:
        twins[name] = derived(name, "with channels last")
        return twins[name]

    for node in graph.nodes:
        function = None if node.custom or not node.outputs[0] else node.operator.function
        if function is plain(ops.conv) and node.inputs[0] not in twins:
            nodes.append(
                Node(node.name, Operator(_to_last, "Conv"), node.inputs[:1], (add_twin(node.inputs[0]),))
            )
        moved = [name in twins for name in node.inputs]
        if function in _OF_FIRST_INPUT and moved[0]:
            twin = functools.partial(_OF_FIRST_INPUT[function], function)
            inputs = (twins[node.inputs[0]], *node.inputs[1:])
        elif (function in _ELEMENTWISE or function is plain(ops.concat)) and any(moved):
            twin = functools.partial(_elementwise if function in _ELEMENTWISE else _concat, function, moved)
            inputs = tuple(twins.get(name, name) for name in node.inputs)
        else:
            nodes.append(node)
            continue
        declared = replace(node.operator, function=functools.update_wrapper(twin, function), folds=False)
        result = add_twin(node.outputs[0])
        nodes.append(replace(node, operator=declared, inputs=inputs, outputs=(result, *node.outputs[1:])))
        nodes.append(Node(node.name, _TO_FIRST, (result,), node.outputs[:1]))
    return replace(graph, nodes=replace(graph, nodes=tuple(nodes)).between(graph.inputs, graph.outputs).nodes)


_TO_FIRST = Operator(_first, "Transpose")
