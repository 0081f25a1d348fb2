"""Switching BatchNormalization and Dropout to training, whatever mode the file was exported in."""

import fnmatch
import math
from collections.abc import Hashable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx import ops
from jaxonnx._convert.graph import Graph, Node, derived, newest
from jaxonnx._convert.passes.rewriting import Settings, call, internal
from jaxonnx._core import (
    Array,
    InvalidError,
    UnsupportedError,
    did_you_mean,
    plain,
    require,
    require_rank,
    widened,
)
from jaxonnx._kernels import PER_CHANNEL


def training_mode(graph: Graph, settings: Settings) -> Graph:
    """The new values of buffers follow the outputs, each under a name derived from its buffer's."""
    if not settings.mode.training:
        return graph
    program, on_batches = settings.program, _norms_on_batches(graph, settings)
    latest: dict[str, str] = {}  # each buffer's newest value, for a layer that runs twice

    def rewrite(node: Node) -> list[Node] | None:
        if node.builtin_type == "Dropout":
            on = derived(next(filter(None, node.outputs)), "training_mode")
            dropping = replace(
                node, operator=newest("Dropout", len(node.outputs)), inputs=(*(*node.inputs, "")[:2], on)
            )
            return [call(node, "jaxonnx::True", (), on), dropping]
        if node.builtin_type != "BatchNormalization":
            return None
        kept = {name: node.attributes[name] for name in ("epsilon", "momentum") if name in node.attributes}
        if node not in on_batches:
            is_training = node.attributes.get("training_mode") or any(node.outputs[1:])
            return (
                [call(node, "BatchNormalization", node.inputs, *node.outputs[:3], **kept)]
                if is_training
                else None
            )
        buffers = [
            graph.source_of(name, "Identity", "Cast", "jaxonnx::StopGradient") for name in node.inputs[3:5]
        ]
        inputs = [
            *node.inputs[:3],
            *(latest.get(buffer, name) for buffer, name in zip(buffers, node.inputs[3:5])),
        ]
        new = [
            name or derived(node.outputs[0], "statistic", i)
            for i, name in enumerate((*node.outputs, "", "")[1:3])
        ]
        latest.update((buffer, name) for buffer, name in zip(buffers, new) if buffer in program.buffer_names)
        kept |= {"axis_name": settings.mode.axis_name, "unbiased": program.contents.is_from_pytorch}
        return [call(node, "jaxonnx::TrainingBatchNormalization", inputs, node.outputs[0], *new, **kept)]

    graph = graph.replacing(rewrite)
    updates = [
        call(graph.producers[x], "Identity", [x], derived(name, "updated")) for name, x in latest.items()
    ]
    return replace(
        graph, nodes=(*graph.nodes, *updates), outputs=(*graph.outputs, *(n.outputs[0] for n in updates))
    )


def _norms_on_batches(graph: Graph, settings: Settings) -> set[Node]:
    """The BatchNormalization nodes that use the batch's statistics, and not their running ones."""
    contents, choice = settings.program.contents, settings.mode.batch_statistics
    norms = {
        node: graph.source_of(node.inputs[3])
        for node in graph.all_nodes
        if node.builtin_type == "BatchNormalization"
    }
    if isinstance(choice, tuple):
        names = {n: {n.label, mean, graph.source_of(n.inputs[4])} for n, mean in norms.items()}
        chosen = set()
        for pattern in choice:
            found = {
                n for n in norms if any(x == pattern or fnmatch.fnmatchcase(x, pattern) for x in names[n])
            }
            if not found:
                raise InvalidError(
                    f"batch_statistics: {pattern!r} matches no BatchNormalization node or running statistic"
                    + did_you_mean(pattern.strip("*"), set().union(*names.values()))
                )
            chosen |= found
    else:
        chosen = {
            n
            for n, mean in norms.items()
            if (mean not in contents.frozen_statistics if choice is None else choice)
        }
    for node in chosen.difference(graph.nodes):
        raise UnsupportedError(
            f"{node} is inside control flow, where it cannot train. Pass batch_statistics=False"
        )
    for node in (node for node in chosen if not node.attributes.get("spatial", 1)):
        raise UnsupportedError(
            f"{node} has spatial=0, with which it cannot train. Pass batch_statistics=False"
        )
    return chosen


@internal("True", runs="graph")
def _true() -> np.ndarray:
    return np.array(True)


@internal("TrainingBatchNormalization", outputs=3, channels_last=PER_CHANNEL, state=("mean", "variance"))
def _training_batch_normalization(
    x: Array,
    scale: Array,
    b: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    axis_name: Hashable = None,
    unbiased: bool = False,
) -> tuple[Array, Array, Array]:
    """The result, and the new running statistics. An `unbiased` running variance divides by N - 1."""
    require_rank(x, "x", 1, or_more=True)
    wide, axes = widened(x), (0, *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes) * (1 if axis_name is None else _axis_size(axis_name))
    require(count != 1, "one value for each channel", "more, to take the batch's statistics from")

    def average(values: Array) -> Array:
        own = values.mean(axes, keepdims=True)
        return own if axis_name is None else lax.pmean(own, axis_name)

    # The second step takes out the first one's rounding, so that a flat channel is centred exactly.
    batch_mean = average(wide)
    batch_mean += lax.stop_gradient(average(wide - batch_mean))
    batch = batch_mean.ravel(), average(jnp.square(wide - batch_mean)).ravel()
    y = plain(ops.batch_normalization)(x, scale, b, *batch, epsilon=epsilon)
    size = jnp.asarray(count, wide.dtype)
    new_mean, new_variance = (
        (momentum * old.astype(new.dtype) + (1 - momentum) * lax.stop_gradient(new)).astype(old.dtype)
        for old, new in ((mean, batch[0]), (variance, batch[1] * size / (size - 1) if unbiased else batch[1]))
    )
    return y, new_mean, new_variance


def _axis_size(axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise InvalidError(
            f"found axis_name={axis_name!r}, but no vmap or shard_map around has that axis"
        ) from None
