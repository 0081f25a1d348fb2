"""Linear quantisation: a real value is `(q - zero_point) * scale`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Ints, Tensor, divided, operator, plain, revision_of, working_type
from jaxonnx._kernels import centred, decode_blocks, in_steps_of, quantized_type, real_type, saturated, spread


@operator(
    "QuantizeLinear", since=23, differentiable=False, state=("y_scale", "y_zero_point"), rearranges=True
)
def quantize_linear(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
    precision: Any = 0,
    saturate: int = 1,
) -> Array:
    """`saturate(round(x / y_scale) + y_zero_point)`, with ties to even.

    The scale and zero point are scalars, or have one value for each index along `axis`, or for each
    block of `block_size` indices. The result has the zero point's type, or `output_dtype`, or uint8.
    The division runs in the type `precision`, by default the scale's.

    >>> quantize_linear(np.array([-1.0, 0.25, 900.0]), 0.5, np.int8(1)).tolist()
    [-1, 1, 127]
    """
    dtype = quantized_type(y_zero_point, output_dtype)
    scale, zero = spread(y_scale, y_zero_point, x.shape, axis, block_size)
    return saturated(lax.stop_gradient(in_steps_of(x, scale, precision)), zero, dtype, saturate)


@operator("DequantizeLinear", since=10, state=("x_scale", "x_zero_point"), rearranges=True)
def dequantize_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = 0,
) -> Array:
    """`(x - x_zero_point) * x_scale`, in the type `output_dtype`, by default the scale's.

    The scale and zero point are laid out as for `quantize_linear`.
    """
    dtype = real_type(output_dtype, x_scale, "output_dtype")
    scale, zero = spread(x_scale, x_zero_point, x.shape, axis, block_size)
    wide = working_type(dtype)
    return (centred(x, zero, wide) * scale.astype(wide)).astype(dtype)


@operator("DynamicQuantizeLinear", since=11, outputs=3, differentiable=False)
def dynamic_quantize_linear(x: Tensor) -> tuple[Array, Array, Array]:
    """Quantise to uint8 over the range of `x`, widened to hold 0. Returns `(y, scale, zero_point)`."""
    x = lax.stop_gradient(x).astype(np.float32)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = jnp.where(low == high, np.float32(1), divided(high - low, np.float32(255)))
    scale = jnp.where(
        jnp.isnan(x).any(), np.nan, scale
    )  # no code stands for NaN, and XLA's `max` may drop it
    zero = saturated(divided(-low, scale), None, np.uint8)
    return saturated(divided(x, scale), zero, np.uint8), scale, zero


@revision_of(quantize_linear, since=10)
def quantize_linear_10(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Array:
    """These revisions leave the precision of the division open, and ONNX Runtime uses float32."""
    layout = {"axis": axis, "block_size": block_size, "output_dtype": output_dtype, "saturate": saturate}
    return plain(quantize_linear)(x, y_scale, y_zero_point, precision=np.float32, **layout)


@operator("DequantizePacked", since=29, differentiable=False, state=("x",))
def dequantize_packed(x: Tensor, *, format: str, shape: Ints, output_dtype: Any = 1) -> Array:
    """Decode the bytes `x` of a tensor of `shape` in a GGUF block `format`, such as "gguf:q4_k".

    The IQ1, IQ2 and IQ3 formats take their codebooks from the onnx package.
    """
    return decode_blocks(x, format, shape, output_dtype)
