"""An image and its halvings, packed into one larger image, so that each point can read a level of its own.

The levels follow each other along the first spatial axis. Each spans the whole picture, and its pixels are
means over their area, also where a size is odd.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from jaxonnx._core import Array, is_symbolic, unfused, varying_like
from jaxonnx._kernels import read_beyond
from jaxonnx._kernels.sampler import Sampling, fold_point

# Spare rows after each level: one if its length was rounded up to 1, one to repeat the first if the axis
# wraps, and a row of zeros, so that a position on its last row takes no NaN from the next level.
_GAP = 3
_MOST_LEVELS = 26


def top_level(sizes: tuple[int, ...]) -> Array | int:
    """The smallest level, whose longest side has 2 or 3 pixels. Level 0 is the image."""
    longest = functools.reduce(max_dim, sizes)
    if is_symbolic(longest):
        return (jnp.asarray(longest) >= 4 << np.arange(_MOST_LEVELS - 1, dtype=np.int32)).sum()
    return max(longest.bit_length() - 2, 0)


def located(points: Sequence[Array], level: Array, sizes: tuple[int, ...], how: Sampling) -> list[Array]:
    """Where positions in the image lie in the pyramid, at a whole `level`. "zeros" counts as "border"."""
    positions = []
    for axis, (c, size) in enumerate(zip(points, sizes)):
        rule, length = how.along(axis), _length(size, level).astype(c.dtype)
        c = fold_point(c, size, rule) if rule.padding == "reflection" else c
        c = jnp.where(level == 0, c, (c + 0.5) * (length / size) - 0.5)
        if rule.padding == "wrap":
            c, length = c - length * jnp.floor(c / length), length + 1
        positions.append(jnp.where(c < 0, 0, jnp.where(c >= length - 1, length - 1, c)))
    return [positions[0] + _start(sizes[0], level).astype(positions[0].dtype), *positions[1:]]


def _length(size: int, level: Array) -> Array:
    return jnp.maximum(size >> level, 1)


def _start(size: int, level: Any) -> Any:
    """The row of the pyramid at which a level begins."""
    return 2 * size - (2 * size >> level) + _GAP * level


def packed(x: Array, how: Sampling) -> Array:
    """The pyramid of (N, C, *spatial)."""
    sizes = x.shape[2:]
    wraps = [int(how.along(axis).padding == "wrap") for axis in range(len(sizes))]
    if is_symbolic(sizes):
        return _packed_in_a_loop(x, wraps)
    top, repeats = int(top_level(sizes)), [(0, 0), (0, 0), *((0, wrap) for wrap in wraps)]
    below = [(0, _start(sizes[0], top + 1) - sizes[0] if axis == 2 else 0) for axis in range(x.ndim)]
    pyramid = jnp.pad(jnp.pad(x, repeats, "wrap"), below)
    for level in range(1, top + 1):
        x = unfused(_halved, x)
        start = _start(sizes[0], level)
        pyramid = lax.dynamic_update_slice_in_dim(pyramid, jnp.pad(x, repeats, "wrap"), start, 2)
    return pyramid


def _halved(x: Array) -> Array:
    for axis, size in enumerate(x.shape[2:], start=2):
        if size > 1:
            covered = [lax.slice_in_dim(x, i, i + size // 2 * 2 - 1, 2, axis) for i in range(2 + size % 2)]
            x = _area_mean(covered, size // 2, axis) if size % 2 else covered[0] / 2 + covered[1] / 2
    return x


def _packed_in_a_loop(x: Array, wraps: list[int]) -> Array:
    """The same for symbolic sizes. Each level lies in the corner of an array of the image's size."""
    sizes = x.shape[2:]

    def add_level(carry: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], None]:
        pyramid, halved = carry
        tile = halved
        for axis, (size, wrap) in enumerate(zip(sizes, wraps), start=2):
            length = _length(size, level)
            tile = read_beyond(tile, jnp.arange(size + wrap) % length, "edge", axis)
            tile = jnp.where(lax.broadcasted_iota(np.int32, tile.shape, axis) < length + wrap, tile, 0)
            pixels = (jnp.minimum(2 * jnp.arange(size) + i, length - 1) for i in range(3))
            covered = [read_beyond(halved, index, "edge", axis) for index in pixels]
            odd = _area_mean(covered, (length // 2).astype(x.dtype), axis)
            halved = jnp.where(length % 2 == 1, odd, covered[0] / 2 + covered[1] / 2)
        return (lax.dynamic_update_slice_in_dim(pyramid, tile, _start(sizes[0], level), 2), halved), None

    # A symbolic size has no logarithm, so this is an upper bound on the number of levels.
    count = min_dim(8 + functools.reduce(max_dim, sizes) // 2**8, _MOST_LEVELS)
    shape = (*x.shape[:2], 3 * sizes[0] + _GAP * count, *(n + wrap for n, wrap in zip(sizes[1:], wraps[1:])))
    blank = varying_like(jnp.zeros(shape, x.dtype), x)
    return lax.scan(add_level, (blank, x), jnp.arange(count, dtype=np.int32))[0][0]


def _area_mean(covered: list[Array], half: Array | int, axis: int) -> Array:
    """Shrink `2 * half + 1` pixels to `half`. `covered` holds pixels `2 * i`, `2 * i + 1` and `2 * i + 2`."""
    i, size = lax.broadcasted_iota(covered[0].dtype, covered[0].shape, axis), 2 * half + 1
    return covered[0] * ((half - i) / size) + covered[1] * (half / size) + covered[2] * ((i + 1) / size)
