"""Matrices as values. Each is (N, rank + 1, rank + 1), and multiplies a position (x, y, z, 1)."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import Array, Ints, compiled, divided, flag, require, working_type
from jaxonnx.spatial._coordinates import (
    Numbers,
    as_coordinates,
    common_batch,
    exact_matmul,
    extents,
    grid_shape,
    over_points,
    pixel_sizes,
    with_exact_quarter_turns,
)
from jaxonnx.spatial._mistakes import refusing_bad_spacing


@refusing_bad_spacing
@compiled
def affine_matrix(
    rotation: Numbers | None = None,
    scale: Numbers = 1.0,
    shear: Numbers | None = None,
    translation: Numbers = 0.0,
    center: Numbers | None = None,
    spacing: Numbers | None = None,
    input_spacing: Numbers | None = None,
    *,
    shape: Ints,
    input_shape: Ints | None = None,
) -> Array:
    """The matrix of `affine_grid`, from output pixels to input pixels.

    If the sizes differ, the output's middle is first laid on the input's, so the default is a centre crop.

    Args:
        rotation, scale, shear, translation, center, spacing, input_spacing: As for `affine_grid`.
        shape: The output's (H, W) or (D, H, W). Static.
        input_shape: The input's; by default `shape`. Static.

    Returns:
        (N, rank + 1, rank + 1), as `perspective_grid` and `transform_points` take it.

    >>> affine_matrix(scale=2.0, shape=(4, 4), input_shape=(8, 8)).tolist()  # the whole input, at half size
    [[[2.0, 0.0, 0.5], [0.0, 2.0, 0.5], [0.0, 0.0, 1.0]]]
    """
    parts = affine_parts(
        rotation, scale, shear, translation, center, spacing, input_spacing, shape, input_shape
    )
    shift = parts.moved_center + times_each(parts.linear, parts.first_pixel)
    return homogeneous(parts.linear * parts.step[:, None], shift)


@compiled
def transform_points(matrix: Numbers, points: Numbers) -> Array:
    """`matrix @ (x, y, z, 1)` for each point, over its last entry.

    The matrix that warps an image maps output to input. Its inverse moves landmarks along with the picture.

    Args:
        matrix: (N, rank + 1, rank + 1). It may lack the batch axis, or, if it is affine, its last row.
        points: (N, ..., rank). A batch of 1, here or in `matrix`, serves every item of the other.

    Returns:
        (N, ..., rank).

    >>> transform_points([[0.0, -1, 5], [1, 0, 0], [0, 0, 1]], [[[1.0, 2], [3, 4]]]).tolist()
    [[[3.0, 1.0], [1.0, 3.0]]]
    """
    matrix, points = as_coordinates(matrix, points)
    require(points.ndim >= 2, f"points of shape {points.shape}", "(N, ..., rank)")
    return moved_by(matrix, points)


@compiled
def to_normalized(points: Numbers, *, shape: Ints, align_corners: bool = False) -> Array:
    """Positions in pixels as `ops.grid_sample` takes them, from -1 to 1.

    Args:
        points: (..., rank), ordered (x, y, z).
        shape: The image's (H, W) or (D, H, W). Static.
        align_corners: -1 and 1 are the outer pixels' centres, not their edges. Static.

    >>> to_normalized([[-0.5, 0.5], [3.5, 1.0]], shape=(2, 4)).tolist()
    [[-1.0, 0.0], [1.0, 0.5]]
    """
    points, middle, half = _with_middle_and_half_width(points, shape, align_corners)
    return (points - middle) / jnp.where(half == 0, 1, half)


@compiled
def to_pixels(points: Numbers, *, shape: Ints, align_corners: bool = False) -> Array:
    """The inverse of `to_normalized`, with the same arguments: (..., rank) from -1 to 1, in pixels.

    >>> to_pixels([[-1.0, 1.0]], shape=(2, 4), align_corners=True).tolist()
    [[0.0, 1.0]]
    """
    points, middle, half = _with_middle_and_half_width(points, shape, align_corners)
    return points * half + middle


@compiled
def inside(points: Numbers, *, shape: Ints) -> Array:
    """Whether each point lies within the outer pixels' centres, where linear sampling reads no padding.

    Args:
        points: (N, ..., rank), ordered (x, y, z). NaN is not inside.
        shape: The image's (H, W) or (D, H, W). Static.

    Returns:
        (N, ...) booleans. For a grid, that is a `mask` for the losses.

    >>> inside([[[3.0, 1.0], [3.1, 0.0], [0.0, -0.1]]], shape=(2, 4)).tolist()
    [[True, False, False]]
    """
    points, middle, _ = _with_middle_and_half_width(points, shape, True)
    return ((points >= 0) & (points <= 2 * middle)).all(axis=-1)


def _with_middle_and_half_width(points: Numbers, shape: Ints, align_corners: bool) -> tuple[Array, ...]:
    (points,), sizes = as_coordinates(points), grid_shape(shape)
    fits = points.shape[-1:] == (len(sizes),)
    require(fits, f"points of shape {points.shape}", f"(..., {len(sizes)}) for shape={sizes}")
    lengths = jnp.expand_dims(extents(sizes, points.dtype), range(points.ndim - 1))
    return points, (lengths - 1) / 2, (lengths - int(flag(align_corners, "align_corners"))) / 2


def homogeneous(linear: Array, shift: Array) -> Array:
    """The matrices of `linear @ p + shift`, from (N, rank, rank) and (N, rank)."""
    batch, rank = common_batch(linear=linear, shift=shift), shift.shape[1]
    blocks = [jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in (linear, shift[..., None])]
    last = jnp.broadcast_to(np.eye(rank + 1, dtype=linear.dtype)[rank:], (batch, 1, rank + 1))
    return jnp.concatenate([jnp.concatenate(blocks, axis=2), last], axis=1)


def moved_by(matrix: Array, points: Array) -> Array:
    """`transform_points`, for arrays of one float type."""
    rank = points.shape[-1]
    fits = matrix.ndim in (2, 3) and matrix.shape[-2:] in ((rank + 1, rank + 1), (rank, rank + 1))
    require(fits, f"matrix of shape {matrix.shape}", f"(N, {rank + 1} or {rank}, {rank + 1}) in {rank}-D")
    matrix = matrix if matrix.ndim == 3 else matrix[None]
    common_batch(matrix=matrix, points=points)
    mapped = times_each(matrix[..., :rank], points) + over_points(matrix[..., rank], points.ndim - 2)
    if matrix.shape[1] == rank:
        return mapped
    # A point on the horizon goes far away instead of to infinity, which has no gradient.
    depth = mapped[..., rank:]
    return mapped[..., :rank] / jnp.where(depth == 0, 1e-7, depth)


class AffineParts(NamedTuple):
    """The map `p -> moved_center + linear @ (first_pixel + step * p)`. Each has a batch axis."""

    linear: Array
    moved_center: Array
    first_pixel: Array  # where the output's first pixel lies before the motion, seen from the centre
    step: Array  # an output pixel's size


def affine_parts(
    rotation: Numbers | None,
    scale: Numbers,
    shear: Numbers | None,
    translation: Numbers,
    center: Numbers | None,
    spacing: Numbers | None,
    input_spacing: Numbers | None,
    shape: Ints,
    input_shape: Ints | None,
) -> AffineParts:
    """What `affine_grid` and `affine_matrix` share, from their arguments."""
    sizes = grid_shape(shape)
    source = sizes if input_shape is None else grid_shape(input_shape)
    require(len(source) == len(sizes), f"shape={sizes} and input_shape={source}", "equal ranks")
    linear, center, translation = _motion(rotation, scale, shear, translation, center, source)
    step = jnp.ones((1, len(sizes)), linear.dtype)
    if spacing is not None or input_spacing is not None:
        new = pixel_sizes(spacing, "spacing", len(sizes), linear.dtype)
        old = (
            new
            if input_spacing is None
            else pixel_sizes(input_spacing, "input_spacing", len(sizes), new.dtype)
        )
        common_batch(rotation=linear, center=center, translation=translation, spacing=new, input_spacing=old)
        linear *= divided(old[:, None], old[:, :, None])
        translation, step = divided(translation, old), divided(new, old)
    middle, input_middle = ((extents(n, linear.dtype)[None] - 1) / 2 for n in (sizes, source))
    return AffineParts(linear, center + translation, input_middle - step * middle - center, step)


def _motion(
    rotation: Numbers | None,
    scale: Numbers,
    shear: Numbers | None,
    translation: Numbers,
    center: Numbers | None,
    sizes: tuple[int, ...],
) -> tuple[Array, Array, Array]:
    """`Rotation @ Shear @ Scale`, the centre and the translation, each with a batch axis."""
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
    return exact_matmul(turn, slant) * scale[:, None], center, translation


def _batched(value: Array, name: str, item: tuple[int, ...], *, spreads: bool = False) -> Array:
    """`value` as (N or 1, *item). If it `spreads`, one number serves every axis."""
    fits = item in (value.shape, value.shape[1:]) or (spreads and value.shape in ((), (*value.shape[:1], 1)))
    expected = f"({item[0]},) or (N, {item[0]})" if item else "() or (N,)"
    if spreads:
        expected += ", or a number. A flat list runs over the axes; one number for each item is (N, 1)"
    require(fits, f"{name} of shape {value.shape}", expected)
    return jnp.broadcast_to(value, (value.shape[0] if value.ndim > len(item) else 1, *item))


def times_each(matrix: Array, grid: Array) -> Array:
    """Apply (N, rows, rank) to each point. Unlike a matmul, this fuses with what reads it."""
    terms = [
        over_points(matrix[..., axis], grid.ndim - 2) * grid[..., axis, None]
        for axis in range(grid.shape[-1])
    ]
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
    return identity + first * cross + half**2 / 2 * exact_matmul(cross, cross)


def _sinc_series(square: Array) -> Array:
    return 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
