"""What comparing a padded call with an exact one says about other calls.

One call that agrees proves little. Zeros, a NaN, or one padded element in thousands hide an unmasked mean;
positive values hide an unmasked maximum; and a length that fits a stride hides the last window.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxonnx._core import is_float, is_integer, known, working_type

_HEADROOM = 4  # a comparison stands for values up to this many times as large


@dataclass(frozen=True)
class Conditions:
    """The conditions on one axis of a call, or of several calls together.

    Attributes:
        length, step: The axis is `length` long, give or take multiples of `step`.
        share: The largest part of the padded axis that is padding.
        reach: For each input, how far its values go below zero and above it.
    """

    length: int
    step: int
    share: float
    reach: np.ndarray

    def __or__(self, other: "Conditions") -> "Conditions":
        step = math.gcd(self.step, other.step, self.length - other.length)
        return Conditions(
            self.length, step, max(self.share, other.share), np.maximum(self.reach, other.reach)
        )

    def cover(self, call: "Conditions") -> bool:
        """Whether `call` is so like these that it would agree too."""
        is_in_step = (self | call).step == self.step
        has_shown_padding = self.share >= min(call.share / 2, 1 / 8)
        return is_in_step and has_shown_padding and bool((call.reach <= _HEADROOM * self.reach).all())


def reach_of(inputs: Sequence[Any]) -> np.ndarray:
    """For each input, how far its finite values go below zero and above it. An input may be a sequence."""
    reach = np.zeros((len(inputs), 2))
    for row, given in zip(reach, inputs):
        for x in map(_finite_values, jax.tree.leaves(given)):
            row[:] = np.maximum(row, (-float(x.min(initial=0)), float(x.max(initial=0))))
    return reach


def _finite_values(value: Any) -> np.ndarray:
    x = known(value, "an input")
    if is_float(x.dtype):
        return x[np.isfinite(x)].astype(working_type(x.dtype))
    return x if is_integer(x.dtype) or x.dtype == np.bool_ else np.zeros(0)


def variations(inputs: Sequence[Any], fills: Sequence[Any]) -> Iterator[list[Any]]:
    """Calls of the same shapes in which the padded inputs are all low, all high, or a seeded mix of these."""
    rng = np.random.default_rng(0)
    options = [[x] * 3 if fill is None else _extremes(x, fill, rng) for x, fill in zip(inputs, fills)]
    same = np.repeat([[0], [1], [2]], len(inputs), 1)
    mixed = rng.integers(0, 3, (5 if sum(fill is not None for fill in fills) > 1 else 0, len(inputs)))
    for choices in (*same, *mixed):
        yield [option[choice] for option, choice in zip(options, choices)]


def _extremes(x: np.ndarray, fill: Any, rng: np.random.Generator) -> list[np.ndarray]:
    """`x` all low, all high, and mixed. Integers may be indices, and 0 and 1 a mask: those are not scaled."""
    values = _finite_values(x)
    values = values[values != np.asarray(fill, values.dtype)] if values.size else values
    if not values.size:
        return [x] * 3
    low, high = values.min(), values.max()
    with np.errstate(over="ignore"):
        if is_float(x.dtype) and not np.isin(values, (0, 1)).all():
            # Not constant, since a norm of constant values would compare nothing but rounding errors.
            factors = rng.uniform(_HEADROOM / 2, _HEADROOM, x.shape).astype(values.dtype)
            low, high = np.minimum(low * factors, low / factors), np.maximum(high * factors, high / factors)
        return [np.where(rng.random(x.shape) < share, high, low).astype(x.dtype) for share in (0, 1, 0.5)]
