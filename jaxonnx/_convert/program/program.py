"""The static half of a model: everything in its file but the weights."""

import functools
import hashlib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np
import onnx

from jaxonnx._convert.files import Source, ValueType, clear_data, decode_tensor, decode_type, read_model
from jaxonnx._convert.graph import Built, Custom, Graph, build, find_statics, opset_advice
from jaxonnx._convert.program.roles import Group, block_scales, classify, merged_copies, override
from jaxonnx._convert.program.weights import check_weights
from jaxonnx._core import (
    InvalidError,
    ModelWarning,
    UnsupportedError,
    canonical,
    element_type,
    narrowed,
    printable,
    require,
)

Weights = dict[str, jax.Array]
MAX_COPIED_ELEMENTS = 2**31  # each Identity of an initializer can be a weight of its own
_SMALL_BYTES = 2**14  # such tensors go to the device together, as a call costs more than their copy


@dataclass(frozen=True)
class Contents:
    """What a program's skeleton decodes to."""

    graph: Graph
    constants: dict[str, np.ndarray]
    input_types: dict[str, ValueType]
    weight_types: dict[str, ValueType]


@dataclass(eq=False)
class Program:
    """Compares and hashes by content, so that two loads of one file share a user's compiled functions."""

    skeleton: bytes = field(repr=False)  # the ModelProto, less the data of its weights
    param_names: tuple[str, ...]
    buffer_names: tuple[str, ...]
    copies: tuple[tuple[str, str], ...]  # a weight that the file stores as an Identity, and its source
    operators: tuple[tuple[str, Any], ...]
    max_loop_iterations: int | None
    decoded: InitVar[tuple[onnx.ModelProto, Built] | None] = None  # the skeleton, if it is at hand

    def __post_init__(self, decoded: tuple[onnx.ModelProto, Built] | None) -> None:
        self.fields = tuple(getattr(self, entry.name) for entry in fields(self))
        self.plans: dict[Any, Any] = {}  # the latest ways to run it, by what is fed and what is asked for
        self._warned: set[str] = set()
        if decoded:
            self.contents = self._decode(*decoded)

    @functools.cached_property
    def contents(self) -> Contents:
        return self._decode(*self.rebuild())

    def warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, ModelWarning, stacklevel=2)

    @functools.cached_property
    def input_names(self) -> tuple[str, ...]:
        """The inputs that no initializer backs."""
        stored = self.contents.constants.keys() | self.contents.weight_types.keys()
        return tuple(name for name in self.contents.graph.inputs if name not in stored)

    @functools.cached_property
    def scale_buffers(self) -> tuple[str, ...]:
        """The buffers that a checkpoint may hold among its parameters."""
        scales = block_scales(self.contents.graph)
        return tuple(name for name in self.buffer_names if name in scales)

    def weights(self, params: Mapping[str, Any], buffers: Mapping[str, Any]) -> dict[str, Any]:
        """Both in one dict, once they are seen to be this program's."""
        are_dicts = isinstance(params, Mapping) and isinstance(buffers, Mapping)
        if are_dicts and len(params) > len(self.param_names):
            moved = {name: params[name] for name in self.scale_buffers if name in params}
            params, buffers = {n: params[n] for n in params if n not in moved}, {**buffers, **moved}
        check_weights(params, self.param_names, self.contents.weight_types, "params")
        check_weights(buffers, self.buffer_names, self.contents.weight_types, "buffers")
        return {**params, **buffers}

    def rebuild(self) -> tuple[onnx.ModelProto, Built]:
        proto = onnx.load_model_from_string(self.skeleton)
        return proto, build(proto, dict(self.operators))

    def _decode(self, proto: onnx.ModelProto, built: Built) -> Contents:
        copies = dict(self.copies)
        tensors = built.tensors | {copy: built.tensors[source] for copy, source in copies.items()}
        weight_types = {
            name: ValueType((), element_type(tensors[name].data_type), tuple(tensors[name].dims))
            for name in (*self.param_names, *self.buffer_names)
        }
        constants = {name: decode_tensor(t) for name, t in tensors.items() if name not in weight_types}
        input_types = {value.name: decode_type(value.type) for value in proto.graph.input}
        return Contents(_without(built.graph, copies), constants | built.literals, input_types, weight_types)

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return (hashlib.sha256(self.skeleton).digest(), *self.fields[1:])

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._identity[:3])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._identity == other._identity)


