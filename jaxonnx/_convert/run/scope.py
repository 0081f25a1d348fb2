"""What a graph runs in: its own values, and what all graphs of one call share."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.graph import Graph, GraphBreak, Node
from jaxonnx._core import is_half


@dataclass(frozen=True)
class Iterations:
    """An enclosing loop that is being compiled, as far as the host knows it.

    Attributes:
        first, stop: The iterations that this trace of the body stands for. `stop` may be a free size.
        counter: The input of the body that counts them, if any.
        scanned: For inputs of the body, their known values at every iteration.
        carried: For inputs of the body, their known first value and the output that gives the next.
        can_split: Whether the loop can be compiled in several parts.
    """

    first: int
    stop: int
    counter: str
    scanned: Mapping[str, np.ndarray]
    carried: Mapping[str, tuple[np.ndarray, str]]
    can_split: bool = False


@dataclass(frozen=True)
class Context:
    """What one call shares between its graphs."""

    constants: Mapping[str, np.ndarray]
    weight_names: Set[str]
    producers: Mapping[str, Node]
    wanted: Set[str]  # values to keep known where that is possible
    much_read: Set[str]  # values with three readers or more
    streams: Mapping[str, int]  # tells apart the random streams of nodes, by their first output in the file
    max_loop_iterations: int | None
    compute_type: np.dtype | None
    key: Any = None
    step: tuple[Any, ...] = ()  # the iteration of each enclosing loop
    loops: tuple[Iterations, ...] = ()
    # Slices, by their outputs, that may compile although their window is not known to fit.
    unchecked_windows: frozenset[str] = frozenset()
    # Messages, each with a flag that makes it an error after the run. A flag cannot leave a traced body.
    deferred_errors: dict[str, Any] | None = None
    # Set between compiled segments, where values are concrete and control flow runs in Python.
    run_in_segments: Callable[[Graph, "Scope"], list[Any] | GraphBreak] | None = None

    def defer_error(self, message: str, flag: Any) -> None:
        """Make `message` an error after the run if `flag` holds, wherever one can be raised."""
        if self.deferred_errors is not None:
            self.deferred_errors[message] = self.deferred_errors.get(message, False) | flag


class Scope(dict[str, Any]):
    """The values of one graph by name, in front of the program's constants."""

    def __init__(self, values: Mapping[str, Any], context: Context, outer: "Scope | None" = None) -> None:
        super().__init__(values)
        self[""] = None
        self.context, self.outer = context, outer
        self._widened: dict[str, jax.Array] = {}

    def __missing__(self, name: str) -> Any:
        return self.context.constants[name]

    def find(self, name: str) -> Any:
        """The value in this graph or any around it, or None if it has not been computed."""
        if name in self:
            return self[name]
        return self.context.constants.get(name) if self.outer is None else self.outer.find(name)

    def widened(self, name: str) -> Any:
        """One float32 copy of a half-precision value, in which its readers' cotangents add up."""
        if name not in self._widened:
            self._widened[name] = self[name].astype(np.float32)
        return self._widened[name]

    def read(self, name: str) -> Any:
        value = self[name]
        is_shared = name in self.context.much_read and is_half(value)
        return self.widened(name).astype(value.dtype) if is_shared else value
