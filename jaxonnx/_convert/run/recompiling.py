"""Noticing a model that compiles at every call, which is slow and otherwise silent."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxonnx._convert.files import ValueType
from jaxonnx._core import is_symbolic

MOST_SHAPES_IN_A_ROW = 7
_ARE_INTENDED = contextvars.ContextVar("shapes are intended", default=False)

Shapes = dict[str, tuple[int, ...]]


@contextlib.contextmanager
def intended_shapes() -> Iterator[None]:
    """Calls in here do not count, since their few shapes are meant to compile."""
    token = _ARE_INTENDED.set(True)
    try:
        yield
    finally:
        _ARE_INTENDED.reset(token)


class ShapeWatch:
    """Follows the calls of one plan.

    Attributes:
        calls: The plan counts every call here, which is all that a warm one pays.
    """

    def __init__(self, types: Mapping[str, ValueType], warn: Callable[[str], None]) -> None:
        self.calls, self._last_traced = 0, 0
        self._types, self._warn, self._streak = types, warn, list[Shapes]()

    def note_trace(self, feeds: Mapping[str, Any]) -> None:
        shapes = {name: x.shape for name, x in feeds.items() if hasattr(x, "shape")}
        if _ARE_INTENDED.get() or is_symbolic(*shapes.values()):
            return
        streak = self._streak if self.calls <= self._last_traced + 1 else []
        if shapes not in streak and self.calls > self._last_traced:
            streak = [*streak[-MOST_SHAPES_IN_A_ROW:], shapes]
        self._streak, self._last_traced = streak, self.calls
        if len(streak) > MOST_SHAPES_IN_A_ROW:
            self._warn(self._message(streak))

    def _message(self, streak: list[Shapes]) -> str:
        changes: dict[str, str] = {}
        named: dict[str, list[int]] = {}
        for name in streak[-1]:
            declared = self._types[name].shape or ()
            for axis, sizes in enumerate(zip(*(shapes[name] for shapes in streak if name in shapes))):
                if len(set(sizes)) == 1:
                    continue
                label = place = f"axis {axis} of input {name!r}"
                if axis < len(declared) and isinstance(axis_name := declared[axis], str):
                    label, place = axis_name, f"{axis_name!r} ({place})"
                    named[label] = [2**i << max(max(sizes) - 1, 0).bit_length() for i in range(3)]
                changes.setdefault(label, f"{place} from {min(sizes)} to {max(sizes)}")
        shown = ", ".join(list(changes.values())[:3]) or "the inputs' ranks"
        padding = f", as model.bucketed({dict(list(named.items())[:3])}) does" if named else ""
        return (
            f"the model has compiled for {len(streak)} input shapes in a row, which differ in {shown}. "
            f"Pad the inputs to a few sizes{padding}; for a decoder, keep its cache at a fixed size; or keep "
            "the compiled programs with load(..., cache=folder). See docs/shapes.md"
        )
