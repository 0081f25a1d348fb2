"""Switching BatchNormalization and Dropout to training, whatever mode the file was exported in."""

import math
from collections.abc import Hashable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx import ops
from jaxonnx._convert.graph import Graph, Node, derived, newest, source_call, was_training
from jaxonnx._convert.passes.rewriting import Settings, call, internal
from jaxonnx._convert.program import best_matches
from jaxonnx._core import (
    Array,
    InvalidError,
    UnsupportedError,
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

    def dropout(node: Node) -> list[Node]:
        on = derived(next(filter(None, node.outputs)), "training_mode")
        data, ratio = (*node.inputs, "")[:2]
        dropping = replace(node, operator=newest("Dropout", len(node.outputs)), inputs=(data, ratio, on))
        return [call(node, "jaxonnx::True", (), on), dropping]

    def norm(node: Node) -> list[Node]:
        kept = {name: node.attributes[name] for name in ("epsilon", "momentum") if name in node.attributes}
        if node not in on_batches:
            on_running = call(node, "BatchNormalization", node.inputs, *node.outputs[:3], **kept)
            return [on_running if was_training(node) else node]
        inputs, outputs = list(node.inputs), [*node.outputs, "", ""][:3]
        for position in (1, 2):  # the mean and the variance
            buffer = graph.source_of(inputs[position + 2], "Identity", "Cast", "jaxonnx::StopGradient")
            inputs[position + 2] = latest.get(buffer, inputs[position + 2])
            outputs[position] = outputs[position] or derived(outputs[0], "statistic", position)
            if buffer in program.buffer_names:
                latest[buffer] = outputs[position]
        is_from_pytorch = program.contents.is_from_pytorch or source_call(node) is not None
        kept |= {"axis_name": settings.mode.axis_name, "unbiased": is_from_pytorch}
        return [call(node, "jaxonnx::TrainingBatchNormalization", inputs, *outputs, **kept)]

    rewrites = {"Dropout": dropout, "BatchNormalization": norm}
    graph = graph.replacing(lambda node: rewrites.get(node.builtin_type, lambda node: None)(node))
    updated = {derived(name, "updated"): value for name, value in latest.items()}
    copies = (call(graph.producers[value], "Identity", [value], name) for name, value in updated.items())
    return replace(graph, nodes=(*graph.nodes, *copies), outputs=(*graph.outputs, *updated))


def _norms_on_batches(graph: Graph, settings: Settings) -> set[Node]:
    """The BatchNormalization nodes that use the batch's statistics, and not their running ones."""
    frozen, choice = settings.program.contents.frozen_statistics, settings.mode.batch_statistics
    norms = (node for node in graph.all_nodes if node.builtin_type == "BatchNormalization")
    names = {node: (*map(graph.source_of, node.inputs[3:5]), node.label) for node in norms}
    if isinstance(choice, tuple):
        chosen = set(
            best_matches(choice, names, "batch_statistics", "a BatchNormalization or its statistics")
        )
    else:
        chosen = {node for node in names if (names[node][0] not in frozen if choice is None else choice)}
    for node in chosen:
        if node not in graph.nodes or not node.attributes.get("spatial", 1):
            place = "has spatial=0" if node in graph.nodes else "is inside control flow"
            raise UnsupportedError(f"{node} {place}, so it cannot train. Leave it out of `batch_statistics`")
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
