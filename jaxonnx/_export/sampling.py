"""The sampler behind `spatial.sample` and `warp`, as GridSample, and an affine transformer's grid."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxonnx import ops
from jaxonnx._core import Array
from jaxonnx._kernels.sampler import Sampling, fold_point, interpolate

_MARGIN = 3  # no tap of a folded position is further outside


def read_by_grid_sample(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """What `interpolate` gives for an image of floats, up to rounding."""
    rank, points = x.ndim - 2, coordinates[0].shape[1:]
    if rank > 3 or (rank == 3 and how.mode == "cubic"):  # which runtimes lack
        return interpolate(x, coordinates, how)
    padding: Any = how.padding
    if how.mode == "nearest" or padding == "wrap":
        coordinates = [fold_point(c, size, how) for c, size in zip(coordinates, x.shape[2:])]
    if how.mode == "nearest":  # ties are broken here, since the change of units would move them
        coordinates, padding = (
            list(map(jnp.round, coordinates)),
            "border" if padding == "reflection" else padding,
        )
    if padding == "wrap":
        for axis, size in enumerate(x.shape[2:], start=2):
            x = jnp.take(x, (jnp.arange(size + 2 * _MARGIN) - _MARGIN) % size, axis, mode="clip")
        coordinates, padding = [c + _MARGIN for c in coordinates], "zeros"
    if rank == 1:
        x, coordinates = x[:, :, None], [jnp.zeros_like(coordinates[0]), *coordinates]
    grid, sizes = jnp.stack(coordinates[::-1], axis=-1), x.shape[2:]
    extent = _extent(sizes, grid)
    grid = grid * (2 / extent) + (1 / extent - 1)
    if grid.ndim != x.ndim:
        grid = grid.reshape(x.shape[0], *[1] * (len(sizes) - 1), -1, len(sizes))
    y = ops.grid_sample(x.astype(grid.dtype), grid, mode=how.mode, padding_mode=padding)
    return y.reshape(*x.shape[:2], *points).astype(x.dtype)


def points_by_affine_grid(offsets: Array, source: Sequence[Any], shape: Sequence[Any]) -> Array:
    """Where a transformer reads an image of size `source`. Its offsets are in AffineGrid's own units."""
    rank = len(shape)
    theta = offsets.reshape(-1, rank, rank + 1) + np.eye(rank, rank + 1, dtype=offsets.dtype)[None]
    grid = ops.affine_grid(theta, [theta.shape[0], 1, *shape])
    half = _extent(source, grid) / 2
    return grid * half + (half - 0.5)


def _extent(sizes: Sequence[Any], grid: Array) -> Array:
    """The image's sizes in the order (x, y, z), to broadcast against `grid`."""
    return jnp.expand_dims(jnp.stack([jnp.asarray(n, grid.dtype) for n in sizes[::-1]]), range(grid.ndim - 1))
