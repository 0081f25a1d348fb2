"""Linear quantisation, in which a real value is `(q - zero_point) * scale`, and GGUF's block formats."""

from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    ElementType,
    Ints,
    Tensor,
    divided,
    one_of,
    operator,
    plain,
    revision_of,
    working_type,
)
from jaxonnx._kernels import centred, decode_blocks, in_steps_of, quantized_type, real_type, saturated, spread

_Linear = Literal["gguf:q1_0", "gguf:q2_0", "gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1"]
_KQuants = Literal["gguf:q2_k", "gguf:q3_k", "gguf:q4_k", "gguf:q5_k", "gguf:q6_k", "gguf:q8_k"]
_IQuants12 = Literal["gguf:iq1_s", "gguf:iq1_m", "gguf:iq2_xxs", "gguf:iq2_xs", "gguf:iq2_s"]
_IQuants34 = Literal["gguf:iq3_xxs", "gguf:iq3_s", "gguf:iq4_nl", "gguf:iq4_xs"]
_Others = Literal["gguf:q8_0", "gguf:q8_1", "gguf:tq1_0", "gguf:tq2_0", "gguf:mxfp4", "gguf:nvfp4"]
BlockFormat = Literal[_Linear, _KQuants, _IQuants12, _IQuants34, _Others]


@operator(
    "QuantizeLinear", since=23, differentiable=False, state=("y_scale", "y_zero_point"), rearranges=True
)
def quantize_linear(
    x: Tensor,
    y_scale: ArrayLike,
    y_zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: ElementType = 0,
    precision: ElementType = 0,
    saturate: int = 1,
) -> Array:
    """`saturate(round(x / y_scale) + y_zero_point)`, with ties to even.

    The scale and zero point are scalars, or have one value for each index along `axis`, or for each
    block of `block_size` indices. The result has the zero point's type, or `output_dtype`, or uint8.
    The division runs in the type `precision`, by default the scale's. The shape stays that of `x`.

    >>> quantize_linear(np.array([-1.0, 0.25, 900.0]), 0.5, np.int8(1)).tolist()
    [-1, 1, 127]
    """
    dtype = quantized_type(y_zero_point, output_dtype)
    scale, zero = spread(y_scale, y_zero_point, x.shape, axis, block_size)
    return saturated(lax.stop_gradient(in_steps_of(x, scale, precision)), zero, dtype, saturate)


@revision_of(quantize_linear, since=10)
def quantize_linear_in_float32(
    x: Tensor,
    y_scale: ArrayLike,
    y_zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Array:
    """These revisions leave the precision of the division open, and ONNX Runtime uses float32."""
    layout = {"axis": axis, "block_size": block_size, "output_dtype": output_dtype, "saturate": saturate}
    return plain(quantize_linear)(x, y_scale, y_zero_point, precision=np.float32, **layout)


@operator("DequantizeLinear", since=10, state=("x_scale", "x_zero_point"), rearranges=True)
def dequantize_linear(
    x: Tensor,
    x_scale: ArrayLike,
    x_zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: ElementType = 0,
) -> Array:
    """`(x - x_zero_point) * x_scale`, in the type `output_dtype`, by default the scale's.

    The scale and zero point are laid out as for `quantize_linear`. The result has the shape of `x`.

    >>> dequantize_linear(np.array([0, 5], np.uint8), 0.5, np.uint8(2)).tolist()
    [-1.0, 1.5]
    """
    dtype = real_type(output_dtype, x_scale, "output_dtype")
    scale, zero = spread(x_scale, x_zero_point, x.shape, axis, block_size)
    wide = working_type(dtype)
    return (centred(x, zero, wide) * scale.astype(wide)).astype(dtype)


@operator("DynamicQuantizeLinear", since=11, outputs=3, differentiable=False)
def dynamic_quantize_linear(x: Tensor) -> tuple[Array, Array, Array]:
    """Quantise to uint8 over the range of `x`, widened to hold 0. Returns `(y, scale, zero_point)`.

    For the range `[low, high]`, `scale` is `(high - low) / 255` and `zero_point` is `round(-low / scale)`.
    Both are scalars, and `y` has the shape of `x`.

    >>> [y.tolist() for y in dynamic_quantize_linear(np.array([-10.0, 500.0]))]
    [[0, 255], 2.0, 5]
    """
    x = lax.stop_gradient(x).astype(np.float32)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = jnp.where(low == high, np.float32(1), divided(high - low, np.float32(255)))
    # No quantised value stands for NaN, and XLA's `max` may drop it.
    scale = jnp.where(jnp.isnan(x).any(), np.nan, scale)
    zero = saturated(divided(-low, scale), None, np.uint8)
    return saturated(divided(x, scale), zero, np.uint8), scale, zero


@operator("DequantizePacked", since=29, differentiable=False, state=("x",))
def dequantize_packed(x: Tensor, *, format: BlockFormat, shape: Ints, output_dtype: ElementType = 1) -> Array:
    """Decode the bytes `x` of a tensor of `shape` in a GGUF block `format`, such as "gguf:q4_k".

    The IQ1, IQ2 and IQ3 formats take their codebooks from the onnx package. `x` is uint8, and the result
    has the type `output_dtype`, by default float32.

    >>> block = np.frombuffer(np.float16(0.5).tobytes() + bytes([1, 2] * 16), np.uint8)  # a scale, 32 values
    >>> dequantize_packed(block, format="gguf:q8_0", shape=[32])[:3].tolist()
    [0.5, 1.0, 0.5]
    """
    one_of(format, "format", get_args(BlockFormat))
    return decode_blocks(x, format, shape, output_dtype)
