"""Warps beyond ONNX, on the same sampler as `ops.grid_sample`.

Positions are in pixels, with 0 at the first pixel's centre, and their last axis is ordered (x, y, z).
A grid or a flow says where each output pixel reads the input. `losses` has those for registration.
"""

from jaxonnx.spatial import losses as losses
from jaxonnx.spatial._boxes import crop_and_resize
from jaxonnx.spatial._fitting import fit_matrix
from jaxonnx.spatial._flows import compose, integrate_velocity, jacobian_determinant, resize_flow
from jaxonnx.spatial._grids import affine_grid, identity_grid, perspective_grid
from jaxonnx.spatial._inversion import invert_flow
from jaxonnx.spatial._matrices import affine_matrix, inside, to_normalized, to_pixels, transform_points
from jaxonnx.spatial._sampling import sample, warp
from jaxonnx.spatial._splatting import splat
from jaxonnx.spatial._splines import bspline_grid, bspline_points, thin_plate_grid, thin_plate_points

__all__ = [
    "affine_grid",
    "affine_matrix",
    "bspline_grid",
    "bspline_points",
    "compose",
    "crop_and_resize",
    "fit_matrix",
    "identity_grid",
    "inside",
    "integrate_velocity",
    "invert_flow",
    "jacobian_determinant",
    "perspective_grid",
    "resize_flow",
    "sample",
    "splat",
    "thin_plate_grid",
    "thin_plate_points",
    "to_normalized",
    "to_pixels",
    "transform_points",
    "warp",
]
