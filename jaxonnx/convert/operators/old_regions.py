"""RoiAlign before it moved boxes by half a pixel."""

import functools

from jaxonnx.ops._regions import check_batch_indices, roi_align
from jaxonnx.ops._registry import plain, register

register("RoiAlign", since=10, check=check_batch_indices)(
    functools.partial(plain(roi_align), coordinate_transformation_mode="output_half_pixel")
)
