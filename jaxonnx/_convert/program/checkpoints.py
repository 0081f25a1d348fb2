"""Taking a checkpoint's weights, whose names and split may be those of an earlier release."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxonnx._convert.program.program import Program
from jaxonnx._convert.program.weights import require_dict
from jaxonnx._core import InvalidError, is_readable, known

Weights = Mapping[str, Any]


def adopted(
    program: Program, own: tuple[Weights, Weights], params: Weights | None, buffers: Weights | None
) -> tuple[Program, dict[str, Any]]:
    """The program for these weights, and all of them. `own` stands in for a dict that is None."""
    given: dict[str, Any] = {}
    for what, group in (("buffers", buffers), ("params", params)):
        given |= {} if group is None else require_dict(group, what)
    weights = {**(own[0] if params is None else {}), **(own[1] if buffers is None else {})}
    held, contents = {**own[0], **own[1]}, program.contents
    lacking = [
        name for name in contents.restored if name in held and name not in weights and name not in given
    ]
    # These have moved between the two dicts, so a checkpoint that gives only one may lack them.
    moved = (*program.scale_buffers, *(contents.restored.values() if lacking else ()))
    weights |= {name: held[name] for name in moved if name in held and (params is None or buffers is None)}
    for name, merged_with in contents.restored.items() if lacking else ():
        if name in held:
            dropped = np.zeros(held[name].shape, held[name].dtype)
            weights[name] = given.get(merged_with, held[name]) if merged_with else dropped
    weights |= given
    for name, others in contents.aliases.items():
        for other in weights.keys() & others:
            if not _may_be_equal(weights.pop(other), weights.get(name), default=True):
                raise InvalidError(f"found different values for {name!r} and {other!r}, which are one weight")
    for tie in program.ties:
        if tie.name not in weights or tie.source not in weights:
            continue
        source = weights[tie.source]
        if np.size(source) == np.prod(tie.shape) and _may_be_equal(
            weights[tie.name], tie.value(source), default=False
        ):
            del weights[tie.name]
        else:
            program = _untied(program, tie.name, tie.source)
    groups = (
        {name: x for name, x in weights.items() if (name in program.buffer_names) == b} for b in (False, True)
    )
    return program, program.weights(*groups)


def _may_be_equal(a: Any, b: Any, default: bool) -> bool:
    return np.array_equal(known(a, "a weight"), known(b, "a weight")) if is_readable((a, b)) else default


def _untied(program: Program, name: str, source: str) -> Program:
    is_param = source in program.param_names
    return replace(
        program,
        param_names=(*program.param_names, name) if is_param else program.param_names,
        buffer_names=program.buffer_names if is_param else (*program.buffer_names, name),
        ties=tuple(tie for tie in program.ties if tie.name != name),
        reasons=(*program.reasons, (name, f"a checkpoint gave it other values than {source!r}")),
    )
