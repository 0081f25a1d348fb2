"""Grid generators. Each gives, for every output pixel, the input position that `sample` should read."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import Array, ArrayLike, Ints, Tensor, compiled, is_symbolic, require, surely
from jaxonnx.spatial._coordinates import (
    FULL_PRECISION,
    Numbers,
    as_coordinates,
    common_batch,
    exact_matmul,
    grid_shape,
    pixel_centres,
)
from jaxonnx.spatial._matrices import affine_parts, moved_by, over_points, times_each

_LARGEST_BASIS = 2**25  # pixels times controls along one axis
_MOST_TERMS = 2**22  # a thin-plate spline with more pixels times controls takes some rows at a time


def identity_grid(shape: Ints) -> Array:
    """Every pixel's own position: `grid[0, y, x] = (x, y)`. A grid minus this is a flow.

    Args:
        shape: (H, W) or (D, H, W). Static.

    Returns:
        (1, *shape, rank), in float32.

    >>> identity_grid((1, 2)).tolist()
    [[[[0.0, 0.0], [1.0, 0.0]]]]
    """
    return pixel_centres(grid_shape(shape), np.dtype(np.float32))


@compiled
def affine_grid(
    rotation: Numbers | None = None,
    scale: Numbers = 1.0,
    shear: Numbers | None = None,
    translation: Numbers = 0.0,
    center: Numbers | None = None,
    *,
    shape: Ints,
) -> Array:
    """The grid `center + translation + Rotation @ Shear @ Scale @ (p - center)`.

    It moves the positions read, so the picture moves the other way: a scale of 2 halves it. Each
    argument may have a batch axis in front. A flat list for `scale`, `translation` or `center` always
    runs over the axes, never over the batch: `scale=[1, 2]` doubles y in every item, whatever their
    number, and `scale=[[1], [2]]` doubles the second item.

    Args:
        rotation: Radians. In 2-D an angle, () or (N,), that turns x towards y. In 3-D a rotation
            vector, (3,) or (N, 3): the axis times the angle. Within rounding of a multiple of a
            quarter turn, the turn is exact.
        scale: (rank,) or (N, rank), ordered (x, y, z). A number or (N, 1) serves every axis.
        shear: In 2-D, () or (N,): how much of y is added to x. In 3-D, (3,) or (N, 3): how much of
            y is added to x, of z to x, and of z to y.
        translation: Like `scale`, in pixels.
        center: Like `translation`; by default the middle of `shape`.
        shape: The output's (H, W) or (D, H, W). Static.

    Returns:
        (N, *shape, rank).

    >>> affine_grid(scale=2.0, translation=[0.0, 3.0], shape=(1, 2)).tolist()
    [[[[-0.5, 3.0], [1.5, 3.0]]]]
    """
    sizes = grid_shape(shape)
    matrix, center, translation = affine_parts(rotation, scale, shear, translation, center, sizes)
    rank = len(sizes)
    relative = pixel_centres(sizes, matrix.dtype) - over_points(center, rank)
    return times_each(matrix, relative) + over_points(center + translation, rank)


@compiled
def perspective_grid(matrix: Numbers, *, shape: Ints) -> Array:
    """The grid of a homography from output pixels to input pixels: `matrix @ (x, y, 1)`, over its last entry.

    Args:
        matrix: (3, 3) or (4, 4), with or without a batch axis. Less its last row it is an affine map.
        shape: The output's (H, W) or (D, H, W). Static.

    Returns:
        (N, *shape, rank).

    >>> perspective_grid([[1.0, 0, 2], [0, 1, 0], [1, 0, 1]], shape=(1, 2)).tolist()  # (x + 2, y) / (x + 1)
    [[[[2.0, 0.0], [1.5, 0.0]]]]
    """
    sizes = grid_shape(shape)
    (matrix,) = as_coordinates(matrix)
    return moved_by(matrix, pixel_centres(sizes, matrix.dtype))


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
    sizes = grid_shape(shape)
    rank = len(sizes)
    controls, targets, smoothing = as_coordinates(controls, targets, smoothing)
    require(
        {controls.ndim, targets.ndim} <= {2, 3}
        and controls.shape[-2:] == targets.shape[-2:]
        and controls.shape[-2] > rank == controls.shape[-1],
        f"controls of shape {controls.shape} and targets of shape {targets.shape}",
        f"(N, K, {rank}) for both, with K at least {rank + 1}",
    )
    require(smoothing.ndim == 0, f"smoothing of shape {smoothing.shape}", "a number")
    controls, targets = (p if p.ndim == 3 else p[None] for p in (controls, targets))
    batch, count = common_batch(controls=controls, targets=targets), controls.shape[1]

    # The spline is the same in any units, but only in these is its system well conditioned.
    origin = controls.mean(axis=1, keepdims=True)
    unit = jnp.sqrt(jnp.square(controls - origin).mean(axis=(1, 2), keepdims=True))
    knots = (controls - origin) / unit
    top = _thin_plate_terms(knots, knots)
    top += jnp.eye(count, top.shape[2], dtype=top.dtype) * smoothing / unit ** (2 if rank == 2 else 1)
    bottom = jnp.pad(top[..., count:].mT, [(0, 0), (0, 0), (0, rank + 1)])
    moves = jnp.pad(targets - controls, [(0, 0), (0, rank + 1), (0, 0)])
    # Unlike a solve, an inverse leaves a sharded batch in place. One refinement restores the accuracy.
    system = jnp.concatenate([top, bottom], axis=1)
    inverse = jnp.linalg.inv(system)
    weights = exact_matmul(inverse, moves)
    weights += exact_matmul(inverse, moves - exact_matmul(system, weights))
    weights = jnp.where(_degenerate(lax.stop_gradient(knots), smoothing)[:, None, None], jnp.nan, weights)

    centres = pixel_centres(sizes, controls.dtype)

    def bend(points: Array) -> Array:
        return exact_matmul(_thin_plate_terms((points.reshape(1, -1, rank) - origin) / unit, knots), weights)

    terms = knots.shape[0] * count * math.prod(sizes)
    if is_symbolic(terms) or terms <= _MOST_TERMS:
        return centres + bend(centres).reshape(batch, *sizes, rank)
    rows = centres.reshape(-1, sizes[-1], rank)
    bent = lax.map(jax.checkpoint(bend), rows, batch_size=max(len(rows) * _MOST_TERMS // terms, 1))
    return centres + bent.swapaxes(0, 1).reshape(batch, *sizes, rank)


@compiled
def bspline_grid(displacements: Tensor, *, shape: Ints) -> Array:
    """A free-form deformation: each pixel's position plus a cubic B-spline of control displacements.

    Along an axis of `size` pixels and `n` controls, control `i` lies at `(i - 1) * (size - 1) / (n - 3)`,
    so one lies beyond each end. A control moves only the two cells on each side of it.

    Args:
        displacements: (N, *lattice, rank) in pixels, with at least 4 controls along each axis.
        shape: The output's (H, W) or (D, H, W). Static.

    Returns:
        (N, *shape, rank).

    >>> displacements = jnp.zeros((1, 4, 4, 2)).at[0, 1, 1].set(9.0)  # the control on the first pixel
    >>> bspline_grid(displacements, shape=(2, 2))[0, 0].round().tolist()  # weights of 4/9, and of 1/9
    [[4.0, 4.0], [2.0, 1.0]]
    """
    sizes = grid_shape(shape)
    rank = len(sizes)
    (flow,) = as_coordinates(displacements)
    fits = flow.ndim == rank + 2 and flow.shape[-1] == rank and all(count >= 4 for count in flow.shape[1:-1])
    require(fits, f"displacements of shape {flow.shape}", f"(N, {'4 or more, ' * rank}{rank})")
    for axis, size in enumerate(sizes, start=1):
        basis = _bspline_basis(size, flow.shape[axis], flow.dtype)
        flow = jnp.tensordot(flow, basis, (axis, 1), precision=FULL_PRECISION)
        flow = jnp.moveaxis(flow, -1, axis)
    return pixel_centres(sizes, flow.dtype) + flow


def _bspline_basis(size: int, count: int, dtype: np.dtype) -> Tensor:
    """The weight of each of `count` controls at each of `size` pixels, (size, count)."""
    fits = not surely(lambda: size * count > _LARGEST_BASIS)
    require(fits, f"{count} controls on {size} pixels", "a product up to 2**25")
    if is_symbolic(size, count):
        pixel, control = (lax.broadcasted_iota(dtype, (size, count), axis) for axis in (0, 1))
        distance: Tensor = abs(pixel * (count - 3) / max_dim(size - 1, 1) + 1 - control)
    else:
        distance = abs(np.linspace(1, count - 2, size)[:, None] - np.arange(count))
    return (((2 - distance).clip(0) ** 3 - 4 * (1 - distance).clip(0) ** 3) / 6).astype(dtype)


def _thin_plate_terms(points: Array, knots: Array) -> Array:
    """For each point, the kernel at every knot, then 1 and its coordinates: (N, P, K + 1 + rank)."""
    rank = points.shape[-1]
    square = jnp.asarray(sum((points[:, :, None, a] - knots[:, None, :, a]) ** 2 for a in range(rank)))
    # On a knot the kernel is 0, and its derivatives, of which some do not exist, count as 0.
    on_knot = square < jnp.finfo(square.dtype).eps ** 2
    safe = jnp.where(on_knot, 1, square)
    kernel = jnp.where(on_knot, 0, safe * jnp.log(safe) / 2 if rank == 2 else -jnp.sqrt(safe))
    return jnp.concatenate([kernel, jnp.ones_like(points[..., :1]), points], axis=-1)


def _degenerate(knots: Array, smoothing: Array) -> Array:
    """Whether the spline's system is singular, which rounding would hide from the solver."""
    spread = (knots[..., None] * knots[..., None, :]).mean(axis=1)
    flat = jnp.linalg.eigvalsh(spread)[:, 0] < 8 * jnp.finfo(knots.dtype).eps
    repeated = jnp.triu((knots[:, :, None] == knots[:, None]).all(axis=-1), 1).any(axis=(1, 2))
    return flat | (repeated & (smoothing == 0))
