"""The gradients of the source's own calls, where the file records those and its operators have others."""

import functools
import itertools
import re
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxonnx._convert.graph import Graph, Node, SourceCall, derived, knowable, newest, source_call
from jaxonnx._convert.passes.rewriting import Settings, internal, with_gradient_of, with_result_through
from jaxonnx._core import Array
from jaxonnx._kernels import ELEMENTWISE

# Whether a value that lies exactly on a bound still passes its gradient.
_CLAMPS = {"clamp": True, "clamp_min": True, "clamp_max": True, "hardtanh": False, "relu6": False}


def stopped_gradients(graph: Graph, settings: Settings) -> Graph:
    """`detach`, `stop_gradient` in an exported file, and the user's own `stop_gradient`."""
    contents, numbers = settings.program.contents, itertools.count(1)
    values, inputs = contents.detached
    if not (values or inputs or contents.detached_outputs):
        return graph

    def stopping(names: tuple[str, ...], positions: list[int]) -> tuple[list[Node], tuple[str, ...]]:
        new = {i: derived(names[i], "detached", next(numbers)) for i in positions}
        stops = [Node("", newest("jaxonnx::StopGradient"), (names[i],), (name,)) for i, name in new.items()]
        return stops, tuple(new.get(i, name) for i, name in enumerate(names))

    def at_inputs(node: Node) -> list[Node] | None:
        positions = [
            i for i, name in enumerate(node.inputs) if name in values or (node.outputs[0], i) in inputs
        ]
        stops, names = stopping(node.inputs, positions)
        return [*stops, replace(node, inputs=names)] if stops else None

    def at_outputs(part: Graph) -> Graph:
        positions = [
            i for i, name in enumerate(part.outputs) if name in values or name in contents.detached_outputs
        ]
        stops, names = stopping(part.outputs, positions)
        return replace(part, outputs=names, nodes=(*part.nodes, *stops)) if stops else part

    return graph.replacing(at_inputs).mapped(at_outputs)


def recorded_gradients(graph: Graph, settings: Settings) -> Graph:
    """Where one operator stands for several of PyTorch's functions, which differ at ties and bounds."""
    known = functools.cache(lambda: knowable(graph, settings.constants))

    def rewrite(node: Node) -> list[Node] | None:
        rule = _RULES.get(node.builtin_type)
        source = source_call(node) if rule else None
        return rule(node, source) if rule and source and node.outputs[0] not in known() else None

    return graph if graph.op_types.isdisjoint(_RULES) else graph.replacing(rewrite)


def _embedding(node: Node, source: SourceCall) -> list[Node] | None:
    padding, by_frequency = source.argument(2), source.argument(3) == "True"
    if source.function != "embedding" or not (padding.isdecimal() or by_frequency):
        return None
    options = {"padding_idx": int(padding) if padding.isdecimal() else -1, "scale_grad_by_freq": by_frequency}
    return with_result_through(node, "jaxonnx::EmbeddingGradient", *node.inputs, **options)


def _clamp(node: Node, source: SourceCall) -> list[Node] | None:
    if source.function not in _CLAMPS:
        return None
    x, *bounds = node.inputs[:3]
    operands = (x, "", *bounds[:1]) if node.builtin_type == "Min" else (x, *bounds)
    return with_result_through(node, "jaxonnx::ClampGradient", *operands, inclusive=_CLAMPS[source.function])


def _extreme(node: Node, source: SourceCall) -> list[Node] | None:
    axis = source.argument(1)
    if source.function not in ("max", "min") or source.overload != "dim" or not re.fullmatch(r"-?\d+", axis):
        return None
    options = {"axis": int(axis), "kind": source.function}
    return with_result_through(node, "jaxonnx::FirstExtremeGradient", node.inputs[0], **options)


_RULES = {"Gather": _embedding, "Clip": _clamp, "Max": _clamp, "Min": _clamp}
_RULES |= {"ReduceMax": _extreme, "ReduceMin": _extreme}


@internal("StopGradient", runs="graph", rearranges=True, channels_last=ELEMENTWISE)
def _stop_gradient(x: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf, x)


@internal("EmbeddingGradient", metadata=("table",))
def _embedding_gradient(
    y: Array, table: Array, indices: Array, *, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    shares = (indices != padding_idx).astype(jnp.float32)
    if scale_grad_by_freq:
        shares /= jnp.zeros(table.shape[0], jnp.float32).at[indices].add(1)[indices]
    return with_gradient_of(y, y * shares[..., None].astype(y.dtype))


@internal("ClampGradient", channels_last=ELEMENTWISE)
def _clamp_gradient(y: Array, x: Array, low: Any = None, high: Any = None, *, inclusive: bool) -> Array:
    is_below = jnp.less if inclusive else jnp.less_equal
    if low is not None:
        x = jnp.where(is_below(x, low := low.astype(x.dtype)), low, x)
    if high is not None:
        x = jnp.where(is_below(high := high.astype(x.dtype), x), high, x)
    return with_gradient_of(y, x)


@internal("FirstExtremeGradient")
def _first_extreme_gradient(y: Array, x: Array, *, axis: int, kind: str) -> Array:
    index = (jnp.argmax if kind == "max" else jnp.argmin)(x, axis, keepdims=True)
    return with_gradient_of(y, jnp.take_along_axis(x, index, axis).reshape(y.shape))
