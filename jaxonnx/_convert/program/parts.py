"""A part of a model as a model of its own, with the choices that the whole was loaded with."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxonnx._convert.program.cutting import cut_proto
from jaxonnx._convert.program.loading import Loaded, Options, load_program
from jaxonnx._convert.program.program import Program
from jaxonnx._convert.program.roles import Group
from jaxonnx._convert.program.saving import to_proto


def load_part(
    program: Program, weights: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str]
) -> Loaded:
    old_names = {new: name for name, new in program.renamed}

    def in_file(names: Any) -> list[str]:
        return [old_names.get(name, name) for name in names]

    proto = to_proto(program, weights, keep_merged=False)
    cut_proto(proto, program, in_file(inputs), in_file(outputs))
    groups: dict[str, Group] = dict.fromkeys(program.contents.constants, "constant")
    groups.update(dict.fromkeys(in_file(program.param_names), "param"))
    groups.update(dict.fromkeys(in_file(program.buffer_names), "buffer"))
    # Subgraphs number the names that they repeat, so without some of them a name may mean another tensor.
    repeated = {name.rpartition("#")[0] for name in groups}
    stable = {name for name in groups if name not in repeated and name.rpartition("#")[0] not in groups}
    options = Options(
        operators=dict(program.operators),
        max_loop_iterations=program.max_loop_iterations,
        dequantize=program.dequantized is not None,
        groups=groups,
        renamed={name: new for name, new in program.renamed if name in stable},
        dequantized=in_file(program.dequantized or ()),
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
