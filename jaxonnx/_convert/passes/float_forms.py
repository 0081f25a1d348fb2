"""Quantised operators on floats that hold the same whole numbers. They leave their results unrounded."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx import ops
from jaxonnx._convert.passes.rewriting import internal
from jaxonnx._core import Array, plain
from jaxonnx._kernels import centred, float_product, in_steps_of, product_scale, single, spread

internal("MatMulIntegerOnFloats")(float_product)


@internal("QuantizeLinearOnFloats")
def _quantize(x: Array, scale: Array, zero_point: Any = None, **attributes: Any) -> Array:
    step, zero = spread(
        scale, zero_point, x.shape, attributes.get("axis", 1), attributes.get("block_size", 0)
    )
    ratio = in_steps_of(x, lax.stop_gradient(step), attributes.get("precision") or np.float32)
    return ratio if zero is None else ratio + zero


@internal("DynamicQuantizeLinearOnFloats")
def _quantize_dynamically(x: Array) -> Array:
    return _quantize(x, *plain(ops.dynamic_quantize_linear)(x)[1:])


@internal("ConvIntegerOnFloats")
def _convolve(x: Array, w: Array, x_zero_point: Any = None, w_zero_point: Any = None, **window: Any) -> Array:
    x_zero = None if x_zero_point is None else single(x_zero_point, "x_zero_point")
    w_zero = None if w_zero_point is None else spread(w_zero_point, None, w.shape, 0, 0)[0]
    return plain(ops.conv)(centred(x, x_zero), centred(w, w_zero), **window)


@internal("QLinearConvOnFloats")
def _quantised_convolution(x: Array, *rest: Any, channels_last: int = 0, **window: Any) -> Array:
    x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = _padded(rest, 8)
    total = _convolve(jnp.moveaxis(x, -1, 1) if channels_last else x, w, x_zero, w_zero, **window)
    y = _biased(jnp.moveaxis(total, 1, -1), bias) * single(x_scale, "x_scale") * w_scale.astype(np.float32)
    return _quantize(y if channels_last else jnp.moveaxis(y, -1, 1), y_scale, y_zero)


@internal("QLinearMatMulOnFloats")
def _quantised_product(*inputs: Array) -> Array:
    return _quantised_gemm(*inputs[:6], None, *inputs[6:])


@internal("QGemmOnFloats")
def _quantised_gemm(*inputs: Any, alpha: float = 1.0, trans_a: int = 0, trans_b: int = 0) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = _padded(inputs, 9)
    a, b = a.T if trans_a else a, b.T if trans_b else b
    y = _biased(float_product(a, b, a_zero, b_zero), bias) * product_scale(a, alpha * a_scale, b, b_scale)
    return y if y_scale is None else _quantize(y, y_scale, y_zero)


def _padded(inputs: tuple[Any, ...], count: int) -> list[Any]:
    return [*inputs, *[None] * (count - len(inputs))]


def _biased(total: Array, bias: Array | None) -> Array:
    return total if bias is None else total + bias.astype(total.dtype)


# Weights that are packed in blocks come as real values, with their scales applied.


@internal("MatMulNBitsOnFloats")
def _product_with_blocks(a: Array, w: Array, *rest: Any, **_: Any) -> Array:
    """`rest` has the scales, zero points, groups and bias."""
    return _biased(plain(ops.matmul)(a.astype(w.dtype), w), rest[3] if len(rest) > 3 else None).astype(
        a.dtype
    )


@internal("GatherBlockQuantizedOnFloats")
def _rows_of_blocks(
    w: Array, indices: Array, scales: Array, *_: Any, gather_axis: int = 0, **__: Any
) -> Array:
    rows = jnp.take(w, indices, gather_axis, mode="fill", fill_value=0)
    return rows.astype(scales.dtype) if scales.dtype.itemsize > 1 else rows
