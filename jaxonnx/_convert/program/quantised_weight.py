"""How a file stores a quantised weight, and the way from its quantised values to real ones and back.

The same lines run in NumPy to load and save, and in JAX at every call, so the model rounds as its file will.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import divided, is_float, namespace

_SMALLEST_STEP = 2.0**-60  # stands in for a scale of 0


class Rounded(NamedTuple):
    """A weight's quantised values, as float32 in its own shape, with its scale and zero point."""

    levels: Any
    scale: Any
    zero_point: Any


@dataclass(frozen=True)
class Quantised:
    """A weight that a file stores as `(values - zero_point) * scale`. A group of values shares a scale.

    Attributes:
        values, scale, zero_point: The tensors' names. The last may be empty.
        dtype, stored_shape: Those of the stored values.
        shape: That of the values, once they are unpacked.
        grid: How many scales there are along each axis.
        block: The axis on which neighbours share a scale, and how many do.
        bits: The width of a value, if bytes hold several along the last axis, as in MatMulNBits.
        is_transposed: The float weight is the transpose of the values.
        is_read_as_real: Its readers take the float weight in place of the values.
        limits: The lowest and the highest value to use.
        can_rescale, can_shift: Whether the scale and the zero point may change, to hold larger weights.
        follows: For a bias, the weight whose scale is a factor of its own; and `factor` is that scale's name.
        is_of_integer_layer: Its reader gives integers again, as QLinearConv does. Such a layer stores no
            scale for its bias, whose `scale` then names the other factor, that of the layer's input.
    """

    values: str
    scale: str
    zero_point: str
    dtype: np.dtype
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]
    grid: tuple[int, ...]
    block: tuple[int, int] | None = None
    bits: int = 0
    is_transposed: bool = False
    is_read_as_real: bool = False
    limits: tuple[float, float] = (0, 0)
    can_rescale: bool = False
    can_shift: bool = False
    follows: str = ""
    factor: str = ""
    is_of_integer_layer: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def real_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.values, self.scale, self.zero_point, self.factor)))

    @property
    def writes_scale(self) -> bool:
        return self.can_rescale or (bool(self.follows) and not self.is_of_integer_layer)

    def scale_in(self, tensors: Mapping[str, Any], new_factor: Any = None) -> Any:
        """Its scale; for a bias, once that of its layer's weight has become `new_factor`."""
        scale, old = tensors[self.scale], tensors[self.factor or self.scale]
        if self.is_of_integer_layer and self.factor:
            return (old if new_factor is None else new_factor).ravel() * scale.ravel()
        if new_factor is None:
            return scale
        growth = _quotient(new_factor.astype(np.float32), old.astype(np.float32)).ravel()
        growth = namespace(old, new_factor).where((new_factor == old).ravel(), 1, growth)
        return (scale.astype(np.float32).ravel() * growth).astype(scale.dtype).reshape(scale.shape)

    def decoded(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        real = self.real(
            self.levels(tensors[self.values]), self.scale_in(tensors), tensors.get(self.zero_point)
        )
        return np.asarray(real, order="C")

    def levels(self, stored: Any) -> Any:
        """The stored values as float32, in the weight's shape."""
        values = self._unpacked(stored, self.shape).astype(np.float32)
        return values.T if self.is_transposed else values

    def stored(self, levels: Any, old: Any) -> Any:
        """The reverse of `levels`. Bits that only pad come from the `old` tensor."""
        values = (levels.T if self.is_transposed else levels).astype(self.dtype)
        return self._packed(values, old) if self.bits else values

    def real(self, levels: Any, scale: Any, zero_point: Any) -> Any:
        return self._whole((self._grouped(levels) - self.zeros(zero_point)) * self._steps(scale))

    def in_steps(self, weight: Any, scale: Any) -> Any:
        return self._whole(self._grouped(weight) / self._safe_steps(scale))

    def rounded(self, weight: Any, scale: Any, zero_point: Any, least_growth: Any = 1) -> Rounded:
        """The nearest quantised values. A group that has outgrown its range gets a wider one, if it may."""
        xp, groups = namespace(weight, scale), self._grouped(weight.astype(np.float32))
        if self.can_rescale:
            scale, zero_point = self._widened(groups, scale, zero_point, least_growth)
        levels = _quotient(groups, self._safe_steps(scale)) + self.zeros(zero_point)
        levels = xp.clip(levels if is_float(self.dtype) else xp.round(levels), *self.limits)
        if is_float(self.dtype):
            levels = levels.astype(self.dtype).astype(np.float32)
        return Rounded(self._whole(levels), scale, zero_point)

    def _widened(self, groups: Any, scale: Any, zero_point: Any, least: Any) -> tuple[Any, Any]:
        xp, steps, zeros = namespace(groups, scale), self._safe_steps(scale), self.zeros(zero_point)
        axes = tuple(axis for axis, count in enumerate(steps.shape) if count == 1)
        ends = [_quotient(end(groups, axes, keepdims=True), steps) for end in (xp.min, xp.max)]
        low, high = xp.minimum(*ends), xp.maximum(*ends)  # a scale may be negative
        lowest, highest = self.limits[0] - 0.5, self.limits[1] + 0.5
        fits = (low + zeros >= lowest) & (high + zeros <= highest)
        fits &= (self._steps(scale) != 0) | ((low == 0) & (high == 0))
        least = xp.reshape(least, steps.shape) if np.size(least) == steps.size else xp.max(least)
        fits &= least <= 1
        low, high = xp.minimum(low, 0), xp.maximum(high, 0)
        if self.can_shift:
            growth = xp.maximum((high - low) / (highest - lowest - 1), least)
            moved = xp.clip(zeros, xp.ceil(lowest - low / growth), xp.floor(highest - high / growth))
            moved = xp.where(fits, zeros, xp.clip(moved, *self.limits)).astype(zero_point.dtype)
            is_packed = self.bits and zero_point.dtype == np.uint8
            zero_point = (
                self._packed(moved.reshape(self.grid), zero_point)
                if is_packed
                else moved.reshape(zero_point.shape)
            )
        else:
            above, below = xp.maximum(highest - zeros, 0.5), xp.maximum(zeros - lowest, 0.5)
            growth = xp.maximum(xp.maximum(high / above, -low / below), least)
        wider = xp.where(fits, self._steps(scale), steps * growth)
        return wider.astype(scale.dtype).reshape(scale.shape), zero_point

    def zeros(self, zero_point: Any) -> Any:
        """The zero points as float32, to broadcast against the groups."""
        if zero_point is None:
            return np.float32(2 ** (self.bits - 1) if self.bits else 0)
        values = self._unpacked(zero_point, self.grid) if zero_point.dtype == np.uint8 else zero_point
        return self._steps(values) if values.size > 1 else values.astype(np.float32).reshape(())

    def _steps(self, scale: Any) -> Any:
        values = scale.astype(np.float32).reshape(self.grid)
        return namespace(values).expand_dims(values, self.block[0] + 1) if self.block else values

    def _safe_steps(self, scale: Any) -> Any:
        steps, smallest = self._steps(scale), max(float(jnp.finfo(scale.dtype).tiny), _SMALLEST_STEP)
        return namespace(steps).where(steps == 0, np.float32(smallest), steps)

    def _grouped(self, weight: Any) -> Any:
        """In the stored order, with a blocked axis split in two."""
        values = weight.T if self.is_transposed else weight
        if not self.block:
            return values
        axis, size = self.block
        if lacking := -self.shape[axis] % size:
            widths = [(0, lacking * (other == axis)) for other in range(values.ndim)]
            values = namespace(values).pad(values, widths, mode="edge")
        return values.reshape(*self.shape[:axis], -1, size, *self.shape[axis + 1 :])

    def _whole(self, groups: Any) -> Any:
        if self.block:
            axis = self.block[0]
            groups = groups.reshape(*self.shape[:axis], -1, *self.shape[axis + 1 :])
            groups = groups[(slice(None),) * axis + (slice(self.shape[axis]),)]
        return groups.T if self.is_transposed else groups

    def _fields(self, packed: Any, shape: tuple[int, ...]) -> Any:
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
        return ((packed[..., None] >> shifts) & (2**self.bits - 1)).reshape(*shape[:-1], -1)

    def _unpacked(self, packed: Any, shape: tuple[int, ...]) -> Any:
        return self._fields(packed, shape)[..., : shape[-1]] if self.bits else packed

    def _packed(self, values: Any, old: Any) -> Any:
        padding = self._fields(old, values.shape)[..., values.shape[-1] :]
        fields = namespace(values, old).concatenate([values, padding], -1).reshape(*old.shape, -1)
        return (fields << np.arange(0, 8, self.bits, dtype=np.uint8)).sum(-1, dtype=np.uint8)


def layers_of(weights: Mapping[str, Quantised]) -> list[list[Quantised]]:
    """Each weight, followed by the biases that follow it."""
    layers = {name: [weight] for name, weight in weights.items() if weight.follows not in weights}
    for bias in (weight for weight in weights.values() if weight.follows in weights):
        layers[bias.follows].append(bias)
    return list(layers.values())


def rounded_layer(layer: Sequence[Quantised], tensors: Mapping[str, Any]) -> list[Rounded]:
    """A weight and its biases. A bias that outgrows int32 widens the weight's range, and so its own."""
    (weight, *biases), xp, least = layer, namespace(*tensors.values()), np.float32(1)
    for bias in biases:
        excess = abs(
            bias.in_steps(tensors[bias.values].astype(np.float32), bias.scale_in(tensors))
        ).ravel() / np.float32(bias.limits[1])
        least = xp.maximum(least, xp.where(excess > 1 + 2**-20, excess * np.float32(1 + 2**-10), 1))
    first = weight.rounded(
        tensors[weight.values], weight.scale_in(tensors), tensors.get(weight.zero_point), least
    )
    scales = (bias.scale_in(tensors, first.scale) for bias in biases)
    return [
        first,
        *(b.rounded(tensors[b.values], s, tensors.get(b.zero_point)) for b, s in zip(biases, scales)),
    ]


def _quotient(x: Any, divisor: Any) -> Any:
    return x / divisor if namespace(x, divisor) is np else divided(x, divisor)
