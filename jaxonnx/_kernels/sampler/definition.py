"""What sampling means: the taps along one axis, the rules at its ends, and a product over the axes.

A tap is one pixel that a position reads, with its weight. JAX differentiates all this by itself.
Every tuned formulation is tested against `sample_plainly`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import Array, corrected, divided, is_float, is_symbolic

Mode = Literal["linear", "nearest", "cubic"]
Padding = Literal["zeros", "border", "reflection", "wrap"]
AnyMode = Literal[Mode, "spline"]  # GridSample lacks "spline" and "mirror"
AnyPadding = Literal[Padding, "mirror"]
Distance = TypeVar("Distance", Array, np.ndarray)
TAP_COUNT = {"nearest": 1, "linear": 2, "cubic": 4, "spline": 4}


@dataclass(frozen=True)
class Sampling:
    """How to read between and beyond the pixels.

    Attributes:
        mode: The weights of the pixels around a position.
        padding: What lies outside the image, or that for each axis.
        align_corners: Reflect about the outer pixels' centres, not about their edges.
        keeps_level: Blend differences from the first tap, so that a flat image keeps its value exactly.
            That takes more arithmetic, and only suits finite pixels.
        copies_whole: A whole position gives its pixel bit for bit. Arithmetic would lose negative zeros and
            subnormal numbers, and take in a neighbour's NaN. Not for "spline".
        prefilter: For "spline": pass through the pixels. If false, the pixels are the spline's coefficients.
        stays_inside: The caller promises that no position lies beyond the outer pixels' centres.
    """

    mode: AnyMode = "linear"
    padding: AnyPadding | tuple[AnyPadding, ...] = "zeros"
    align_corners: bool = False
    keeps_level: bool = False
    copies_whole: bool = False
    prefilter: bool = True
    stays_inside: bool = False

    def along(self, axis: int) -> "Sampling":
        """The settings for one spatial axis, with "mirror" written as GridSample's "reflection"."""
        padding = self.padding if isinstance(self.padding, str) else self.padding[axis]
        if padding == "mirror":
            return replace(self, padding="reflection", align_corners=True)
        return replace(self, padding=padding)


class Tap(NamedTuple):
    """One of the pixels that each position reads along an axis."""

    pixel: Array  # in range wherever `inside` holds
    inside: Array  # False where "zeros" padding replaces the pixel
    weight: Array


# Taps


def axis_taps(c: Array, size: int, how: Sampling) -> list[Tap]:
    """The 1, 2 or 4 taps of positions `c`, which `fold_point` has placed on an axis of `size` pixels."""
    first, fraction = first_tap(c, how.mode)
    return [tap_at(first + offset, w, size, how) for offset, w in enumerate(tap_weights(fraction, how.mode))]


def all_taps(points: Sequence[Array], sizes: tuple[int, ...], how: Sampling) -> list[list[Tap]]:
    return [axis_taps(c, size, how.along(axis)) for axis, (c, size) in enumerate(zip(points, sizes))]


def first_tap(c: Array, mode: AnyMode) -> tuple[Array, Array]:
    """The first pixel that a position reads, and how far the position is past its floor.

    Taps start from the floor even on a whole pixel, so that the derivative there is not 0.
    """
    base = lax.stop_gradient(jnp.round(c) if mode == "nearest" else jnp.floor(c))
    first = base.astype(np.int32)
    return first - 1 if TAP_COUNT[mode] == 4 else first, c - base


def tap_weights(fraction: Array, mode: AnyMode) -> list[Array]:
    """The weights of the first tap and those after it. They sum to 1."""
    if mode == "nearest":
        return [jnp.ones_like(fraction)]
    if mode == "linear":
        return [1 - fraction, fraction]
    if mode == "spline":
        sides = [((1 - t) ** 3 / 6, 2 / 3 - t * t * (1 - t / 2)) for t in (fraction, 1 - fraction)]
        return [*sides[0], *sides[1][::-1]]
    return [cubic_far(fraction + 1), cubic_near(fraction), cubic_near(1 - fraction), cubic_far(2 - fraction)]


def cubic_near(distance: Distance, a: float = -0.75) -> Distance:
    """Keys' cubic kernel for distances up to 1, factored so that it is exact at both ends."""
    return (distance - 1) * (((a + 2) * distance - 1) * distance - 1)


