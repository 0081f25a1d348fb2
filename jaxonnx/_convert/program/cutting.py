"""Cutting a model's proto down to the part between named values, and saying where to cut."""

from collections.abc import Iterable, Sequence

import onnx
from onnx import ModelProto, helper

from jaxonnx._convert.graph import free_names, in_file
from jaxonnx._convert.program.program import Program


def cut_proto(proto: ModelProto, program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Keep what computes `outputs` from `inputs` and from any of the model's inputs still needed."""
    graph = proto.graph
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needed, kept, pending = set(outputs), set(), list(outputs)
    while pending:
        name = pending.pop()
        if name in producers and name not in inputs and producers[name] not in kept:
            kept.add(producers[name])
            reads = free_names(graph.node[producers[name]])
            needed |= reads
            pending += reads
    for index in reversed(range(len(graph.node))):
        if index not in kept:
            del graph.node[index]
    for node in graph.node:  # a sibling of a needed output may itself have become an input
        node.output[:] = [f"{name}#unused" if name in inputs else name for name in node.output]

    # Inference runs on the skeleton: with its weights a model may be past protobuf's 2 GB.
    typed = onnx.shape_inference.infer_shapes(program.skeleton, data_prop=True).graph
    types = {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer}
    types |= {value.name: value for value in (*typed.value_info, *typed.output, *typed.input)}
    remaining = [value.name for value in graph.input if value.name in needed and value.name not in inputs]
    for field, names in ((graph.input, [*remaining, *inputs]), (graph.output, outputs)):
        del field[:]
        field.extend(types.get(name) or helper.make_empty_tensor_value_info(name) for name in names)
    for entries in (graph.initializer, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name not in needed or entries[index].name in inputs:
                del entries[index]


def cut_advice(program: Program, fed: Sequence[str], outputs: Sequence[str], computed: Iterable[str]) -> str:
    """The end of an error: the calls that part a model where its trace stopped, after `computed`."""
    graph = program.contents.graph.between(fed, tuple(outputs))
    # The values inside a local function have no name in the file that a cut could take.
    named = {
        name for node in onnx.load_model_from_string(program.skeleton).graph.node for name in node.output
    }
    data = set(fed)
    for node in graph.nodes:
        data.update(() if data.isdisjoint(node.reads) else node.outputs)
    ready, needed, border = data & set(map(in_file, computed)), set(outputs), list[str]()
    for node in reversed(graph.nodes):
        wanted = [name for name in node.outputs if name in needed]
        if not ready.issuperset(wanted):
            needed.update(node.reads)
        elif named.issuperset(wanted):
            border[:0] = wanted
        else:
            needed.update(node.reads)
            ready.update(data.intersection(node.reads))
    if not border:
        return ""
    inner = [name for name in fed if name not in program.contents.graph.inputs]
    head = f"{border}, inputs={inner}" if inner else f"{border}"
    rest = "" if tuple(outputs) == program.contents.graph.outputs else f"{list(outputs)}, "
    rest += f"inputs={[name for name in inner if name in needed] + border}"
    return f". The part before this node compiles: model.cut({head}). The rest is model.cut({rest})"
