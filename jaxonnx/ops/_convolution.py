"""Conv."""

from typing import Any

from jaxonnx._core import Array, ChannelsLast, Ints, Tensor, operator
from jaxonnx._kernels.convolution import add_bias, conv_channels_last, conv_window, convolve


def _with_channels_last(_: object, *inputs: Any, **attributes: Any) -> Array:
    return conv_channels_last(*inputs, **attributes)


@operator("Conv", channels_last=ChannelsLast(_with_channels_last, is_preferred=True), learned=("w", "b"))
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Ints | None = None,
) -> Array:
    """Correlate `x`, (N, C, *spatial), with the filters `w`, (M, C / group, *kernel), and add `b`, (M,)."""
    window = conv_window(x.shape, w.shape, strides, pads, dilations, group, auto_pad, kernel_shape)
    return add_bias(convolve(x, w, window, group), b)