def cubic_far(distance: Distance, a: float = -0.75) -> Distance:
    """Keys' cubic kernel for distances from 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


# Boundary rules: one for the position, and one for each of its taps


def fold_point(c: Array, size: int, how: Sampling) -> Array:
    """Move positions to within a few pixels of the image, without changing what they read."""
    if how.stays_inside:
        return c
    if how.padding == "wrap":
        return c - size * jnp.floor(divided(c, size))
    if how.padding == "reflection":
        low, span = (0.0, size - 1) if how.align_corners else (-0.5, size)
        if span == 0:
            return c * 0
        sign = jnp.where(c < low, -1, 1).astype(c.dtype)
        phase = lax.rem((c - low) * sign, jnp.full_like(c, 2 * span))
        mirrored = jnp.where(phase >= span, 2 * span - phase, phase) + low
        mirrored = jnp.where(jnp.asarray(span) == 0, c * 0, mirrored) if is_symbolic(span) else mirrored
        c = jnp.where((c > low) & (c < low + span), c, mirrored)
    # From three pixels out every tap is outside, so nothing changes beyond that.
    low, high = (
        (-3.0, size + 2.0) if how.padding == "zeros" or TAP_COUNT[how.mode] == 4 else (0.0, size - 1.0)
    )
    # Unlike jnp.clip, the derivative on the edge itself is 0, not a half. NaN passes through.
    return jnp.where(c <= low, low, jnp.where(c >= high, high, c))


def tap_at(pixel: Array, weight: Array, size: int, how: Sampling) -> Tap:
    """A tap, with the pixel that stands in for it if it is outside the image."""
    if how.padding == "zeros":
        return Tap(pixel, pixel.astype(np.uint32) < size, weight)
    if how.padding == "wrap":
        folded = pixel % size
    elif how.padding == "reflection" and TAP_COUNT[how.mode] == 4 and size != 1:
        # In the other modes the point is already inside, so only a tap of weight 0 can be outside.
        period = max_dim(2 * size - 2, 1) if how.align_corners else 2 * size
        phase = pixel % period
        folded = jnp.where(phase < size, phase, period - phase - int(not how.align_corners))
    else:
        folded = jnp.clip(pixel, 0, size - 1)
    return Tap(folded, jnp.ones(pixel.shape, bool), weight)


# The product over the axes


def sample_plainly(how: Sampling, x: Array, *points: Array) -> Array:
    """(N, C, *spatial) at folded positions, one (N, P) array for each axis, gives (N, C, P)."""
    taps = all_taps(points, x.shape[2:], how)
    y = blend(functools.partial(read_planes, lax.collapse(x, 2)), taps, x.shape[2:], how)
    if how.mode == "nearest" and is_float(x.dtype):  # it has no weight that would pass on a position's NaN
        return jnp.where(jnp.isnan(sum(points))[:, None], jnp.nan, y)
    return y


def blend(
    read: Callable[[Array], Array],
    taps: Sequence[list[Tap]],
    sizes: tuple[int, ...],
    how: Sampling,
    *others: Array,
) -> Array:
    """The sum of `read(flat index)` over every choice of a tap on each axis, times the taps' weights.

    The index is (N, P). `read` gives (N, P) too, or (N, C, P). `others` are added to the sum.
    """

    pixels: list[Array] = []  # what each choice reads, in row-major order

    def along(axis: int, index: Array | int, inside: Array | bool) -> Array:
        if axis == len(sizes):
            values = read(jnp.asarray(index))
            pixels.append(jnp.where(_for_channels(inside, values), values, jnp.zeros((), values.dtype)))
            return pixels[-1]
        parts = [along(axis + 1, index * sizes[axis] + tap.pixel, inside & tap.inside) for tap in taps[axis]]
        if how.mode == "nearest":  # copied, so that it may be of any type
            return parts[0]
        weighted = [(part, _for_channels(tap.weight, part)) for part, tap in zip(parts, taps[axis])]
        if how.keeps_level:
            return parts[0] + functools.reduce(lax.add, ((part - parts[0]) * w for part, w in weighted[1:]))
        return functools.reduce(lax.add, (part * w for part, w in weighted))

    y = sum(others, along(0, 0, True))
    return _with_whole_copied(y, pixels, taps) if how.copies_whole else y


def _with_whole_copied(y: Array, pixels: list[Array], taps: Sequence[list[Tap]]) -> Array:
    """`y`, with the pixel itself at each whole position: there one of an axis's middle taps has weight 0."""
    is_whole = jnp.bool_(True)
    for on_axis in reversed(taps):
        count, low = len(on_axis), len(on_axis) // 2 - 1
        is_high, is_low = (_for_channels(tap.weight == 0, y) for tap in on_axis[low : low + 2])
        pixels = [jnp.where(is_low, *pair) for pair in zip(pixels[low::count], pixels[low + 1 :: count])]
        is_whole &= is_low | is_high
    return corrected(y, is_whole, pixels[0])


def _for_channels(of_points: Array | bool, values: Array) -> Array:
    """(N, P), with an axis for the channels if `values` has one."""
    return lax.expand_dims(of_points, range(1, 1 + values.ndim - jnp.ndim(of_points)))


@jax.jit  # so that it is traced once, not once for each tap
def read_planes(planes: Array, index: Array) -> Array:
    """(N, C, pixels) at flat indices of (N, P) gives (N, C, P).

    With an index for each channel, XLA keeps the channels first. Reading each pixel's channels as one row
    needs two transposes, and takes twice as long.
    """
    return jax.vmap(take)(planes, jnp.broadcast_to(index[:, None], (*planes.shape[:2], index.shape[1])))


@jax.jit
@jax.vmap
def take(table: Array, index: Array) -> Array:
    """Each image at its own indices. The batch stays a batching dimension, which sharding needs."""
    return table.at[index].get(mode="clip", wrap_negative_indices=False)
