"""The zone-plate experiment, shared by the tests and the manual's figure."""

import itertools

import numpy as np
from scipy import ndimage

from jaxonnx import spatial

SIZE = 512


def plate(x, y):
    """Rings whose frequency rises from 0 in the middle to half a cycle a pixel at the middle of each side."""
    middle = (SIZE - 1) / 2
    return 0.5 + 0.5 * np.cos(np.pi * ((x - middle) ** 2 + (y - middle) ** 2) / SIZE)


def centred(matrix, shape):
    """A homography that takes the middle of the output to the middle of the plate."""
    to_plate, from_output = np.eye(3), np.eye(3)
    to_plate[:2, 2], from_output[:2, 2] = (SIZE - 1) / 2, -(np.array(shape[::-1]) - 1) / 2
    return to_plate @ np.array(matrix) @ from_output, shape


WARPS = {
    "4x": centred([[4.1, 0, 0], [0, 4.1, 0], [0, 0, 1]], (120, 120)),
    "3x, turned": centred([[2.6, -1.5, 0], [1.5, 2.6, 0], [0, 0, 1]], (120, 120)),
    "8x by 1x": centred([[8.1, 0, 0], [0, 1, 0], [0, 0, 1]], (480, 60)),
    "8x by 1x, turned": centred([[5.7, -0.7, 0], [5.7, 0.7, 0], [0, 0, 1]], (240, 56)),
    "perspective": centred([[2.2, 0, 0], [0, 2.2, 0], [0, 0.0075, 1]], (120, 120)),
    "16x": centred([[16.3, 0, 0], [0, 16.3, 0], [0, 0, 1]], (30, 30)),
}


def compare(matrix, shape, samples=24):
    """Linear sampling, anti-aliased sampling, and SciPy's mean of `samples`**2 readings in each pixel."""
    image = plate(*np.indices((SIZE, SIZE))[::-1])
    rows, columns = np.indices(shape)
    reference = np.zeros(shape)
    for dx, dy in itertools.product((np.arange(samples) + 0.5) / samples - 0.5, repeat=2):
        x, y, depth = np.tensordot(matrix, [columns + dx, rows + dy, np.ones(shape)], 1)
        reference += ndimage.map_coordinates(image, [y / depth, x / depth], order=1, mode="reflect")
    grid = spatial.perspective_grid(matrix, shape=shape)
    linear, smooth = (
        np.asarray(spatial.sample(image[None, None], grid, padding_mode="reflection", antialias=on))[0, 0]
        for on in (False, True)
    )
    return linear, smooth, reference / samples**2


def error(result, reference):
    return np.sqrt(np.mean((result - reference) ** 2))
