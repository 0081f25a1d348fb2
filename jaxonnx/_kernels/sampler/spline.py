"""The coefficients whose cubic B-spline passes through every pixel."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array
from jaxonnx._kernels.axis_maps import read_beyond
from jaxonnx._kernels.sampler.definition import Sampling

_POLE = math.sqrt(3) - 2  # a pixel's share of a coefficient falls by this factor with each step away


def spline_coefficients(x: Array, coordinates: Sequence[Array], how: Sampling) -> tuple[Array, list[Array]]:
    """The coefficients of (N, C, *spatial) and its padding, and `coordinates` moved to index them."""
    reach, moved = math.ceil(math.log(jnp.finfo(x.dtype).eps / 8, -_POLE)), []
    for axis, (c, size) in enumerate(zip(coordinates, x.shape[2:])):
        rule = how.along(axis)
        # Coefficients repeat or mirror as the pixels do, but take `reach` steps to settle to a constant.
        margin = reach if rule.padding in ("zeros", "border") else 0
        rows = extended(jnp.moveaxis(x, axis + 2, 0), margin + reach, 0, rule)
        for reverse in (False, True):
            _, rows = lax.scan(_decay, jnp.zeros_like(rows[0]), rows, reverse=reverse)
        x = jnp.moveaxis(lax.slice_in_dim(rows, reach, reach + size + 2 * margin), 0, axis + 2)
        moved.append(c + margin)
    return x, moved


def _decay(last: Array, row: Array) -> tuple[Array, Array]:
    """One step of the recursive filter that, run forwards and then backwards, gives the coefficients."""
    new = (1 - _POLE) * row + _POLE * last
    return new, new


def extended(x: Array, width: int, axis: int, how: Sampling) -> Array:
    """`x` with `width` pixels of its padding at both ends of an axis."""
    if how.padding == "zeros":
        return jnp.pad(x, [(width, width) if a == axis else (0, 0) for a in range(x.ndim)])
    mirrored = "reflect" if how.align_corners else "symmetric"
    mode = {"border": "edge", "wrap": "wrap", "reflection": mirrored}[str(how.padding)]
    return read_beyond(x, jnp.arange(x.shape[axis] + 2 * width) - width, mode, axis)
