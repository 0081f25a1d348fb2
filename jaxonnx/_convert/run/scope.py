"""What a graph runs in: its own values, and what all graphs of one call share."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.graph import Graph, Node, as_in_file
from jaxonnx._core import NotKnownError, is_half


@dataclass(frozen=True)
class Iterations:
    """An enclosing loop that is being compiled, as far as the host knows it.

    Attributes:
        part: The iterations that this trace of the body stands for.
        scanned: For inputs of the body, their known values at every iteration.
        carried: For inputs of the body, their known first value and the output that gives the next.
        can_split: Whether the loop can be compiled in several parts.
    """

    part: range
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
    salts: Mapping[str, int]  # tells apart the random streams of nodes, by their first output
    max_loop_iterations: int | None
    warn_of_doubles: Callable[[str], None]
    compute_type: np.dtype | None = None
    key: jax.Array | None = None
    step: tuple[Any, ...] = ()  # the iteration of each enclosing loop
    loops: tuple[Iterations, ...] = ()
    # Slices, by their outputs, that may compile although their window is not known to fit.
    unchecked_windows: frozenset[str] = frozenset()
    doubtful_windows: list[str] = field(default_factory=list)  # those that tracing stopped at
    # Message -> flag that is raised after the run. None inside a traced body, which a flag cannot leave.
    alarms: dict[str, Any] | None = None
    # Set between compiled stretches, where values are concrete and control flow runs in Python.
    run_stepwise: Callable[[Graph, "Scope"], list[Any]] | None = None

    def alarm(self, message: str, flag: Any) -> None:
        """Make `message` an error after the run if `flag` holds, wherever one can be raised."""
        if self.alarms is not None:
            self.alarms[message] = self.alarms.get(message, False) | flag


class Scope(dict[str, Any]):
    """The values of one graph by name, in front of the program's constants."""

    def __init__(self, values: Mapping[str, Any], context: Context, outer: "Scope | None" = None) -> None:
        super().__init__(values)
        self[""] = None
        self.context, self.outer = context, outer
        self._widened: dict[str, jax.Array] = {}

    def __missing__(self, name: str) -> Any:
        if name not in self.context.constants:
            raise NotKnownError(f"{as_in_file(name)} holds strings or maps, which cannot enter compiled code")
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
        return (
            self.widened(name).astype(value.dtype)
            if name in self.context.much_read and is_half(value)
            else value
        )


class SplitLoop(Exception):
    """A shape in the body of the enclosing loop at `depth` changes at the iterations `borders`."""

    def __init__(self, depth: int, borders: list[int]) -> None:
        self.depth, self.borders = depth, borders
