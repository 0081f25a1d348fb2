"""The ONNX graph as it is built: tensors that know their node. What no output reads is dropped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from onnx import TypeProto

Shape: TypeAlias = tuple[Any, ...]  # integers and symbolic sizes


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def part_type(dtype: Any) -> np.dtype | None:
    """The type of the two numbers that stand for a complex number or a Threefry key. None for other types."""
    if str(dtype) == "key<fry>":
        return np.dtype(np.uint32)
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.complexfloating) else None


def stored_type(array: Any) -> tuple[Any, Shape]:
    """The type and shape of the tensor that holds an array."""
    part = part_type(array.dtype)
    return (array.dtype, tuple(array.shape)) if part is None else (part, (*array.shape, 2))


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in the file. Inside an imported model its type and shape are not tracked.

    Attributes:
        name: Empty unless users know it by a name.
        stored: The data of a constant or weight.
        group: "constant", "param" or "buffer", if it is stored.
        is_declared: A framework gave its group, which is otherwise a guess.
        is_fixed: It follows from stored tensors and sizes alone.
        meaning: If several nodes compute it, one node that says what they do. Only fusions read it.
    """

    dtype: Any = None
    shape: Shape = ()
    name: str = ""
    node: "Node | None" = None
    stored: Any = None
    group: str = ""
    is_declared: bool = False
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
    """One operator.

    Attributes:
        is_verbatim: The user chose this operator, so no fusion replaces it.
        is_imported: It comes from an imported model.
        origin: The nested jaxpr equations that it was made for, which lead to the user's line.
        refusal: Why it has no ONNX form. That is an error only if an output needs the node.
    """

    op_type: str
    inputs: Sequence[Tensor | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: Sequence[Tensor | None] = ()
    scope: Scope | None = None
    domain: str = ""
    name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    is_verbatim: bool = False
    is_imported: bool = False
    origin: Sequence[Any] = ()
    refusal: str = ""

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
