"""Interpolation along one axis: which pixels a position reads, and with what weights."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, divided

TAP_COUNT = {"nearest": 1, "linear": 2, "cubic": 4}


@dataclass(frozen=True)
class Sampling:
    """How to read between and beyond the pixels.

    Attributes:
        mode: "nearest", "linear" or "cubic".
        padding: "zeros", "border", "reflection" or "wrap".
        align_corners: Reflect about the outer pixels' centres, not about their edges.
        keeps_level: Blend differences from the first tap, so that equal taps give their value exactly.
            That takes more arithmetic, and only suits finite pixels.
    """

    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False
    keeps_level: bool = False


@dataclass(frozen=True)
class Tap:
    index: Array  # in range wherever `inside` holds
    inside: Array  # False where `zeros` padding replaces the pixel
    weight: Array


def cubic_near(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic kernel for distances up to 1, factored so that it is exact at both ends."""
    return (distance - 1) * (((a + 2) * distance - 1) * distance - 1)


def cubic_far(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic kernel for distances from 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def tap_weights(fraction: Array, mode: str) -> list[Array]:
    if mode == "nearest":
        return [jnp.ones_like(fraction)]
    if mode == "linear":
        return [1 - fraction, fraction]
    return [cubic_far(fraction + 1), cubic_near(fraction), cubic_near(1 - fraction), cubic_far(2 - fraction)]


def _clamp(c: Array, low: float, high: float) -> Array:
    # Unlike jnp.clip, the slope on the edge itself is 0, not a half. NaN passes through.
    return jnp.where(c <= low, low, jnp.where(c >= high, high, c))


def fold_point(c: Array, size: int, how: Sampling) -> Array:
    """Move positions to within a few pixels of the image, without changing what they read."""
    if how.padding == "wrap":
        return c - size * jnp.floor(divided(c, size))
    if how.padding == "reflection":
        low, span = (0.0, size - 1) if how.align_corners else (-0.5, size)
        if span == 0:
            return c * 0
        sign = jnp.where(c < low, -1, 1).astype(c.dtype)
        phase = lax.rem((c - low) * sign, jnp.full_like(c, 2 * span))
        mirrored = jnp.where(phase >= span, 2 * span - phase, phase) + low
        c = jnp.where((c > low) & (c < low + span), c, mirrored)
    if how.padding == "zeros" or how.mode == "cubic":
        return _clamp(c, -3.0, size + 2.0)  # every tap is outside from here on
    return _clamp(c, 0.0, size - 1.0)


def first_tap(c: Array, mode: str) -> tuple[Array, Array]:
    """The first pixel that a position reads, and how far the position is past its floor.

    Taps start from the floor even on a whole pixel, so that the slope there is not 0.
    """
    base = lax.stop_gradient(jnp.round(c) if mode == "nearest" else jnp.floor(c))
    first = base.astype(np.int32)
    return first - 1 if mode == "cubic" else first, c - base


def tap_at(index: Array, weight: Array, size: int, how: Sampling) -> Tap:
    """A tap, with the pixel that stands in for it if it is outside the image."""
    if how.padding == "zeros":
        return Tap(index, index.astype(np.uint32) < size, weight)
    if how.padding == "wrap":
        folded = index % size
    elif how.padding == "reflection" and how.mode == "cubic" and size > 1:
        # In the other modes the point is already inside, so only a tap of weight 0 can be outside.
        period = 2 * size - 2 if how.align_corners else 2 * size
        phase = index % period
        folded = jnp.where(phase < size, phase, period - phase - int(not how.align_corners))
    else:
        folded = jnp.clip(index, 0, size - 1)
    return Tap(folded, jnp.ones(index.shape, bool), weight)


def axis_taps(c: Array, size: int, how: Sampling) -> list[Tap]:
    """The taps of positions that `fold_point` has placed."""
    first, fraction = first_tap(c, how.mode)
    return [tap_at(first + offset, w, size, how) for offset, w in enumerate(tap_weights(fraction, how.mode))]


def has_cells(how: Sampling, sizes: tuple[int, ...]) -> bool:
    """Whether all that a position reads lies in one block of two pixels a side, which float32 can locate."""
    return how.mode == "linear" and how.padding != "wrap" and all(2 <= size <= 2**24 for size in sizes)


def cell_start(c: Array, size: int) -> Array:
    """The first of two neighbours in the image that hold all the linear taps of a folded position."""
    return lax.stop_gradient(jnp.clip(jnp.floor(c), 0, size - 2))


def cell_taps(c: Array, size: int) -> list[Tap]:
    """`axis_taps` where `has_cells` holds, with indices counted from `cell_start`."""
    base = lax.stop_gradient(jnp.floor(c))
    shift, fraction = base - cell_start(c, size), c - base
    weights = (jnp.where(shift == 0, 1 - fraction, fraction), jnp.where(shift == 0, fraction, 1 - fraction))
    return [
        Tap(jnp.uint32(offset), (shift == offset) | (shift == offset - 1), weight)
        for offset, weight in enumerate(weights)
    ]
