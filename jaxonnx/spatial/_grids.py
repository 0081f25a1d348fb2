"""Grid generators. Each gives, for every output pixel, the input position that `sample` should read."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import Array, ArrayLike, Ints, Tensor, compiled, is_symbolic, require, surely, working_type
from jaxonnx.spatial._coordinates import (
    FULL_PRECISION,
    Numbers,
    as_coordinates,
    common_batch,
    extents,
    grid_shape,
    pixel_centres,
    with_exact_quarter_turns,
)

_LARGEST_BASIS = 2**25  # pixels times controls along one axis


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
    rank = len(sizes)
    planes = () if rank == 2 else (3,)
    rotation, shear = (np.zeros(planes, np.float32) if v is None else v for v in (rotation, shear))
    center = (extents(sizes, np.dtype(np.float32)) - 1) / 2 if center is None else center
    given_type = working_type(jnp.asarray(rotation).dtype)
    rotation, scale, shear, translation, center = as_coordinates(rotation, scale, shear, translation, center)
    rotation, shear = _batched(rotation, "rotation", planes), _batched(shear, "shear", planes)
    scale = _batched(scale, "scale", (rank,), spreads=True)
    center = _batched(center, "center", (rank,), spreads=True)
    translation = _batched(translation, "translation", (rank,), spreads=True)
    common_batch(rotation=rotation, scale=scale, shear=shear, translation=translation, center=center)

    turn = _turn(rotation) if rank == 2 else _rodrigues(rotation)
    angle = jnp.abs(rotation) if rank == 2 else jnp.abs(rotation).sum(axis=1)
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in (given_type, turn.dtype))
    turn = with_exact_quarter_turns(turn, angle * epsilon)
    rows, columns = np.triu_indices(rank, 1)
    unit = jnp.broadcast_to(jnp.eye(rank, dtype=shear.dtype), (shear.shape[0], rank, rank))
    slant = unit.at[:, rows, columns].set(shear.reshape(shear.shape[0], len(rows)))
    matrix = _matmul(turn, slant) * scale[:, None]
    relative = pixel_centres(sizes, matrix.dtype) - _spread(center, rank)
    return _times(matrix, relative) + _spread(center + translation, rank)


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
    rank = len(sizes)
    (matrix,) = as_coordinates(matrix)
    fits = matrix.ndim in (2, 3) and matrix.shape[-2:] in ((rank + 1, rank + 1), (rank, rank + 1))
    expected = f"(N, {rank + 1} or {rank}, {rank + 1}) for shape={sizes}"
    require(fits, f"matrix of shape {matrix.shape}", expected)
    matrix = matrix if matrix.ndim == 3 else matrix[None]
    mapped = _times(matrix[..., :rank], pixel_centres(sizes, matrix.dtype)) + _spread(matrix[..., rank], rank)
    if matrix.shape[1] == rank:
        return mapped
    # A point on the horizon goes far away instead of to infinity, which has no gradient.
    depth = mapped[..., rank:]
    return mapped[..., :rank] / jnp.where(depth == 0, 1e-7, depth)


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
    weights = _matmul(inverse, moves)
    weights += _matmul(inverse, moves - _matmul(system, weights))
    weights = jnp.where(_degenerate(lax.stop_gradient(knots), smoothing)[:, None, None], jnp.nan, weights)

    centres = pixel_centres(sizes, controls.dtype)
    terms = _thin_plate_terms((centres.reshape(1, -1, rank) - origin) / unit, knots)
    return centres + _matmul(terms, weights).reshape(batch, *sizes, rank)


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


def _batched(value: Array, name: str, item: tuple[int, ...], *, spreads: bool = False) -> Array:
    """`value` as (N or 1, *item). If it `spreads`, one number serves every axis."""
    fits = item in (value.shape, value.shape[1:]) or (spreads and value.shape in ((), (*value.shape[:1], 1)))
    expected = f"({item[0]},) or (N, {item[0]})" if item else "() or (N,)"
    if spreads:
        expected += ", or a number. A flat list runs over the axes; one number for each item is (N, 1)"
    require(fits, f"{name} of shape {value.shape}", expected)
    return jnp.broadcast_to(value, (value.shape[0] if value.ndim > len(item) else 1, *item))


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=FULL_PRECISION)


def _spread(vectors: Array, rank: int) -> Array:
    return jnp.expand_dims(vectors, range(1, rank + 1))


def _times(matrix: Array, grid: Array) -> Array:
    """Apply (N, rows, rank) to each point. Products and sums fuse with what reads them; a matmul does not."""
    rank = grid.shape[-1]
    terms = [_spread(matrix[..., axis], rank) * grid[..., axis, None] for axis in range(rank)]
    return sum(terms[1:], terms[0])


def _turn(angle: Array) -> Array:
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([cos, -sin, sin, cos], axis=-1).reshape(angle.shape[0], 2, 2)


def _rodrigues(vector: Array) -> Array:
    """The matrices of rotation vectors. A series near 0 keeps every derivative finite and accurate."""
    square = jnp.sum(vector**2, axis=-1)[:, None, None]
    small = square < 0.01
    angle = jnp.sqrt(jnp.where(small, 1, square))
    first = jnp.where(small, _sinc_series(square), jnp.sin(angle) / angle)
    half = jnp.where(small, _sinc_series(square / 4), jnp.sin(angle / 2) / (angle / 2))
    identity = jnp.eye(3, dtype=vector.dtype)
    cross = jnp.cross(identity, vector[:, None])
    return identity + first * cross + half**2 / 2 * _matmul(cross, cross)


def _sinc_series(square: Array) -> Array:
    return 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))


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
