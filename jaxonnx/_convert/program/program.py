"""The static half of a model: everything in its file but the weights."""

import functools
import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, fields, replace
from typing import Any

import numpy as np
import onnx

from jaxonnx._convert.files import ValueType, decode_tensor, decode_type, has_data
from jaxonnx._convert.graph import Built, Graph, build
from jaxonnx._convert.program.contents import Contents
from jaxonnx._convert.program.finding_quantised import find_quantised
from jaxonnx._convert.program.quantised_weight import Quantised
from jaxonnx._convert.program.roles import block_scales
from jaxonnx._convert.program.weights import check_weights
from jaxonnx._core import ModelWarning, element_type


@dataclass(eq=False)
class Program:
    """Compares and hashes by content, so that two loads of one file share a user's compiled functions."""

    skeleton: bytes = field(repr=False)  # the ModelProto, less the weights that the model holds in full
    param_names: tuple[str, ...]
    buffer_names: tuple[str, ...]
    copies: tuple[tuple[str, str], ...]  # a weight that the file stores as an Identity, and its source
    operators: tuple[tuple[str, Any], ...]
    max_loop_iterations: int | None
    renamed: tuple[tuple[str, str], ...] = ()  # a weight's name in the file, and its name everywhere else
    dequantized: tuple[str, ...] | None = None  # with `dequantize=True`, the weights that became floats
    compute_type: str | None = None  # what `astype` chose
    decoded: InitVar[tuple[onnx.ModelProto, Built] | None] = None  # the skeleton, if it is at hand

    def __post_init__(self, decoded: tuple[onnx.ModelProto, Built] | None) -> None:
        self.fields = tuple(getattr(self, entry.name) for entry in fields(self))
        self.plans: dict[Any, Any] = {}  # the latest ways to run it, by what is fed and what is asked for
        self._warned: set[str] = set()
        self._siblings: dict[str | None, Program] = {}  # by compute type, of which there are four
        if decoded:
            self.contents = self._decode(*decoded)

    @functools.cached_property
    def contents(self) -> Contents:
        return self._decode(*self.rebuild())

    def in_type(self, compute_type: str | None) -> "Program":
        """The same program in another float type. It is kept, so that its compiled plans are."""
        self._siblings.setdefault(self.compute_type, self)
        if compute_type not in self._siblings:
            other = self._siblings[compute_type] = replace(self, compute_type=compute_type)
            other.contents, other._siblings, other._warned = self.contents, self._siblings, self._warned
        return self._siblings[compute_type]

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
        return proto, build(proto, dict(self.operators), dict(self.renamed))

    def _decode(self, proto: onnx.ModelProto, built: Built) -> Contents:
        copies = dict(self.copies)
        tensors = built.tensors | {copy: built.tensors[source] for copy, source in copies.items()}
        weight_types = {
            name: ValueType((), element_type(tensors[name].data_type), tuple(tensors[name].dims))
            for name in (*self.param_names, *self.buffer_names)
        }
        constants = {name: decode_tensor(t) for name, t in tensors.items() if name not in weight_types}
        graph, quantised = without_copies(built.graph, copies), dict[str, Quantised]()
        input_types = {name: decode_type(value.type) for name, value in zip(graph.inputs, proto.graph.input)}
        if self.dequantized:
            kept = {name: decode_tensor(t) for name, t in tensors.items() if has_data(t)}
            quantised = find_quantised(graph, kept, self.dequantized)[0]
        for name, weight in quantised.items():
            weight_types[name] = ValueType((), np.dtype(np.float32), weight.real_shape)
            input_types.pop(name, None)
        doubles = {
            n: decode_tensor(tensors[n])
            for n, t in weight_types.items()
            if t.dtype == np.float64 and has_data(tensors[n])
        }
        is_from_pytorch = proto.producer_name == "pytorch"
        return Contents(
            graph, constants | built.literals, input_types, weight_types, quantised, doubles, is_from_pytorch
        )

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


def without_copies(graph: Graph, copies: Mapping[str, str]) -> Graph:
    """Drop the Identity nodes whose results are weights of their own."""
    return replace(graph, nodes=tuple(node for node in graph.nodes if copies.keys().isdisjoint(node.outputs)))
