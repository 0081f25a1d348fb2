"""A sequence of like tensors held as one array, so that its length does not lengthen the program."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxonnx._convert.run.wide_integers import to_data
from jaxonnx._core import canonical, is_text


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    array: jax.Array

    @staticmethod
    def of(sequence: "TensorSequence") -> "Stack | None":
        """The sequence as a stack, or None if it is empty or its tensors differ in shape or type."""
        if isinstance(sequence, Stack):
            return sequence
        if any(map(is_text, sequence)) or len({(x.shape, canonical(x.dtype)) for x in sequence}) != 1:
            return None
        return Stack(jnp.stack([to_data(x) for x in sequence]))

    def __bool__(self) -> bool:
        return self.array.shape[0] != 0

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> jax.Array:
        return self.array[index]

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.array)


TensorSequence: TypeAlias = list[Any] | Stack


def length_of(sequence: TensorSequence) -> int:
    """Unlike `len`, it may be symbolic."""
    return sequence.array.shape[0] if isinstance(sequence, Stack) else len(sequence)


def joined(head: TensorSequence, tail: Stack) -> TensorSequence:
    if not head:
        return tail
    first = Stack.of(head)
    if first and first.array.shape[1:] == tail.array.shape[1:]:
        return Stack(jnp.concatenate([first.array, tail.array]))
    return [*head, *tail]


def unstacked(value: Any) -> Any:
    """A sequence as users get it: a list."""
    return list(value) if isinstance(value, Stack) else value
