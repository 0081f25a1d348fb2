"""Averaging an image over each output pixel's footprint, at a cost that does not grow with the shrink.

A fixed number of probes covers the footprint, a parallelogram spanned by the steps to the
neighbouring points. Once probes are over a pixel apart, they read a copy blurred to their spacing.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from jaxonnx._core import Array, is_symbolic, varying_like
from jaxonnx._kernels import read_beyond
from jaxonnx._kernels.sampler import Sampling
from jaxonnx.spatial._coordinates import extents, slopes

# The size and generator of a rank-1 lattice. Unlike a square grid of probes, it has all of them at
# distinct positions along each axis, so a long thin footprint needs no blur across it.
_LATTICES = {1: (16, (1,)), 2: (34, (1, 13)), 3: (59, (1, 9, 13))}
_MOST_LEVELS = 26


def average_footprints(
    read: Callable[[Array, Array], Array], x: Array, points: Array, how: Sampling
) -> tuple[Array, Array]:
    """The mean of `read(x, ...)` around each point, and whether the warp shrinks there."""
    count, generator = _LATTICES[points.shape[-1]]
    offsets = (np.outer(np.arange(count) + 0.5, generator) / count) % 1 - 0.5
    steps = [jnp.where(jnp.isfinite(step), step, 0) for step in slopes(points)]
    squares = [jnp.maximum(jnp.sum(step**2, axis=-1, keepdims=True), 1) for step in steps]
    # An axis that does not shrink gets no width, so magnified parts stay sharp.
    sides = [step * (1 - square**-2) for step, square in zip(steps, squares)]

    # Probes are furthest apart along an edge, over a face or through the volume.
    octaves = [jnp.log2(square) / 2 for square in squares]
    faces = (face for n in range(len(sides)) for face in itertools.combinations(octaves, n + 1))
    spacing = functools.reduce(jnp.maximum, ((sum(face) - math.log2(count)) / len(face) for face in faces))
    blur = _blurred_copies_in_a_loop if is_symbolic(x.shape[2:]) else _blurred_copies
    paddings = [how.along(axis).padding for axis in range(len(sides))]
    stack, top = blur(
        x, count ** (1 / len(sides)), ["wrap" if p == "wrap" else "symmetric" for p in paddings]
    )
    level = jnp.clip(spacing, 0, top)
    # Each probe stands for the part of the footprint that their spread leaves over. They stop half a
    # spacing short of each end; a little of that is kept back for rounding.
    extent, spread = (functools.reduce(jnp.add, map(jnp.abs, vectors)) for vectors in (steps, sides))
    share = jnp.minimum(jnp.maximum(extent, 1) - spread * (1 - 0.9 / count), 1)

    @jax.checkpoint
    def add_probe(total: Array, offset: Array) -> tuple[Array, None]:
        probe = points + sum(offset[axis] * side for axis, side in enumerate(sides))
        if "zeros" in paddings:
            fades = lax.broadcast_to_rank(np.equal(paddings[::-1], "zeros"), probe.ndim)
            probe = jnp.where(fades, _with_sharp_edges(probe, share, x.shape[2:]), probe)
        return total + read(stack, jnp.concatenate([probe, level], axis=-1)), None

    start = jnp.zeros((*x.shape[:2], *points.shape[1:-1]), x.dtype)
    start = varying_like(start, jax.eval_shape(read, x, points))
    total, _ = lax.scan(add_probe, start, offsets.astype(points.dtype))
    return total / count, functools.reduce(jnp.maximum, squares)[..., 0] > 1


def _with_sharp_edges(points: Array, width: Array, sizes: tuple[int, ...]) -> Array:
    """Move points near the image's edge, so that linear readings fade out over `width` and not a pixel.

    The image reaches half a pixel past its outer centres, and a footprint within that must not darken.
    """
    last = lax.expand_dims(extents(sizes, points.dtype) - 1, range(points.ndim - 1))
    before = jnp.minimum((points + 0.5) / width - 0.5, 0)
    after = jnp.maximum((points - last - 0.5) / width + 0.5, 0) + last
    return jnp.where(points < 0, before, jnp.where(points > last, after, points))


def _blurred_copies(x: Array, across: float, modes: list[str]) -> tuple[Array, Array | int]:
    """(N, C, level, *spatial), where level k is `x` under a tent that reaches 2**k pixels each way.

    Also the top level, at which as many probes as lie `across` a footprint span the longest side.
    """
    copies = [x]
    for level in range(math.ceil(math.log2(max(x.shape[2:]) / across))):
        for axis, (size, mode) in enumerate(zip(x.shape[2:], modes), start=2):
            reach = 2**level
            widths = [(reach, reach) if a == axis else (0, 0) for a in range(x.ndim)]
            padded = jnp.pad(x, widths, mode=mode)
            before, after = (lax.slice_in_dim(padded, at, at + size, axis=axis) for at in (0, 2 * reach))
            x = x / 2 + (before + after) / 4
        copies.append(x)
    return jnp.stack(copies, axis=2), len(copies) - 1


def _blurred_copies_in_a_loop(x: Array, across: float, modes: list[str]) -> tuple[Array, Array | int]:
    """The same for symbolic sizes. No shape can be a logarithm, so a few levels past the top are spare."""
    longest = functools.reduce(max_dim, x.shape[2:])
    top = (jnp.asarray(longest) > (across * 2 ** np.arange(_MOST_LEVELS)).astype(np.int32)).sum()

    def blur(x: Array, reach: Array) -> tuple[Array, Array]:
        y = x
        for axis, (size, mode) in enumerate(zip(x.shape[2:], modes), start=2):
            before, after = (read_beyond(y, jnp.arange(size) + step, mode, axis) for step in (-reach, reach))
            y = y / 2 + (before + after) / 4
        return y, x

    levels = min_dim(8 + longest // int(across * 2**8), _MOST_LEVELS)
    _, copies = lax.scan(blur, x, 1 << jnp.arange(levels + 1))
    return jnp.moveaxis(copies, 0, 2), top.astype(x.dtype)
