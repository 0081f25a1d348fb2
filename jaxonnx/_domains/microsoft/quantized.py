"""The quantised com.microsoft operators that ONNX Runtime's quantisers and optimizer write.

Under `dequantize=True`, products with float results get quantised values as floats, which pass gradients.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    Ints,
    Preparation,
    UnsupportedError,
    axis_of,
    divided,
    flag,
    is_float,
    one_of,
    plain,
    register,
    require,
    require_integers,
    require_rank,
    revision_of,
    widened,
    with_attributes_of,
    working_type,
)
from jaxonnx._kernels import (
    AutoPad,
    RecurrenceOptions,
    bit_fields,
    centred,
    check_sequence_lengths,
    float_product,
    product_scale,
    requantized,
    run_lstm,
    saturated,
    single,
    straight_through,
)
from jaxonnx.ops import (
    average_pool,
    dequantize_linear,
    dynamic_quantize_linear,
    global_average_pool,
    lstm,
    matmul_integer,
    max_pool,
    qlinear_conv,
    quantize_linear,
)

MICROSOFT = "com.microsoft"
STEPPED: dict[str, Any] = {"domain": MICROSOFT, "differentiable": False}

revision_of(dequantize_linear, domain=MICROSOFT, rearranges=False)(plain(dequantize_linear))


@register("QuantizeLinear", state=("y_scale", "y_zero_point"), **STEPPED)
def quantize(x: Array, y_scale: Array, y_zero_point: Array | None = None, *, axis: int = 1) -> Array:
    return plain(quantize_linear)(x, y_scale, y_zero_point, axis=axis, precision=np.float32)


def _unpacked(
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # a lower bound on precision, which full precision always meets
    weight_prepacked: int = 0,
) -> Array | None:
    """MatMulNBits' weights as floats of (n, k). None stands for a projection that is left out."""
    one_of(bits, "bits", (2, 4, 8))
    if weight_prepacked:
        raise UnsupportedError("found weights in a CUDA kernel's own layout; export with weight_prepacked=0")
    require(block_size > 0 and block_size % 8 == 0, f"block_size={block_size}", "a multiple of 8")
    if not b.size:
        return None
    blocks, wide = -(-k // block_size), working_type(scales.dtype)
    require(b.dtype == np.uint8, f"b of type {b.dtype}", "uint8")
    quantised = bit_fields(_shaped(b, (n, blocks, block_size * bits // 8), "b"), bits).astype(wide)
    steps = _shaped(scales, (n, blocks), "scales").astype(wide)
    if zero_points is None:
        zeros = jnp.full((n, blocks), 2 ** (bits - 1), wide)
    elif zero_points.dtype == np.uint8:
        packed = _shaped(zero_points, (n, -(-blocks * bits // 8)), "zero_points")
        zeros = bit_fields(packed, bits)[:, :blocks].astype(wide)
    else:
        zeros = _shaped(zero_points, (n, blocks), "zero_points").astype(wide)
    if g_idx is None:
        return ((quantised - zeros[..., None]) * steps[..., None]).reshape(n, -1)[:, :k]
    return (quantised.reshape(n, -1)[:, :k] - jnp.take(zeros, g_idx[:k], 1)) * jnp.take(steps, g_idx[:k], 1)


def _times_unpacked(
    _: object, a: Array, weights: Array | None, *rest: Any, k: int, n: int, **__: Any
) -> Array:
    require(a.shape[-1:] == (k,), f"a of shape {a.shape}", f"a last size of K={k}")
    wide, bias = working_type(a.dtype), rest[3] if len(rest) > 3 else None
    if weights is None:
        return _biased(jnp.zeros((*a.shape[:-1], n), wide), bias).astype(a.dtype)
    return _biased(jnp.inner(a.astype(wide), weights.astype(wide)), bias).astype(a.dtype)


@register(
    "MatMulNBits",
    domain=MICROSOFT,
    state=("b", "scales", "zero_points", "g_idx"),
    preparation=Preparation((1, 2, 3, 4), _unpacked, _times_unpacked),
)
@with_attributes_of(_unpacked)
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    **layout: Any,
) -> Array:
    """`a @ w + bias`, where each of the `n` columns of `w` is packed in blocks along its `k` rows."""
    packed = scales, zero_points, g_idx
    return _times_unpacked(None, a, _unpacked(b, *packed, **layout), *packed, bias, **layout)


@register("GatherBlockQuantized", domain=MICROSOFT, block_scales=("scales",))
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Gather, and dequantise only what was gathered. An index out of range gives zeros."""
    require_integers(indices)
    require_rank(scales, "scales", data.ndim)
    axis, blocked = (
        axis_of(gather_axis, data.ndim, "gather_axis"),
        axis_of(quantize_axis, data.ndim, "quantize_axis"),
    )
    size, flat = data.shape[axis], indices.ravel()
    inside = (flat >= -size) & (flat < size)
    flat = jnp.where(flat < 0, flat + size, flat)
    quantised, zeros = jnp.take(data, flat, axis, mode="clip"), None
    places = flat // (block_size or size) if axis == blocked else flat
    steps = jnp.take(widened(scales), places, axis, mode="clip")
    if zero_points is not None:
        zeros = jnp.take(zero_points, places, axis, mode="clip")
    if data.dtype == np.uint8:
        one_of(bits, "bits", (2, 4, 8))
        require(bits == 8 or axis < data.ndim - 1, f"gather_axis={gather_axis}", "an axis that is not packed")
        quantised = bit_fields(quantised, bits)
        default = jnp.full(steps.shape, 2 ** (bits - 1), np.uint8)
        zeros = default if zeros is None else bit_fields(zeros, bits)[..., : steps.shape[-1]]
    block = 1 if axis == blocked else block_size or quantised.shape[blocked]
    blocks = (*quantised.shape[:blocked], steps.shape[blocked], *quantised.shape[blocked + 1 :])
    values = plain(dequantize_linear)(
        quantised, jnp.broadcast_to(steps, blocks), zeros, axis=blocked, block_size=block
    )
    values = jnp.where(inside.reshape(flat.shape[0], *[1] * (data.ndim - 1 - axis)), values, 0)
    values = values.astype(scales.dtype) if scales.dtype.itemsize > 1 else values
    return values.reshape(values.shape[:axis] + indices.shape + values.shape[axis + 1 :])


@register("MatMulIntegerToFloat", domain=MICROSOFT, state=range(6))
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    wide = working_type(b_scale.dtype)
    product = float_product if is_float(b.dtype) else plain(matmul_integer)
    total = product(a, b, a_zero_point, b_zero_point).astype(wide)
    # The scales come from a fused Mul, in either order, so they broadcast against the result.
    scale = jnp.broadcast_to(a_scale.astype(wide) * b_scale.astype(wide), total.shape)
    return _biased(total * scale, bias).astype(b_scale.dtype)


@register("DynamicQuantizeMatMul", domain=MICROSOFT, state=("b", "b_scale", "b_zero_point"))
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero_point: Array | None = None, bias: Array | None = None
) -> Array:
    quantised, a_scale, a_zero_point = plain(dynamic_quantize_linear)(a)
    quantised = straight_through(quantised, a, a_scale) if is_float(b.dtype) else quantised
    return matmul_integer_to_float(quantised, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@register(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    outputs=3,
    check=check_sequence_lengths,
    state=("w", "r", 8, 9, 10, 11),
    fixed=("initial_h", "initial_c"),
    learned=("b", "p"),
)
@with_attributes_of(lstm)
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    *ranges: Array,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """An LSTM with transposed 8-bit weights, which rounds `x` and each `h` to 8 bits before their products.

    `ranges` are the scale and zero point of `w`, and then of `r`: one for each direction, or for each column.
    """
    complete = len(ranges) == 4 and all(value is not None for value in ranges)
    require(complete, "a missing input", "a scale and a zero point for both w and r")
    dtype, wide = ranges[0].dtype, working_type(ranges[0].dtype)

    def weights(quantised: Array, scale: Array, zero_point: Array) -> Array:
        require_rank(quantised, "weights", 3)
        scale, zero_point = (value.reshape(len(quantised), 1, -1) for value in (scale, zero_point))
        return (centred(quantised, zero_point, wide) * scale.astype(wide)).mT

    def rounded(values: Array) -> Array:
        quantised, scale, zero_point = plain(dynamic_quantize_linear)(values)
        quantised = straight_through(quantised, values, scale) if is_float(w.dtype) else quantised
        return _decoded(quantised, scale, zero_point).astype(wide)

    input_forget = options.pop("input_forget", 0)
    inputs = (rounded(x), weights(w, *ranges[:2]), weights(r, *ranges[2:]), b, sequence_lens)
    results = run_lstm(RecurrenceOptions(**options), inputs, initial_h, initial_c, p, input_forget, rounded)
    return jax.tree.map(lambda y: y.astype(dtype), results)


@register("NhwcMaxPool", **STEPPED)
@with_attributes_of(max_pool)
def max_pool_channels_last(x: Array, **window: Any) -> Array:
    return _in_layout(functools.partial(plain(max_pool), **window), channels_last=1)(x)


@register("QGemm", state=range(9), **STEPPED)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Array:
    """`c` is int32 in the units of the product. Without `y_scale` the result is float."""
    require_rank(a, "a", 2)
    require_rank(b, "b", 2)
    require(
        (y_scale is None) == (y_zero_point is None), "only one of y_scale and y_zero_point", "both or none"
    )
    a, b = a.T if flag(trans_a, "transA") else a, b.T if flag(trans_b, "transB") else b
    total = _biased(plain(matmul_integer)(a, b, a_zero_point, b_zero_point), c)
    scale = product_scale(a, alpha * a_scale, b, b_scale)
    if y_scale is None or y_zero_point is None:
        return total.astype(np.float32) * scale
    return requantized(total, scale, y_scale, y_zero_point)


def _binary(combine: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def run(
        a: Array,
        a_scale: Array,
        a_zero_point: Array | None = None,
        *rest: Any,
    ) -> Array:
        require(len(rest) in (4, 5), f"{len(rest) + 3} inputs", "7 or 8")
        return _encoded(combine(_decoded(a, a_scale, a_zero_point), _decoded(*rest[:3])), a.dtype, *rest[3:])

    return run


register("QLinearAdd", state=range(8), **STEPPED)(_binary(jnp.add))
register("QLinearMul", state=range(8), **STEPPED)(_binary(jnp.multiply))


@register("QLinearSigmoid", **STEPPED)
def qlinear_sigmoid(x: Array, *ranges: Any) -> Array:
    return _through(jax.nn.sigmoid, x, ranges)


@register("QLinearLeakyRelu", **STEPPED)
def qlinear_leaky_relu(x: Array, *ranges: Any, alpha: float = 0.01) -> Array:
    return _through(lambda real: jax.nn.leaky_relu(real, alpha), x, ranges)


@register("QLinearSoftmax", **STEPPED)
def qlinear_softmax(x: Array, *ranges: Any, opset: int, axis: int = -1) -> Array:
    """Before `opset` 13, Softmax runs over `axis` and all later axes together."""
    first = axis_of(axis, x.ndim)
    return _through(
        lambda real: jax.nn.softmax(real, first if opset >= 13 else tuple(range(first, x.ndim))), x, ranges
    )


@register("QLinearGlobalAveragePool", **STEPPED)
def qlinear_global_average_pool(x: Array, *ranges: Any, channels_last: int = 0) -> Array:
    return _through(_in_layout(plain(global_average_pool), channels_last), x, ranges)


@register("QLinearAveragePool", **STEPPED)
def qlinear_average_pool(
    x: Array,
    *ranges: Any,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    pool = functools.partial(
        plain(average_pool),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _through(_in_layout(pool, channels_last), x, ranges)


@register("QLinearConv", state=range(9), **STEPPED)
def qlinear_conv_in_layout(
    x: Array,
    *rest: Any,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    run: Any = functools.partial(plain(qlinear_conv), group=group, kernel_shape=kernel_shape, **window)
    return _in_layout(lambda image: run(image, *rest), channels_last)(x)


@register("QLinearConcat", **STEPPED)
def qlinear_concat(y_scale: Array, y_zero_point: Array, *inputs: Array, axis: int) -> Array:
    require(inputs and len(inputs) % 3 == 0, f"{len(inputs) + 2} inputs", "2, and 3 for each tensor")
    parts = [_decoded(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _encoded(
        jnp.concatenate(parts, axis_of(axis, parts[0].ndim)), y_zero_point.dtype, y_scale, y_zero_point
    )


@register("QLinearWhere", **STEPPED)
def qlinear_where(condition: Array, *inputs: Array) -> Array:
    require(len(inputs) == 8, f"{len(inputs) + 1} inputs", "9")
    return _encoded(
        jnp.where(condition, _decoded(*inputs[:3]), _decoded(*inputs[3:6])), inputs[0].dtype, *inputs[6:]
    )


def _through(function: Callable[[Array], Array], x: Array, ranges: tuple[Any, ...]) -> Array:
    """Apply a float function. `ranges` are the scale and zero point of `x`, and then of the result."""
    require(len(ranges) in (3, 4), f"{len(ranges) + 1} inputs", "4 or 5")
    return _encoded(function(_decoded(x, *ranges[:2])), x.dtype, *ranges[2:])


def _decoded(x: Array, scale: Array, zero_point: Array | None) -> Array:
    return centred(x, None if zero_point is None else single(zero_point, "a zero point")) * single(
        scale, "a scale"
    )


def _encoded(y: Array, dtype: np.dtype, scale: Array, zero_point: Array | None = None) -> Array:
    zero = None if zero_point is None else single(zero_point, "the result's zero point")
    return saturated(divided(y, single(scale, "the result's scale")), zero, dtype)


def _in_layout(function: Callable[[Array], Array], channels_last: int) -> Callable[[Array], Array]:
    if not flag(channels_last, "channels_last"):
        return function
    return lambda x: jnp.moveaxis(function(jnp.moveaxis(x, -1, 1)), 1, -1)


def _biased(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)


def _shaped(x: Array, shape: tuple[int, ...], name: str) -> Array:
    """Older files store these tensors flat."""
    require(x.size == math.prod(shape), f"{name} of shape {x.shape}", str(shape))
    return x.reshape(shape)
