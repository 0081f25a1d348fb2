"""One ONNX model from a module's exports in its two modes."""

import hashlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto

from jaxonnx._convert.files import graphs_of
from jaxonnx._convert.graph import NODE_RECORDS
from jaxonnx._convert.program import Choice, switch_to_inference, write_notes
from jaxonnx._core import UnsupportedError
from jaxonnx.model import Model, load


def from_torch(module: Any, *example_inputs: Any, dynamic_shapes: Any = None) -> Model:
    """A PyTorch module as a model that trains as the module does. It needs the extra "torch".

    Weights have the names of `state_dict`, and a parameter trains if it has `requires_grad`. A call of the
    model is the module's in `eval()`. `apply_training` is the module's in `train()`, where a submodule that
    is in `eval()` inside a training module stays so. The module is left as it was.

    Args:
        module: A `torch.nn.Module` that `torch.export` can trace.
        example_inputs: The arguments of one call.
        dynamic_shapes: The free axes, as `torch.onnx.export` takes them. By default the first of each input.
    """
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        raise UnsupportedError(
            "from_torch needs PyTorch and onnxscript. Install jaxonnx with its extra 'torch'"
        )
    from jaxonnx._pytorch.exporting import export_module

    inference, training, updated, weights, notes = export_module(module, example_inputs, dynamic_shapes)
    first_names = {other: name for name, others in notes.aliases.items() for other in others}
    for proto in (inference, training):
        _rename(proto.graph, lambda name: first_names.get(name, name))
        _keep_once(proto.graph)
    updated = _without_unchanged(training.graph, updated)
    if updated or _fingerprint(inference.graph, weights, ()) != _fingerprint(
        training.graph, weights, ("Dropout",)
    ):
        proto, notes.training_graph = inference, "stored"
        notes.groups |= {
            name: Choice("buffer", "the module changes it in training")
            for name in updated
            if name not in weights
        }
        _add_training_graph(proto, training.graph, {*weights, *updated}, updated)
    else:
        proto = training
        switch_to_inference(proto)
    stored = {tensor.name for tensor in proto.graph.initializer}
    proto.graph.initializer.extend(tensor for name, tensor in weights.items() if name not in stored)
    _tidy(proto.graph, name_the_batch=dynamic_shapes is None)
    write_notes(proto, notes)
    return load(proto)


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in (inner for attribute in node.attribute for inner in graphs_of(attribute)):
            yield from _all_nodes(inner)


def _rename(graph: GraphProto, new_name: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = new_name(value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and new_name(name) for name in names]
        for inner in (inner for attribute in node.attribute for inner in graphs_of(attribute)):
            _rename(inner, new_name)


def _keep_once(graph: GraphProto) -> None:
    """A weight that has several names may be stored under each."""
    for entries in (graph.initializer, graph.value_info):
        last = {entry.name: index for index, entry in enumerate(entries)}
        for index in sorted(set(range(len(entries))) - set(last.values()), reverse=True):
            del entries[index]


def _without_unchanged(graph: GraphProto, updated: list[str]) -> list[str]:
    """The buffers whose new values end the outputs, less those that the graph only hands back."""
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    first, changed = len(graph.output) - len(updated), list[str]()
    for index, name in reversed(list(enumerate(updated, first))):
        value = graph.output[index].name
        while value in sources:
            value = sources[value]
        if value == name:
            del graph.output[index]
        else:
            changed.insert(0, name)
    return changed


def _fingerprint(graph: GraphProto, weights: Mapping[str, Any], skipped: tuple[str, ...]) -> list[bytes]:
    """For each output, a hash of how it is computed, whatever the values on the way are called."""

    def digest(*parts: bytes) -> bytes:
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()

    hashes = {
        t.name: digest(str(t.dims).encode(), t.raw_data) for t in graph.initializer if t.name not in weights
    }
    for node in graph.node:
        inputs = [hashes.get(name, name.encode()) for name in node.input]
        attributes = [attribute.SerializeToString(deterministic=True) for attribute in node.attribute]
        passes_on = node.op_type in ("Identity", *skipped) or (node.op_type == "Dropout" and len(inputs) < 3)
        for position, name in enumerate(node.output):
            own = digest(f"{node.op_type} {position}".encode(), *attributes, *inputs)
            hashes[name] = inputs[0] if passes_on and not position else own
    return [hashes.get(value.name, value.name.encode()) for value in graph.output]


def _add_training_graph(proto: ModelProto, graph: GraphProto, shared: set[str], updated: list[str]) -> None:
    """ONNX has a place for it, which runtimes ignore. It reads the main graph's inputs and weights."""
    stored = {tensor.name for tensor in proto.graph.initializer}
    proto.graph.initializer.extend(t for t in graph.initializer if t.name in updated and t.name not in stored)
    shared = shared | {value.name for value in proto.graph.input}
    _rename(graph, lambda name: name if name in shared else f"training/{name}")
    info = proto.training_info.add()
    own = [tensor for tensor in graph.initializer if tensor.name not in shared]
    info.algorithm.MergeFrom(
        GraphProto(name="training", node=graph.node, output=graph.output, initializer=own)
    )
    _tidy(info.algorithm, name_the_batch=False)
    for name, value in zip(updated, graph.output[len(graph.output) - len(updated) :]):
        info.update_binding.add(key=name, value=value.name)


def _tidy(graph: GraphProto, name_the_batch: bool) -> None:
    """Drop the stack traces, which hold the user's paths, and give the free first axis a readable name."""
    for node in _all_nodes(graph):
        kept = [(entry.key, entry.value) for entry in node.metadata_props if entry.key in NODE_RECORDS]
        node.ClearField("metadata_props")
        for key, value in kept:
            node.metadata_props.add(key=key, value=value)
    values = (*graph.input, *graph.output, *graph.value_info) if name_the_batch else ()
    axes = [axis for value in values for axis in value.type.tensor_type.shape.dim if axis.dim_param]
    batch = axes[0].dim_param if axes else None
    for axis in (axis for axis in axes if axis.dim_param == batch):
        axis.dim_param = "batch"
