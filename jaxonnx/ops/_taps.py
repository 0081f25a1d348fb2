"""Interpolation along one axis: which pixels a position reads, and with what weights."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx.ops._values import Array, Tensor

TAP_COUNT = {"nearest": 1, "linear": 2, "cubic": 4}


@dataclass(frozen=True)
class Tap:
    index: Array  # always in range
    inside: Array  # False where `zeros` padding replaces the pixel
    weight: Array


def cubic_near(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic kernel for distances up to 1, factored so that it is exact at both ends."""
    return (distance - 1) * (((a + 2) * distance - 1) * distance - 1)


def cubic_far(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic kernel for distances from 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def tap_weights(fraction: Array, mode: str) -> list[Array]:
    if mode == "linear":
        return [1 - fraction, fraction]
    return [cubic_far(fraction + 1), cubic_near(fraction), cubic_near(1 - fraction), cubic_far(2 - fraction)]


def _clamp(c: Array, low: float, high: float) -> Array:
    # Unlike jnp.clip, the slope on the edge itself is 0, not a half. NaN passes through.
    return jnp.where(c <= low, low, jnp.where(c >= high, high, c))


def fold_point(c: Array, size: int, mode: str, padding: str, align_corners: bool) -> Array:
    """Move positions to within a few pixels of the image, without changing what they read."""
    if padding == "wrap":
        return c - size * jnp.floor(c / size)
    if padding == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        if span == 0:
            return c * 0
        sign = jnp.where(c < low, -1, 1).astype(c.dtype)
        phase = lax.rem((c - low) * sign, jnp.full_like(c, 2 * span))
        mirrored = jnp.where(phase >= span, 2 * span - phase, phase) + low
        c = jnp.where((c > low) & (c < low + span), c, mirrored)
    if padding == "zeros" or mode == "cubic":
        return _clamp(c, -3.0, size + 2.0)  # every tap is outside from here on
    return _clamp(c, 0.0, size - 1.0)


def fold_index(index: Array, size: int, padding: str, align_corners: bool) -> Array:
    """The pixel that stands in for one outside the image."""
    if padding == "wrap":
        return index % size
    if padding == "reflection" and size > 1:
        period = 2 * size - 2 if align_corners else 2 * size
        phase = index % period
        return jnp.where(phase < size, phase, period - phase - int(not align_corners))
    return jnp.clip(index, 0, size - 1)


def axis_taps(c: Array, size: int, mode: str, padding: str, align_corners: bool) -> list[Tap]:
    """The taps of positions that `fold_point` has placed.

    They start from the floor even on a whole pixel, so that the slope there is not 0.
    """
    base = lax.stop_gradient(jnp.round(c) if mode == "nearest" else jnp.floor(c))
    weights = [jnp.ones_like(c)] if mode == "nearest" else tap_weights(c - base, mode)
    first = base.astype(np.int32) - (mode == "cubic") * 1
    if padding == "reflection" and mode != "cubic":
        padding = "border"  # the point is already inside, so only a tap of weight 0 can be outside
    taps = []
    for offset, weight in enumerate(weights):
        index = first + offset
        folded = fold_index(index, size, padding, align_corners)
        taps.append(Tap(folded, (folded == index) | (padding != "zeros"), weight))
    return taps
