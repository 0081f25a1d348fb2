"""What a convolution is. The channels of `x`, and of the result, lie on `channel_axis`: 1 or the last."""

from jax import lax

from jaxonnx._core import Array, Ints, Tensor, ints, is_symbolic, require, require_rank, widened
from jaxonnx._kernels import Window, sliding_window


def convolve_plainly(x: Array, w: Array, window: Window, group: int, channel_axis: int) -> Array:
    """XLA's own convolution, with filters of (M, C / group, *kernel)."""
    image = (0, channel_axis, *(axis for axis in range(1, x.ndim) if axis != channel_axis))
    axes = lax.ConvDimensionNumbers(image, tuple(range(w.ndim)), image)
    pads = window.pads
    if is_symbolic(window.size):  # JAX takes no symbolic padding, which a remainder would give the gradient
        x, pads = window.pad_exactly(x, image[2]), ((0, 0),) * window.rank
    y = lax.conv_general_dilated(x, w, window.strides, pads, None, window.dilations, axes, group)
    return y[(*[slice(None)] * image[2], *map(slice, window.output))]


def add_bias(y: Array, b: Tensor | None, channel_axis: int = 1) -> Array:
    """Add one value to each channel of `y`."""
    if b is None:
        return y
    require_rank(b, "the bias", 1)
    count = y.shape[channel_axis]
    require(len(b) == count, f"a bias of length {len(b)}", f"{count}, one for each filter")
    wide = widened(y)  # the bias's cotangent is a long sum
    return (wide + lax.broadcast_in_dim(b.astype(wide.dtype), y.shape, [channel_axis])).astype(y.dtype)


def conv_window(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Ints | None = None,
) -> Window:
    """Check that an image, filters and attributes fit together."""
    require(len(x_shape) >= 3, f"x of shape {x_shape}", "rank 3 or more")
    require(len(w_shape) == len(x_shape), f"filters of shape {w_shape}", f"rank {len(x_shape)}, like x")
    require(group >= 1 and w_shape[0] % group == 0, f"group={group}", f"a divisor of {w_shape[0]} filters")
    require(x_shape[1] == w_shape[1] * group, f"{x_shape[1]} input channels", f"{w_shape[1] * group}")
    if kernel_shape is not None:
        given = ints(kernel_shape, "kernel_shape")
        require(given == w_shape[2:], f"kernel_shape={list(given)}", f"the filters' {list(w_shape[2:])}")
    return sliding_window(x_shape[2:], w_shape[2:], strides, pads, dilations, auto_pad)
