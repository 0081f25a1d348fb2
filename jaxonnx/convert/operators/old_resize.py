"""Resize before it had a choice of coordinates."""

import numpy as np

from jaxonnx._core.checks import one_of
from jaxonnx._core.registry import plain, register
from jaxonnx._core.values import Array, Tensor
from jaxonnx.ops._resize import resize


@register("Resize", since=10, static=("scales",))
def resize_10(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Array:
    """The nearest pixel is the one after where an axis shrinks, and the one before where it grows."""
    one_of(mode, "mode", ("nearest", "linear"))
    passes = (
        {"ceil": np.minimum(scales, 1), "floor": np.maximum(scales, 1)}
        if mode == "nearest"
        else {"floor": scales}
    )
    for rounding, factors in passes.items():
        x = plain(resize)(
            x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
        )
    return x
