"""The grids of matrices. A grid holds the input position that `sample` reads for each output pixel."""

import numpy as np

from jaxonnx._core import Array, Ints, compiled
from jaxonnx.spatial._coordinates import Numbers, as_coordinates, grid_shape, over_points, pixel_centres
from jaxonnx.spatial._matrices import affine_parts, moved_by, times_each
from jaxonnx.spatial._mistakes import refusing_bad_spacing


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


@refusing_bad_spacing
@compiled
def affine_grid(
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
        translation: Like `scale`. In pixels, or in the units of the spacing if one is given.
        center: The position that stays in place, in input pixels; by default the input's middle.
        spacing: The size of an output pixel along each axis, such as in millimetres: a number, (rank,) or
            (N, rank), in array order like `shape`. The motion then happens in those units, so a rotation is
            rigid even if the pixels are not square. By default 1.
        input_spacing: The same for the input; by default `spacing`.
        shape: The output's (H, W) or (D, H, W). Static.
        input_shape: The input's; by default `shape`. The output's middle is first laid on its middle. Static.

    Returns:
        (N, *shape, rank).

    >>> affine_grid(scale=2.0, translation=[0.0, 3.0], shape=(1, 2)).tolist()
    [[[[-0.5, 3.0], [1.5, 3.0]]]]
    """
    parts = affine_parts(
        rotation, scale, shear, translation, center, spacing, input_spacing, shape, input_shape
    )
    pixels = pixel_centres(grid_shape(shape), parts.linear.dtype)
    moved_center, first_pixel, step = (over_points(vector, pixels.shape[-1]) for vector in parts[1:])
    return times_each(parts.linear, first_pixel + step * pixels) + moved_center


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
