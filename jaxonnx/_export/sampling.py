"""The sampler behind `spatial.sample` and `warp`, as GridSample, and an affine transformer's grid."""

from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from jaxonnx import ops
from jaxonnx._core import Array
from jaxonnx._kernels.sampler import Mode, Sampling, extended, fold_point, interpolate

_MARGIN = 5  # pixels. Once a position is folded into the image, it reads none further outside


def read_by_grid_sample(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """What `interpolate` gives for an image of floats, up to rounding."""
    rank, points = x.ndim - 2, coordinates[0].shape[1:]
    if rank > 3 or (rank == 3 and how.mode == "cubic") or how.mode == "spline":  # which runtimes lack
        return interpolate(x, coordinates, how)
    padding: Any = how.padding
    needs_margin = padding not in ("zeros", "border", "reflection")
    if how.mode == "nearest" or needs_margin:
        coordinates = [fold_point(c, x.shape[2 + a], how.along(a)) for a, c in enumerate(coordinates)]
    if how.mode == "nearest":  # ties are broken here, since the change of units would move them
        coordinates = list(map(jnp.round, coordinates))
        padding = "border" if padding == "reflection" else padding
    if needs_margin:
        for axis in range(rank):
            x = extended(x, _MARGIN, 2 + axis, how.along(axis))
        coordinates, padding = [c + _MARGIN for c in coordinates], "zeros"
    if rank == 1:
        x, coordinates = x[:, :, None], [jnp.zeros_like(coordinates[0]), *coordinates]
    grid, sizes = jnp.stack(coordinates[::-1], axis=-1), x.shape[2:]
    extent = _extent(sizes, grid)
    grid = grid * (2 / extent) + (1 / extent - 1)
    if grid.ndim != x.ndim:
        grid = grid.reshape(x.shape[0], *[1] * (len(sizes) - 1), -1, len(sizes))
    y = ops.grid_sample(x.astype(grid.dtype), grid, mode=cast(Mode, how.mode), padding_mode=padding)
    return y.reshape(*x.shape[:2], *points).astype(x.dtype)


def points_by_affine_grid(offsets: Array, source: Sequence[Any], shape: Sequence[Any]) -> Array:
    """Where an affine transformer reads an image of size `source`. Its offsets are in AffineGrid's units."""
    rank = len(shape)
    theta = offsets.reshape(-1, rank, rank + 1) + np.eye(rank, rank + 1, dtype=offsets.dtype)[None]
    grid = ops.affine_grid(theta, [theta.shape[0], 1, *shape])
    half = _extent(source, grid) / 2
    return grid * half + (half - 0.5)


def _extent(sizes: Sequence[Any], grid: Array) -> Array:
    """The image's sizes in the order (x, y, z), to broadcast against `grid`."""
    return jnp.expand_dims(jnp.stack([jnp.asarray(n, grid.dtype) for n in sizes[::-1]]), range(grid.ndim - 1))
