"""Conv."""

from typing import Any

from jaxonnx._core import Array, ChannelsLast, Ints, Tensor, operator
from jaxonnx._kernels import WIDENED_WEIGHTS, AutoPad
from jaxonnx._kernels.convolution import add_bias, conv_channels_last, conv_window, convolve


def _with_channels_last(_: object, *inputs: Any, **attributes: Any) -> Array:
    return conv_channels_last(*inputs, **attributes)


@operator(
    "Conv",
    channels_last=ChannelsLast(_with_channels_last, is_preferred=True),
    learned=("w", "b"),
    preparation=WIDENED_WEIGHTS,
)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: AutoPad = "NOTSET",
    kernel_shape: Ints | None = None,
) -> Array:
    """Slide the filters `w` over `x`, without mirroring them, and add `b`.

    `y[n, m, i] = b[m] + sum(w[m, c, k] * padded[n, c, i * stride + k * dilation])`, over the taps `k` and
    the channels `c` of the filter's group. Gradients reach `x`, `w` and `b`. The keywords are static.

    Args:
        x: (N, C, *spatial), with any number of spatial axes.
        w: (M, C / group, *kernel).
        b: (M,), or None.
        strides: The step between windows on each spatial axis; 1 by default.
        pads: Zeros before each spatial axis, and then after each: (top, left, bottom, right) for an image.
        dilations: The step between a filter's taps on each spatial axis; 1 by default.
        group: The channels and the filters are split into this many independent convolutions.
            With `group=C` each channel is filtered by itself.
        auto_pad: "NOTSET" uses `pads`, and "VALID" none. "SAME_UPPER" and "SAME_LOWER" pad for an output of
            `ceil(size / stride)`, with an odd zero at the end or at the start.
        kernel_shape: If given, it must be that of `w`.

    Returns:
        (N, M, *output), in the type of `x`. Each axis has
        `(size + before + after - (kernel - 1) * dilation - 1) // stride + 1` positions.

    >>> conv(np.array([[[1.0, 2.0, 4.0]]]), np.array([[[-1.0, 1.0]]]), pads=[1, 0]).tolist()
    [[[1.0, 1.0, 2.0]]]
    """
    window = conv_window(x.shape, w.shape, strides, pads, dilations, group, auto_pad, kernel_shape)
    return add_bias(convolve(x, w, window, group), b)
