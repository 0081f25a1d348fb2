"""Warps beyond ONNX, on the same sampler as `ops.grid_sample`.

Positions are in pixels, with 0 at the first pixel's centre, and their last axis is ordered (x, y, z).
A grid or a flow says where each output pixel reads the input.
"""

from jaxonnx.spatial._flows import compose, integrate_velocity, jacobian_determinant
from jaxonnx.spatial._grids import affine_grid, bspline_grid, identity_grid, perspective_grid, thin_plate_grid
from jaxonnx.spatial._sampling import sample, warp

__all__ = [
    "affine_grid",
    "bspline_grid",
    "compose",
    "identity_grid",
    "integrate_velocity",
    "jacobian_determinant",
    "perspective_grid",
    "sample",
    "thin_plate_grid",
    "warp",
]
