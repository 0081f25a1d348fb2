"""RoiAlign before it moved boxes by half a pixel."""

import functools

from jaxonnx._core.registry import plain, register
from jaxonnx.ops._regions import check_batch_indices, roi_align

register("RoiAlign", since=10, check=check_batch_indices)(
    functools.partial(plain(roi_align), coordinate_transformation_mode="output_half_pixel")
)
