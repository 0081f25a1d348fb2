"""The static half of a model: everything in its file but the weights."""

import functools
import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, fields, replace
from typing import Any

import numpy as np
import onnx

from jaxonnx._convert.files import CacheFolder, ValueType, decode_tensor, decode_type, has_data
from jaxonnx._convert.graph import Built, Graph, TensorRecords, build
from jaxonnx._convert.program.contents import Contents
from jaxonnx._convert.program.finding_quantised import find_quantised
from jaxonnx._convert.program.mode_variants import switch_to_inference, switch_to_training_graph
from jaxonnx._convert.program.notes import read_notes
from jaxonnx._convert.program.quantised_weight import Quantised
from jaxonnx._convert.program.roles import roles_of
from jaxonnx._convert.program.ties import Tie, with_ties
from jaxonnx._convert.program.weights import check_weights
from jaxonnx._core import ModelWarning, UnsupportedError, element_type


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
    ties: tuple[Tie, ...] = ()
    reasons: tuple[tuple[str, str], ...] = ()  # why each weight trains or does not
    remat: bool | tuple[str, ...] = False
    cache: CacheFolder | None = field(default=None, kw_only=True)  # of this process: no part of the content
    decoded: InitVar[tuple[onnx.ModelProto, Built] | None] = None  # the skeleton, if it is at hand

    def __post_init__(self, decoded: tuple[onnx.ModelProto, Built] | None) -> None:
        self.ties = tuple(Tie(*tie) for tie in self.ties)  # a pickle has plain tuples
        self.fields = tuple(getattr(self, entry.name) for entry in fields(self) if entry.name != "cache")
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

    @functools.cached_property
    def without_remat(self) -> "Program":
        return replace(self, remat=False) if self.remat else self

    @functools.cached_property
    def for_inference(self) -> "Program":
        proto = onnx.load_model_from_string(self.skeleton)
        return self._with_file(proto) if switch_to_inference(proto) else self

    @functools.cached_property
    def for_training(self) -> tuple["Program", tuple[str, ...]]:
        """The program that `apply_training` runs, and the buffers whose new values end its outputs."""
        if self.contents.training_graph == "lost":
            raise UnsupportedError(
                "the module that this model was cut from computes something else in training, which a cut "
                "cannot follow. Call `from_torch` on the part of the module that you need"
            )
        if not self.contents.training_graph:
            return self, ()
        proto, renamed = onnx.load_model_from_string(self.skeleton), dict(self.renamed)
        updated = switch_to_training_graph(proto)
        return self._with_file(proto), tuple(renamed.get(name, name) for name in updated)

    def _with_file(self, proto: onnx.ModelProto) -> "Program":
        return replace(self, skeleton=proto.SerializeToString(deterministic=True))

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
        roles = roles_of(self.contents.graph)
        return tuple(name for name in self.buffer_names if "block_scales" in roles[name])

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
        held = weight_types.keys() | {tie.name for tie in self.ties}
        constants = {name: decode_tensor(tensor) for name, tensor in tensors.items() if name not in held}
        input_types = {
            name: decode_type(value.type) for name, value in zip(built.graph.inputs, proto.graph.input)
        }
        graph, shapes = with_ties(without_copies(built.graph, copies), self.ties)
        quantised: dict[str, Quantised] = {}
        if self.dequantized:
            kept = {name: decode_tensor(t) for name, t in tensors.items() if has_data(t)}
            quantised = find_quantised(graph, kept, self.dequantized)[0]
        for name, weight in quantised.items():
            weight_types[name] = ValueType((), np.dtype(np.float32), weight.real_shape)
            input_types.pop(name, None)
        doubles = (name for name, type_ in weight_types.items() if type_.dtype == np.float64)
        notes, renamed = read_notes(proto), dict(self.renamed)

        def here(name: str) -> str:
            return renamed.get(name, name)

        return Contents(
            graph,
            constants | built.literals | shapes,
            input_types,
            weight_types,
            quantised,
            doubles={name: decode_tensor(tensors[name]) for name in doubles if has_data(tensors[name])},
            is_from_pytorch=proto.producer_name == "pytorch",
            frozen_statistics=set(map(here, notes.frozen_statistics)),
            stop_gradient=set(map(here, notes.stop_gradient)),
            restored={here(name): here(source) for name, source in notes.restored.items()},
            aliases={here(name): others for name, others in notes.aliases.items()},
            training_graph=notes.training_graph
            if proto.training_info or notes.training_graph == "lost"
            else "",
            detached_outputs=TensorRecords(proto).detached_outputs,
        )

    @functools.cached_property
    def identity(self) -> tuple[Any, ...]:
        return (hashlib.sha256(self.skeleton).digest(), *self.fields[1:])

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.identity[:3])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.identity == other.identity)


def without_copies(graph: Graph, copies: Mapping[str, str]) -> Graph:
    """Drop the Identity nodes whose results are weights of their own."""
    return replace(graph, nodes=tuple(node for node in graph.nodes if copies.keys().isdisjoint(node.outputs)))
