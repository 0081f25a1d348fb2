"""Resize's taps along one axis, worked out on the device: for a traced box, or a symbolic size."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import Array, is_symbolic, unfused, working_type
from jaxonnx._kernels.axis_maps import read_along
from jaxonnx._kernels.sampler import cubic_far, cubic_near

# With more taps than this, as in antialiasing, one read and one sum make a shorter program.
_MOST_UNROLLED = 4


def crop_positions(start: Array, end: Array, size: int, count: int, dtype: np.dtype) -> tuple[Array, Array]:
    """Where each of `count` output pixels lies among the input's `size`, and whether that is outside them.

    A position within rounding of a whole or half pixel lies exactly there, as it does for a known box.
    """
    last, tolerance = size - 1, 3 * float(jnp.finfo(working_type(start.dtype)).eps)
    start, end, steps = start.astype(dtype), end.astype(dtype), jnp.arange(count, dtype=dtype)
    shares = steps * (last / max_dim(count - 1, 1)) if count != 1 else steps + last / 2
    if is_symbolic(count):
        shares = jnp.where(jnp.asarray(count) == 1, last / 2, shares)
    from_start, from_end = start * shares[::-1], end * shares
    moving = from_start + from_end
    fixed, error = lax.stop_gradient((moving, tolerance * (jnp.abs(from_start) + jnp.abs(from_end))))
    mark = jnp.round(2 * fixed) / 2
    position = jnp.where(jnp.abs(fixed - mark) <= error, mark + (moving - fixed), moving)
    outside = (position < 0) | (position > last)
    if count != 1 and last != 0:  # the box's own ends need no allowance for rounding
        past = ((steps == 0) & (start > 1)) | ((steps == count - 1) & (end > 1))
        outside |= past & (jnp.minimum(count, size) > 1) if is_symbolic(count, size) else past
    return jnp.where(outside, 0, position), outside


@dataclass(frozen=True)
class Filter:
    """A linear or cubic filter, which antialiasing widens by `1 / squeeze`."""

    mode: str
    squeeze: float | Array
    radius: int  # the taps on each side of a position
    cubic_coeff_a: float
    excludes_outside: bool


def pixels_at(x: Array, index: Array, axis: int) -> Array:
    """Read whole positions, repeating the edge."""
    return read_along(x, jnp.clip(index.astype(np.int32), 0, x.shape[axis] - 1), axis)


def interpolated(
    x: Array, positions: Array, filter_: Filter, axis: int, origins: Array | None = None
) -> Array:
    """Read `positions` along `axis`. They count from whole `origins`, where a float could not hold both."""
    index, weight = _taps(positions, origins, filter_, x.shape[axis])

    def weighted(x: Array, index: Array, weight: Array) -> Array:
        values = pixels_at(x, index, axis)
        placed = lax.broadcast_in_dim(weight.astype(x.dtype), values.shape, range(axis, axis + weight.ndim))
        return _times_weight(values, placed)

    def blend(x: Array, index: Array, weight: Array) -> Array:
        if is_symbolic(filter_.radius) or len(index) > _MOST_UNROLLED:
            return weighted(x, index, weight).sum(axis)
        return functools.reduce(lax.add, (weighted(x, *tap) for tap in zip(index, weight)))

    # Fused, the axes would read the product of their tap counts.
    return unfused(blend, x, index, weight)


def _taps(positions: Array, origins: Array | None, filter_: Filter, size: int) -> tuple[Array, Array]:
    """Pixels and weights, (taps, positions). On a kink, the derivative is that towards higher positions."""
    offsets = jnp.arange(1 - filter_.radius, filter_.radius + 1, dtype=np.int32)[:, None]
    cell = jnp.floor(positions)[None]
    signed = (offsets.astype(cell.dtype) - (positions[None] - cell)) * filter_.squeeze
    distance = jnp.where(offsets > 0, signed, -signed)

    def within(reach: int) -> Array:
        return ~((signed > reach) | (signed <= -reach))

    if filter_.mode == "linear":
        weight = jnp.where(within(1), 1 - distance, 0)
    else:
        near, far = (part(distance, filter_.cubic_coeff_a) for part in (cubic_near, cubic_far))
        weight = jnp.where(within(1), near, jnp.where(within(2), far, 0))
    index = cell.astype(np.int32) + offsets
    index = index if origins is None else index + origins[None]
    if filter_.excludes_outside:
        weight = jnp.where((index >= 0) & (index < size), weight, 0)
    total = weight.sum(0, keepdims=True)
    return index, weight / jnp.where(total == 0, 1, total)


@jax.custom_jvp
def _times_weight(values: Array, weights: Array) -> Array:
    """A weight of 0 reads nothing, or a NaN would reach the next image of the batch."""
    return jnp.where(weights == 0, 0, values) * weights


@_times_weight.defjvp
def _times_weight_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The pixel under a weight of 0 still decides the derivative.
    (values, weights), (d_values, d_weights) = primals, tangents
    usable = jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)
    return usable * weights, d_values * weights + usable * d_weights
