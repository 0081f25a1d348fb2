"""A part of a model as a model of its own, with the choices that the whole was loaded with."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxonnx._convert.program.cutting import cut_proto
from jaxonnx._convert.program.loading import Loaded, load_program
from jaxonnx._convert.program.notes import Choice, read_notes, write_notes
from jaxonnx._convert.program.options import Options, Settled
from jaxonnx._convert.program.program import Program
from jaxonnx._convert.program.saving import to_proto


def load_part(
    program: Program, weights: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str]
) -> Loaded:
    old_names = {new: name for name, new in program.renamed}

    def in_file(names: Any) -> list[str]:
        return [old_names.get(name, name) for name in names]

    proto = to_proto(program, weights, keep_merged=False)
    cut_proto(proto, program, in_file(inputs), in_file(outputs))
    if (notes := read_notes(proto)).training_graph:
        notes.training_graph = "lost"
        write_notes(proto, notes)
        proto.ClearField("training_info")
    reasons, sources = dict(program.reasons), {tie.name: tie.source for tie in program.ties}
    groups = dict.fromkeys(program.contents.constants, Choice("constant"))
    for name in (*program.param_names, *program.buffer_names, *sources):
        own = sources.get(name, name)
        groups[old_names.get(name, name)] = Choice(
            "param" if own in program.param_names else "buffer",
            reasons.get(own, ""),
        )
    # Subgraphs number the names that they repeat, so without some of them a name may mean another tensor.
    repeated = {name.rpartition("#")[0] for name in groups}
    stable = {name for name in groups if name not in repeated and name.rpartition("#")[0] not in groups}
    renamed = {name: new for name, new in program.renamed if name in stable}
    options = Options(
        operators=dict(program.operators),
        max_loop_iterations=program.max_loop_iterations,
        dequantize=program.dequantized is not None,
        remat=program.remat,
        cache=program.cache,
        settled=Settled(groups, renamed, in_file(program.dequantized or ()), in_file(sources)),
    )
    part, params, buffers, _ = load_program(proto, options)
    # The file has rounded these, and the part goes on from what the model holds.
    exact = {name for q in part.contents.quantised.values() for name in (q.values, q.scale, q.zero_point)}
    if program.compute_type:
        exact |= weights.keys() - set(program.dequantized or ()) - _ranges(program)
    held = {name: weights[name] for name in exact & weights.keys() if old_names.get(name, name) in stable}
    params, buffers = ({name: held.get(name, value) for name, value in x.items()} for x in (params, buffers))
    return Loaded(part.in_type(program.compute_type), params, buffers, [])


def _ranges(program: Program) -> set[str]:
    return {name for q in program.contents.quantised.values() for name in (q.scale, q.zero_point)}
