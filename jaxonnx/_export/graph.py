"""The ONNX graph as it is built: tensors that know their node. What no output reads is dropped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from onnx import TypeProto

Shape: TypeAlias = tuple[Any, ...]  # integers and symbolic sizes


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in the file. Inside an imported model its type and shape are not tracked.

    Attributes:
        name: Empty unless users know it by a name.
        stored: The data of a constant or weight.
        group: "constant", "param" or "buffer", if it is stored.
        is_fixed: It follows from stored tensors and sizes alone.
        meaning: What several nodes compute together, as one that need not exist. Fusions match on it.
    """

    dtype: Any = None
    shape: Shape = ()
    name: str = ""
    node: "Node | None" = None
    stored: Any = None
    group: str = ""
    is_fixed: bool = False
    meaning: "Node | None" = None

    @property
    def constant(self) -> np.ndarray | None:
        return self.stored if self.group == "constant" else None

    def holds(self, number: float) -> bool:
        """Whether it is a constant that is `number` everywhere."""
        return self.group == "constant" and self.stored.size == 1 and self.stored.item() == number


@dataclass(eq=False, repr=False)
class Scope:
    """The main graph, a branch or a loop's body."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    declared: list[TypeProto] = field(default_factory=list)  # the types of both, in an imported model
    made: dict[Any, list[Tensor]] = field(default_factory=dict)  # so that nothing is computed twice


@dataclass(eq=False, repr=False)
class Node:
    """One operator. `refusal` marks work that has no ONNX form, as (source line, reason)."""

    op_type: str
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: Sequence[Tensor | None] = ()
    scope: Scope | None = None
    domain: str = ""
    name: str = ""
    is_verbatim: bool = False  # an operator that the user chose, which no fusion replaces
    refusal: tuple[str, str] | None = None

    @property
    def reads(self) -> Iterator[Tensor]:
        yield from filter(None, self.inputs)
        for attribute in self.attributes.values():
            if isinstance(attribute, Scope):
                yield from attribute.outputs


def running_order(outputs: Iterable[Tensor]) -> list[Node]:
    """The nodes that the outputs need, those of subgraphs too, each after all that it reads."""
    done: dict[Node, None] = {}
    pending = [(tensor.node, False) for tensor in outputs][::-1]
    while pending:
        node, is_ready = pending.pop()
        if node is None or node in done:
            continue
        if is_ready:
            done[node] = None
        else:
            pending += [(node, True), *[(tensor.node, False) for tensor in node.reads][::-1]]
    return list(done)
