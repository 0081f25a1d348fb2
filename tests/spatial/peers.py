"""Inputs for the tables of docs/from-pytorch.md, and what PyTorch, kornia and VoxelMorph make of them.

With those installed, `python -m tests.spatial.peers` records their results for the tests.
"""

from pathlib import Path

import numpy as np

from tests.support import normal

RECORD = Path(__file__).with_suffix(".npz")
IMAGE, SQUARE, SIZE = normal(1, 2, 9, 12), normal(1, 1, 8, 8), (4, 5)
GRID = normal(1, 4, 5, 2) * 1.5
MATRIX = np.float32([[[0.7, 0.1, -1], [-0.2, 0.6, 0.5], [0.01, -0.02, 1]]])
SOURCE = np.float32([[[1, 1], [6, 0.5], [6.5, 6], [0, 7], [3, 4], [2, 5.5]]])
TARGET, WEIGHTS = SOURCE + normal(1, 6, 2) / 3, np.float32([[1, 2, 1, 0.5, 1, 0]])
MATCHES = np.where(
    WEIGHTS[..., None], SOURCE / (1 + SOURCE[..., :1] / 20) + 1, 0
)  # a homography and an outlier
SHIFT, CENTER, SCALE, DEGREES = np.float32([[1, -2]]), np.float32([[4, 3]]), np.float32([[1.2, 0.8]]), 25.0
LOW, HIGH = np.float32([2, 1]), np.float32([9, 6.5])
FIELD, SECOND_FIELD = normal(2, 1, 2, 9, 12)  # VoxelMorph's layout


def from_pytorch(torch):
    image, functional = torch.tensor(IMAGE), torch.nn.functional
    return {
        f"reflection {aligned}": functional.grid_sample(
            image, torch.tensor(GRID), "bilinear", "reflection", aligned
        )
        for aligned in (False, True)
    } | {
        f"antialias {mode}": functional.interpolate(image, SIZE, mode=f"bi{mode}", antialias=True)
        for mode in ("linear", "cubic")
    }


def from_kornia(torch):
    from kornia import geometry

    image, square, matrix, a, b, weights = map(torch.tensor, (IMAGE, SQUARE, MATRIX, SOURCE, TARGET, WEIGHTS))
    shift, center, scale, degrees = map(torch.tensor, (SHIFT, CENTER, SCALE, [DEGREES]))
    corners = torch.tensor(np.array([[LOW, [HIGH[0], LOW[1]], HIGH, [LOW[0], HIGH[1]]]]))
    matches = torch.tensor(MATCHES)
    unit_a, unit_b = (geometry.normalize_pixel_coordinates(points, 8, 8) for points in (a, b))
    spline = geometry.get_tps_transform(unit_a, unit_b)
    return {
        "warp_perspective": geometry.warp_perspective(image, matrix, SIZE),
        "warp_affine": geometry.warp_affine(image, matrix[:, :2], SIZE),
        "get_affine_matrix2d": geometry.get_affine_matrix2d(shift, center, scale, degrees),
        "get_rotation_matrix2d": geometry.get_rotation_matrix2d(center, degrees, scale),
        "get_perspective_transform": geometry.get_perspective_transform(a[:, :4], b[:, :4]),
        "find_homography_dlt": geometry.find_homography_dlt(a, matches, weights, solver="svd"),
        "transform_points": geometry.transform_points(matrix, a),
        "normalize_pixel_coordinates": geometry.normalize_pixel_coordinates(a, 9, 12),
        "crop_and_resize": geometry.crop_and_resize(image, corners, SIZE),
        "warp_image_tps": geometry.warp_image_tps(square, unit_a, *spline, align_corners=True),
        "warp_points_tps": geometry.warp_points_tps(torch.tensor(GRID[:, 0]), unit_a, *spline),
    }


def from_voxelmorph(torch):
    import neurite
    import voxelmorph

    image, first, second = map(torch.tensor, (IMAGE, FIELD, SECOND_FIELD))
    modules, losses = voxelmorph.nn.modules, neurite.nn.functional
    return {
        "SpatialTransformer": modules.SpatialTransformer()(image, first),
        "IntegrateVelocityField": modules.IntegrateVelocityField(steps=3)(first),
        "ResizeDisplacementField": modules.ResizeDisplacementField(2, align_corners=False)(first),
        "compose": voxelmorph.nn.functional.compose([first, second]),
        "jacobian_determinant": voxelmorph.py.utils.jacobian_determinant(np.moveaxis(FIELD[0], 0, -1)),
        "ncc": losses.ncc(image, image + first, 5),
        "spatial_gradient": losses.spatial_gradient(first),
        "dice": losses.dice((image > 0).float(), (image + first > 0).float()),
    }


if __name__ == "__main__":
    import torch

    results = from_pytorch(torch) | from_kornia(torch) | from_voxelmorph(torch)
    np.savez_compressed(RECORD, **{name: np.asarray(y).astype(np.float32) for name, y in results.items()})
