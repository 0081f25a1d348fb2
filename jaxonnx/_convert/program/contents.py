"""What a program's skeleton decodes to."""

import functools
from collections.abc import Set
from dataclasses import dataclass

import numpy as np

from jaxonnx._convert.files import ValueType
from jaxonnx._convert.graph import Graph, Node, detached, knowable
from jaxonnx._convert.program.quantised_weight import Quantised
from jaxonnx._core import element_type

_CHANGE_TYPE = {
    "Cast",
    "CastLike",
    "Shape",
    "Size",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
}


@dataclass(frozen=True)
class Contents:
    """A file's graph and tensors, by the names that the model has for them.

    Attributes:
        quantised: The weights that are floats here, and quantised in the file.
        doubles: The file's float64 weights, where JAX's 32-bit mode has narrowed the model's own.
        frozen_statistics, stop_gradient, restored, aliases, training_graph: As `Notes` has them.
        detached_outputs: The outputs that the source gave without a gradient.
    """

    graph: Graph
    constants: dict[str, np.ndarray]
    input_types: dict[str, ValueType]
    weight_types: dict[str, ValueType]
    quantised: dict[str, Quantised]
    doubles: dict[str, np.ndarray]
    is_from_pytorch: bool
    frozen_statistics: Set[str]
    stop_gradient: Set[str]
    restored: dict[str, str]
    aliases: dict[str, list[str]]
    training_graph: str
    detached_outputs: Set[str]

    @functools.cached_property
    def detached(self) -> tuple[Set[str], Set[tuple[str, int]]]:
        """The values that pass no gradient, and single inputs by their node's first result and position."""
        values, inputs = detached(self.graph, self.constants.__contains__)
        return values | self.stop_gradient, inputs

    @functools.cached_property
    def element_types(self) -> frozenset[np.dtype]:
        """Those of the inputs and stored tensors, and those that nodes ask for."""
        made = (_type_made_by(node) for node in self.graph.all_nodes)
        return frozenset(dtype for dtype in (*self._declared_types.values(), *made) if dtype is not None)

    @functools.cached_property
    def is_quantised(self) -> bool:
        return any("Quantize" in op_type for op_type in self.graph.op_types) or bool(self.quantised)

    @functools.cached_property
    def has_doubles(self) -> bool:
        return np.dtype(np.float64) in self.element_types

    @functools.cached_property
    def has_double_data(self) -> bool:
        """Whether any float64 value depends on an input or a weight."""
        doubles = {
            name for name, dtype in self._declared_types.items() if dtype is not None and dtype == np.float64
        }
        for node in self.graph.all_nodes if self.has_doubles else ():
            made = _type_made_by(node)
            sources = (
                node.inputs[1:]
                if node.builtin_type == "CastLike"
                else ()
                if node.builtin_type in _CHANGE_TYPE
                else node.reads
            )
            if (made is not None and made == np.float64) or not doubles.isdisjoint(sources):
                doubles.update(node.outputs)
        return bool(doubles) and not doubles <= knowable(self.graph, self.constants)

    @property
    def _declared_types(self) -> dict[str, np.dtype | None]:
        tensors = self.input_types | self.weight_types | self.constants
        return {name: tensor.dtype for name, tensor in tensors.items()}


def _type_made_by(node: Node) -> np.dtype | None:
    if isinstance(value := node.attributes.get("value"), np.ndarray):
        return value.dtype
    code = None if node.custom else node.attributes.get("to", node.attributes.get("dtype"))
    return element_type(code) if code in (1, 10, 11, 16) else None  # the float types; others may be invalid
