"""Resize's geometry: the new length of each axis, and where its pixels lie among the old ones."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim

from jaxonnx._core import Array, Floats, Ints, axes_of, ints, is_symbolic, one_of, require, surely

Transformation = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_crop_and_resize", "tf_half_pixel_for_nn",
]  # fmt: skip
AspectPolicy = Literal["stretch", "not_larger", "not_smaller"]
CROP = "tf_crop_and_resize"
_LONGEST_AXIS = 2**26


class Ratio(NamedTuple):
    """Like a `Fraction`, but of symbolic sizes."""

    numerator: int
    denominator: int


@dataclass(frozen=True)
class ResizedAxis:
    """What happens to one axis. Fractions keep a position that lies on a tie exactly there."""

    axis: int
    size: int
    count: int
    scale: Fraction | Ratio
    start: Fraction
    end: Fraction

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(self.size, self.count, self.scale)

    @property
    def is_idle(self) -> bool:
        return (self.count, self.scale, self.start, self.end) == (self.size, 1, 0, 1)

    def progression(self, transformation: Transformation) -> tuple[int, int, int]:
        """Output pixel `i` lies at `(first + i * step) / unit`, unless it is in a crop."""
        if transformation == "align_corners":
            return 0, self.size - 1, max_dim(self.count - 1, 1)
        new, old = self.scale.numerator, self.scale.denominator
        first = {
            "asymmetric": 0,
            "half_pixel": old - new,
            "pytorch_half_pixel": (old - new) * min_dim(self.count - 1, 1),  # a single pixel reads the first
            "half_pixel_symmetric": old - new + self.size * new - self.count * old,
            "tf_half_pixel_for_nn": old,
        }[transformation]
        return first, 2 * old, 2 * new

    def positions(self, transformation: Transformation) -> np.ndarray:
        """Where each output pixel lies among the input's."""
        if transformation == CROP:
            step = (self.end - self.start) * (self.size - 1) / max(self.count - 1, 1)
            first = self.start * (self.size - 1) + (step / 2 if self.count == 1 else 0)
        else:
            *numerators, unit = self.progression(transformation)
            first, step = (Fraction(n, unit) for n in numerators)
        unit = math.lcm(first.denominator, step.denominator)
        return (float(first * unit) + np.arange(self.count) * float(step * unit)) / float(unit)

    def symbolic_positions(self, transformation: Transformation) -> tuple[Array, Array, Array]:
        """The same on the device, exactly: `whole + rest / unit`, all in int32."""
        first, step, unit = (jnp.asarray(n).astype(np.int32) for n in self.progression(transformation))
        i = jnp.arange(self.count, dtype=np.int32)
        rough = (i.astype(np.float32) * step.astype(np.float32) / unit.astype(np.float32)).astype(np.int32)
        # On a long axis both products overflow, but their difference is small, and so still right.
        correction, rest = jnp.divmod(first + i * step - rough * unit, unit)
        return rough + correction, rest, unit


def resized_axes(
    shape: tuple[int, ...],
    axes: Ints | None,
    roi: Floats | None,
    scales: Floats | None,
    sizes: Ints | None,
    policy: AspectPolicy,
) -> list[ResizedAxis]:
    """Check Resize's inputs against the `shape` of its image, and give what happens to each of `axes`."""
    one_of(policy, "keep_aspect_ratio_policy", get_args(AspectPolicy))
    chosen = tuple(range(len(shape))) if axes is None else axes_of(axes, len(shape))
    lengths, rank = [shape[axis] for axis in chosen], len(chosen)
    # Old revisions have no way to omit an input but to leave it empty.
    factors, counts = _fractions(scales, "scales"), list(() if sizes is None else ints(sizes, "sizes"))
    found = f"{len(factors)} scales and {len(counts)} sizes"
    require(sorted((len(factors), len(counts))) == [0, rank], found, f"{rank} of one and none of the other")
    ratios: list[Fraction | Ratio] = list(factors)
    if factors:
        require(min(factors) > 0, f"scales={np.asarray(scales).tolist()}", "positive numbers")
        counts = list(map(_scaled, lengths, factors))
    else:
        fits = all(count >= 0 and (n != 0 or count == 0) for n, count in zip(lengths, counts))
        require(fits, f"sizes={counts} for the lengths {lengths}", "none negative, and 0 for an empty axis")
        ratios = list(map(_ratio, counts, lengths))
        if policy != "stretch" and rank:
            scale = functools.reduce(lambda a, b: _in_order(a, b)[policy == "not_smaller"], ratios)
            ratios = [scale] * rank
            counts = [(2 * n * scale.numerator // scale.denominator + 1) // 2 for n in lengths]
    fits = all(is_symbolic(count) or count <= _LONGEST_AXIS for count in counts)
    require(fits, f"the new lengths {counts}", "at most 2**26")
    box = _fractions(roi, "roi") or [Fraction(0)] * rank + [Fraction(1)] * rank
    require(len(box) == 2 * rank, f"a roi of length {len(box)}", f"{2 * rank}")
    return [ResizedAxis(*fields) for fields in zip(chosen, lengths, counts, ratios, box[:rank], box[rank:])]


def _scaled(size: int, scale: Fraction) -> int:
    """`floor(size * scale)` in float32, as ONNX's shape inference has it."""
    if not is_symbolic(size):
        return size if scale == 1 else int(np.float32(size) * np.float32(scale))
    expected = "a multiple of 1/4096, such as 2 or 0.5, whose products need no rounding. Or give sizes"
    require(
        4096 % scale.denominator == 0, f"the scale {float(scale):g} for the symbolic size {size}", expected
    )
    return size * scale.numerator // scale.denominator


def _ratio(count: int, size: int) -> Fraction | Ratio:
    if count == size:
        return Fraction(1)
    return Ratio(count, size) if is_symbolic(count, size) else Fraction(count, size)


def _in_order(a: Fraction | Ratio, b: Fraction | Ratio) -> tuple[Fraction | Ratio, Fraction | Ratio]:
    """The smaller and the larger. If that depends on symbolic sizes, the comparison raises an error."""
    left, right = a.numerator * b.denominator, b.numerator * a.denominator
    return (b, a) if surely(lambda: left >= right) or left > right else (a, b)


def _fractions(values: Floats | None, name: str) -> list[Fraction]:
    """The ratios that floats stand for: by float32's 0.6, pixel 3 would read 4.9999998, not 5."""
    numbers = np.asarray(() if values is None else values).astype(np.float64).ravel()
    require((np.abs(numbers) < 2**31).all(), f"{name}={numbers.tolist()}", "finite numbers below 2**31")
    exact = [Fraction(number) for number in numbers.tolist()]
    simple = [number.limit_denominator(4096) for number in exact]
    return [s if np.float32(s) == np.float32(e) else e for s, e in zip(simple, exact)]
