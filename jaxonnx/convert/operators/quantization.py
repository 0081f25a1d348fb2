"""QuantizeLinear's old revisions, and the GGUF formats whose codebooks the onnx package holds."""

import functools
from typing import Any

import numpy as np

from jaxonnx._core.errors import UnsupportedError
from jaxonnx._core.registry import plain, register
from jaxonnx._core.values import Array, Ints, Tensor
from jaxonnx._kernels.gguf import decode_blocks
from jaxonnx.ops._quantization import quantize_linear


@register("QuantizeLinear", since=10, differentiable=False)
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


@register("DequantizePacked", since=29, differentiable=False)
def dequantize_packed(x: Tensor, *, format: str, shape: Ints, output_dtype: Any = 1) -> Array:
    return decode_blocks(x, format, shape, output_dtype, _codebook)


@functools.cache
def _codebook(name: str) -> np.ndarray:
    try:
        from onnx.reference.ops._gguf_codebooks import CODEBOOKS
    except ImportError as error:
        raise UnsupportedError(
            "this release of onnx does not keep the GGUF codebooks where 1.24 does"
        ) from error
    width, levels, bits, digits = CODEBOOKS[name]
    stream = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8), bitorder="little")
    return np.take(levels, stream.reshape(-1, width, bits) @ 2 ** np.arange(bits))