def load_program(
    source: Source,
    trainable: Iterable[str],
    frozen: Iterable[str],
    operators: Custom,
    max_loop_iterations: int | None,
    settled: Mapping[str, Group] | None = None,
) -> tuple[Program, Weights, Weights]:
    """Split a model into its program, parameters and buffers. `settled` groups are not decided anew."""
    limit = max_loop_iterations
    valid = limit is None or (isinstance(limit, int | np.integer) and 0 < limit < 2**31)
    require(valid, f"max_loop_iterations={limit!r}", "None or a positive 32-bit integer")
    for name, function in operators.items():
        require(isinstance(name, str) and callable(function), f"operators[{name!r}]", "a name and a function")
    program, arrays = _split(read_model(source), trainable, frozen, operators, limit, settled or {})

    def to_device(names: tuple[str, ...]) -> Weights:
        # The parsed file is gone by now, and each host copy goes as its device copy arrives.
        small = [name for name in names if arrays[name].nbytes <= _SMALL_BYTES]
        placed: Weights = {}
        for group in (small, *([name] for name in names if arrays[name].nbytes > _SMALL_BYTES)):
            with jax.ensure_compile_time_eval():
                copies = jax.device_put([narrowed(arrays.pop(name), f"tensor {name!r}") for name in group])
            placed.update(zip(group, jax.block_until_ready(copies)))
        return {name: placed[name] for name in names}

    return program, to_device(program.param_names), to_device(program.buffer_names)


def _split(
    proto: onnx.ModelProto,
    trainable: Iterable[str],
    frozen: Iterable[str],
    operators: Custom,
    limit: int | None,
    settled: Mapping[str, Group],
) -> tuple[Program, dict[str, np.ndarray]]:
    built = build(proto, operators)
    _require_supported(built)
    if not built.graph.outputs:
        raise InvalidError("the model's graph has no outputs")
    arrays = {name: decode_tensor(tensor) for name, tensor in built.tensors.items()}
    copies = merged_copies(built.graph, arrays.keys() - built.from_constant_nodes, proto)
    repeated = sum(arrays[source].size for source in copies.values())
    require(repeated <= MAX_COPIED_ELEMENTS, f"{repeated:,} elements in copies of weights", "at most 2**31")
    arrays |= {copy: arrays[source] for copy, source in copies.items()}
    graph = _without(built.graph, copies)
    statics = find_statics(graph, [*arrays, *built.literals])
    groups = classify(proto, graph, arrays, built.from_constant_nodes, statics.settings)
    groups = {name: settled.get(name, group) for name, group in groups.items()}
    override(groups, arrays, statics.needed, trainable, frozen)
    shared_with_constant = {source for copy, source in copies.items() if groups[copy] == "constant"}
    for name, tensor in built.tensors.items():
        # A float64 weight narrows in JAX's 32-bit mode; the original stays, to be saved if unchanged.
        narrows = canonical(arrays[name].dtype) != arrays[name].dtype if groups[name] != "constant" else True
        if not narrows and name not in shared_with_constant:
            clear_data(tensor)
    program = Program(
        proto.SerializeToString(deterministic=True),
        tuple(name for name, group in groups.items() if group == "param"),
        tuple(name for name, group in groups.items() if group == "buffer"),
        tuple(copies.items()),
        tuple(sorted(operators.items(), key=lambda item: item[0])),
        limit,
        (proto, built),
    )
    return program, {name: array for name, array in arrays.items() if groups[name] != "constant"}


def _without(graph: Graph, copies: Mapping[str, str]) -> Graph:
    """Drop the Identity nodes whose results are weights of their own."""
    return replace(graph, nodes=tuple(node for node in graph.nodes if copies.keys().isdisjoint(node.outputs)))


def _require_supported(built: Built) -> None:
    if built.unsupported:
        names = ", ".join(f"{printable(name)} x{count}" for name, count in sorted(built.unsupported.items()))
        advice = opset_advice(built.oldest_unsupported_opset)
        raise UnsupportedError(
            f"the model uses operators that jaxonnx does not have: {names}{advice}. "
            f"{'Or give' if advice else 'Give'} each a function with "
            "load(..., operators={'domain::Name': function})"
        )
