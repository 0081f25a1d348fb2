"""Smooth warps from a few control points: thin-plate splines and B-splines, as grids or at any points."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import Array, ArrayLike, Ints, Tensor, compiled, is_symbolic, namespace, require, surely
from jaxonnx._kernels.sampler import Sampling, interpolate
from jaxonnx.spatial._coordinates import (
    FULL_PRECISION,
    Numbers,
    as_coordinates,
    common_batch,
    exact_matmul,
    extents,
    grid_shape,
    pixel_centres,
    require_points,
    without_gradient_unless,
)

_LARGEST_BASIS = 2**25  # pixels times controls along one axis
_MOST_TERMS = 2**22  # points times controls; a thin-plate spline with more takes some points at a time


@compiled
def thin_plate_grid(controls: Numbers, targets: Numbers, smoothing: ArrayLike = 0.0, *, shape: Ints) -> Array:
    """The least bent grid that reads the input at `targets` where the output is at `controls`.

    It is an affine map plus a sum of `r**2 log r` in 2-D, or `-r` in 3-D, over distances to the controls.

    Args:
        controls: (K, rank) or (N, K, rank), in output pixels. They must be distinct and not all in
            one line, or one plane in 3-D: otherwise no single spline exists, and the grid is NaN.
        targets: (K, rank) or (N, K, rank), in input pixels.
        smoothing: Added to the kernel matrix's diagonal. Above 0 it trades the fit for less bending.
        shape: The output's (H, W) or (D, H, W). Static.

    Returns:
        (N, *shape, rank).

    >>> corners = np.array([[0.0, 0], [2, 0], [0, 2], [2, 2]])
    >>> grid = thin_plate_grid(corners, corners + [[0, 0], [0, 0], [0, 0], [4, 8]], shape=(3, 3))
    >>> grid[0, 2, 2].round().tolist(), grid[0, 1, 1].round().tolist()  # the middle moves a quarter as far
    ([6.0, 10.0], [2.0, 3.0])
    """
    controls, targets, smoothing = as_coordinates(controls, targets, smoothing)
    return _thin_plate(controls, targets, pixel_centres(grid_shape(shape), controls.dtype), smoothing)


@compiled
def thin_plate_points(
    controls: Numbers, targets: Numbers, points: Numbers, smoothing: ArrayLike = 0.0
) -> Array:
    """Where the spline of `thin_plate_grid` takes any points, such as landmarks. Controls go to targets.

    Args:
        controls, targets, smoothing: As for `thin_plate_grid`.
        points: (N, ..., rank), ordered (x, y, z). A batch of 1 serves every item of the others.

    Returns:
        (N, ..., rank).

    >>> corners = np.array([[0.0, 0], [2, 0], [0, 2], [2, 2]])
    >>> thin_plate_points(corners, 2 * corners, [[[0.5, 3.0]]]).round().tolist()
    [[[1.0, 6.0]]]
    """
    controls, targets, points, smoothing = as_coordinates(controls, targets, points, smoothing)
    fits = points.ndim >= 2 and points.shape[-1] in (2, 3)
    require(fits, f"points of shape {points.shape}", "(N, ..., 2) or (N, ..., 3)")
    return _thin_plate(controls, targets, points, smoothing)


@compiled
def bspline_grid(displacements: Tensor, *, shape: Ints) -> Array:
    """A free-form deformation: each pixel's position plus a cubic B-spline of control displacements.

    Along an axis of `size` pixels and `n` controls, control `i` lies at `(i - 1) * (size - 1) / (n - 3)`,
    so one lies beyond each end. A control's effect ends at its second neighbour on each side.

    Args:
        displacements: (N, *lattice, rank) in pixels, with at least 4 controls along each axis.
        shape: The output's (H, W) or (D, H, W). Static.

    Returns:
        (N, *shape, rank).

    >>> displacements = jnp.zeros((1, 4, 4, 2)).at[0, 1, 1].set(9.0)  # the control on the first pixel
    >>> bspline_grid(displacements, shape=(2, 2))[0, 0].round().tolist()  # weights of 4/9, and of 1/9
    [[4.0, 4.0], [2.0, 1.0]]
    """
    (flow,), sizes = as_coordinates(displacements), grid_shape(shape)
    _require_lattice(flow, len(sizes))
    for axis, size in enumerate(sizes, start=1):
        basis = _bspline_basis(size, flow.shape[axis], flow.dtype)
        flow = jnp.tensordot(flow, basis, (axis, 1), precision=FULL_PRECISION)
        flow = jnp.moveaxis(flow, -1, axis)
    return pixel_centres(sizes, flow.dtype) + flow


@compiled
def bspline_points(displacements: Tensor, points: Numbers, *, shape: Ints) -> Array:
    """Where the spline of `bspline_grid` takes any points. Beyond the lattice its outer controls repeat.

    Args:
        displacements, shape: As for `bspline_grid`.
        points: (N, ..., rank), ordered (x, y, z). A batch of 1, here or in `displacements`, serves every
            item of the other.

    Returns:
        (N, ..., rank).

    >>> bspline_points(np.full((1, 4, 4, 2), 2.0), [[[0.5, 3.0]]], shape=(8, 8)).round(1).tolist()
    [[[2.5, 5.0]]]
    """
    (lattice, points), sizes = as_coordinates(displacements, points), grid_shape(shape)
    _require_lattice(lattice, len(sizes))
    require_points(points, len(sizes))
    batch = common_batch(displacements=lattice, points=points)
    lattice, points = (jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in (lattice, points))
    counts, lengths = (extents(n, points.dtype) for n in (lattice.shape[1:-1], sizes))
    on_lattice = points * lax.broadcast_to_rank((counts - 3) / (lengths - 1).clip(1), points.ndim) + 1
    how = Sampling("spline", "border", prefilter=False)
    moves = interpolate(jnp.moveaxis(lattice, -1, 1), jnp.unstack(on_lattice, axis=-1)[::-1], how)
    return points + jnp.moveaxis(moves, 1, -1)


def cubic_bspline(offset: Tensor) -> Tensor:
    """The weight of a control at this many spacings away."""
    xp = namespace(offset)
    distance = xp.abs(offset)
    outer = xp.maximum(2 - distance, 0) ** 3 / 6
    return xp.where(distance < 1, 2 / 3 - offset**2 * (1 - distance / 2), outer)


def _require_lattice(lattice: Array, rank: int) -> None:
    fits = lattice.ndim == rank + 2 and lattice.shape[-1] == rank and all(n >= 4 for n in lattice.shape[1:-1])
    require(fits, f"displacements of shape {lattice.shape}", f"(N, {'4 or more, ' * rank}{rank})")


def _bspline_basis(size: int, count: int, dtype: np.dtype) -> Tensor:
    """The weight of each of `count` controls at each of `size` pixels, (size, count)."""
    fits = not surely(lambda: size * count > _LARGEST_BASIS)
    require(fits, f"{count} controls on {size} pixels", "a product up to 2**25")
    if is_symbolic(size, count):
        pixel, control = (lax.broadcasted_iota(dtype, (size, count), axis) for axis in (0, 1))
        return cubic_bspline(pixel * (count - 3) / max_dim(size - 1, 1) + 1 - control).astype(dtype)
    return cubic_bspline(np.linspace(1, count - 2, size)[:, None] - np.arange(count)).astype(dtype)


def _thin_plate(controls: Array, targets: Array, points: Array, smoothing: Array) -> Array:
    rank = points.shape[-1]
    require(
        {controls.ndim, targets.ndim} <= {2, 3}
        and controls.shape[-2:] == targets.shape[-2:]
        and controls.shape[-2] > rank == controls.shape[-1],
        f"controls of shape {controls.shape} and targets of shape {targets.shape}",
        f"(N, K, {rank}) for both, with K at least {rank + 1}",
    )
    require(smoothing.ndim == 0, f"smoothing of shape {smoothing.shape}", "a number")
    controls, targets = (p if p.ndim == 3 else p[None] for p in (controls, targets))
    batch = common_batch(controls=controls, targets=targets, points=points)

    # Without a spline an item's gradient is NaN, which must not reach what it shares with other items.
    exists = _spline_exists(lax.stop_gradient(controls), smoothing)
    controls, targets, smoothing = (
        without_gradient_unless(exists, x) for x in (controls, targets, smoothing[None])
    )
    knots, origin, unit = _normalised(controls)
    smoothing = smoothing[:, None, None] / unit ** (2 if rank == 2 else 1)
    weights = jnp.where(
        exists[:, None, None], _thin_plate_weights(knots, targets - controls, smoothing), jnp.nan
    )

    def moved(points: Array) -> Array:
        relative = (without_gradient_unless(exists, points) - origin) / unit
        return points + exact_matmul(_thin_plate_terms(relative, knots), weights)

    count = math.prod(points.shape[1:-1])
    flat, terms = points.reshape(points.shape[0], count, rank), count * knots.shape[1]
    terms *= common_batch(controls=knots, points=points)
    if is_symbolic(terms) or terms <= _MOST_TERMS:
        return moved(flat).reshape(batch, *points.shape[1:])
    parts = min(-(-terms // _MOST_TERMS), count)
    step = -(-count // parts)
    flat = jnp.pad(flat, [(0, 0), (0, parts * step - count), (0, 0)]).reshape(-1, parts, step, rank)
    result = lax.map(jax.checkpoint(moved), flat.swapaxes(0, 1)).swapaxes(0, 1)
    return lax.collapse(result, 1, 3)[:, :count].reshape(batch, *points.shape[1:])


def _normalised(controls: Array) -> tuple[Array, Array, Array]:
    """The controls less their mean and over their spread, which conditions the system; and those two."""
    origin = controls.mean(axis=1, keepdims=True)
    unit = jnp.sqrt(jnp.square(controls - origin).mean(axis=(1, 2), keepdims=True))
    return (controls - origin) / unit, origin, unit


def _thin_plate_weights(knots: Array, moves: Array, smoothing: Array) -> Array:
    """The factor of each of `_thin_plate_terms`, (N, K + 1 + rank, rank), for which the knots move so."""
    count, rank = knots.shape[1:]
    top = _thin_plate_terms(knots, knots)
    top += jnp.eye(count, top.shape[2], dtype=top.dtype)[None] * smoothing
    bottom = jnp.pad(top[..., count:].mT, [(0, 0), (0, 0), (0, rank + 1)])
    system, moves = jnp.concatenate([top, bottom], axis=1), jnp.pad(moves, [(0, 0), (0, rank + 1), (0, 0)])
    # A solve would gather a sharded batch onto one device. An inverse is as accurate after one refinement.
    inverse = jnp.linalg.inv(system)
    weights = exact_matmul(inverse, moves)
    return weights + exact_matmul(inverse, moves - exact_matmul(system, weights))


def _thin_plate_terms(points: Array, knots: Array) -> Array:
    """For each point, the kernel at every knot, then 1 and its coordinates: (N, P, K + 1 + rank)."""
    rank = points.shape[-1]
    square = jnp.asarray(sum((points[:, :, None, a] - knots[:, None, :, a]) ** 2 for a in range(rank)))
    # On a knot the kernel is 0, and its derivatives, of which some do not exist, count as 0.
    on_knot = square < jnp.finfo(square.dtype).eps ** 2
    safe = jnp.where(on_knot, 1, square)
    kernel = jnp.where(on_knot, 0, safe * jnp.log(safe) / 2 if rank == 2 else -jnp.sqrt(safe))
    return jnp.concatenate([kernel, jnp.ones_like(points[..., :1]), points], axis=-1)


def _spline_exists(controls: Array, smoothing: Array) -> Array:
    """Whether the spline's system is regular. Rounding would hide a singular one from the solver."""
    knots, _, _ = _normalised(controls)
    spread = (knots[..., None] * knots[..., None, :]).mean(axis=1)
    is_spread_out = jnp.linalg.eigvalsh(spread)[:, 0] >= 8 * jnp.finfo(knots.dtype).eps
    repeats = jnp.triu((knots[:, :, None] == knots[:, None]).all(axis=-1), 1).any(axis=(1, 2))
    return is_spread_out & ~(repeats & (smoothing == 0))
