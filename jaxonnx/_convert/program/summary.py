"""What a model is made of, for `repr(model)` and `jaxonnx inspect`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx

from jaxonnx._convert.files import Source, ValueType, read_model
from jaxonnx._convert.graph import build, in_running_order, qualified
from jaxonnx._convert.program.loading import load_program
from jaxonnx._convert.program.options import Options
from jaxonnx._convert.program.program import Program
from jaxonnx._core import printable


class ValueInfo(NamedTuple):
    """An input or output, as the file declares it. A free axis is its name, or None if it has none."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None


class NodeInfo(NamedTuple):
    """A node of the main graph. An omitted input or output is the empty string."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class WeightInfo(NamedTuple):
    """A weight, and why it trains or does not. `tied_to` has its other names in the file or in the source."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    kind: Literal["param", "buffer"]
    reason: str
    tied_to: tuple[str, ...]


def list_weights(
    program: Program, params: Mapping[str, Any], buffers: Mapping[str, Any]
) -> tuple[WeightInfo, ...]:
    reasons, others = dict(program.reasons), defaultdict[str, Sequence[str]](tuple, program.contents.aliases)
    for tie in program.ties:
        others[tie.source] = (*others[tie.source], tie.name)

    def info(name: str, x: Any, kind: Literal["param", "buffer"]) -> WeightInfo:
        reason = reasons.get(name) or "as in the stored model"
        if any(n.startswith("onnx::") for n in others[name]):
            reason += ". The tie is assumed from equal values"
        return WeightInfo(name, x.shape, x.dtype, kind, reason, tuple(others[name]))

    return (
        *(info(*item, "param") for item in params.items()),
        *(info(*item, "buffer") for item in buffers.items()),
    )


def list_nodes(proto: onnx.ModelProto, renamed: Iterable[tuple[str, str]] = ()) -> tuple[NodeInfo, ...]:
    new = dict(renamed)
    return tuple(
        NodeInfo(
            node.name, node.op_type, *(tuple(new.get(n, n) for n in x) for x in (node.input, node.output))
        )
        for node in in_running_order(list(proto.graph.node), set())
    )


def summarise(program: Program) -> dict[str, Any]:
    contents = program.contents
    operators = Counter(qualified(n.operator.domain, n.operator.op_type) for n in contents.graph.all_nodes)

    def tensors(names: Iterable[str], types: Mapping[str, ValueType]) -> dict[str, str]:
        return {name: str(types[name]) for name in names}

    def elements(names: Iterable[str]) -> int:
        return sum(
            math.prod(n for n in contents.weight_types[name].shape or () if isinstance(n, int))
            for name in names
        )

    return {
        "inputs": tensors(program.input_names, contents.input_types),
        "outputs": dict(zip(contents.graph.outputs, map(str, contents.graph.output_types))),
        "parameters": tensors(program.param_names, contents.weight_types),
        "parameter_count": elements(program.param_names),
        "buffers": tensors(program.buffer_names, contents.weight_types),
        "buffer_count": elements(program.buffer_names),
        "operators": dict(operators.most_common()),
    }


def inspect_file(source: Source, with_nodes: bool = False) -> tuple[Program, dict[str, Any]]:
    """A file's program and its summary, also for a model that cannot run, with its unsupported operators."""
    proto, large = read_model(source)
    large.put_back(proto)
    unsupported = build(proto, {}).unsupported
    # `inspect` never runs the model, so any function lets it load.
    stand_ins = {name.rpartition(" (opset")[0]: print for name in unsupported}
    opsets = {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}
    facts: dict[str, Any] = {
        "producer": f"{proto.producer_name!s} {proto.producer_version!s}".strip(),
        "opsets": opsets,
    }
    program = load_program(proto, Options(operators=stand_ins)).program
    facts |= summarise(program)
    facts["unsupported"] = dict(unsupported)
    return program, facts | ({"nodes": [node._asdict() for node in list_nodes(proto)]} if with_nodes else {})


def short_text(summary: Mapping[str, Any], most: int = 6) -> str:
    def some(entries: list[str]) -> str:
        more = f", and {len(entries) - most} more" if len(entries) > most else ""
        return ", ".join(entries[:most]) + more or "none"

    lines = {
        "inputs": some([f"{name}: {type_}" for name, type_ in summary["inputs"].items()]),
        "outputs": some([f"{name}: {type_}" for name, type_ in summary["outputs"].items()]),
        "params": f"{summary['parameter_count']:,} in {len(summary['parameters'])} tensors",
        "buffers": f"{summary['buffer_count']:,} in {len(summary['buffers'])} tensors",
        "operators": some([f"{name} x{count}" for name, count in summary["operators"].items()]),
    }
    return "\n".join(f"  {label:<10}{printable(text)}" for label, text in lines.items())
