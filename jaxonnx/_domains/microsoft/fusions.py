"""What ONNX Runtime's optimizers fuse: norms with their sums, products with their activations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    ACTIVATIONS,
    Array,
    ChannelsLast,
    Ints,
    UnsupportedError,
    axis_of,
    check_bounds,
    is_symbolic,
    named_activation,
    one_of,
    plain,
    register,
    require,
    require_broadcast,
    require_rank,
    revision_of,
    widened,
    with_attributes_of,
)
from jaxonnx._kernels import WIDENED_WEIGHTS, to_channels_last
from jaxonnx._kernels.convolution import conv_channels_last
from jaxonnx.ops import (
    clip,
    conv,
    conv_transpose,
    gather,
    gelu,
    gemm,
    grid_sample,
    layer_normalization,
    layer_normalization_with_statistics,
    matmul,
    rms_normalization,
    sqrt,
    swish,
)

microsoft = functools.partial(register, domain="com.microsoft")

_MOST_DIFFERENCES = 2**22  # that CDist works on at a time

revision_of(grid_sample, domain="com.microsoft")(plain(grid_sample))
revision_of(gelu, domain="com.microsoft")(plain(gelu))
revision_of(swish, domain="com.microsoft", op_type="QuickGelu")(functools.partial(plain(swish), alpha=1.702))


def _sum(x: Array, **others: Array | None) -> Array:
    """Add up in at least float32, as a fused kernel does."""
    total = widened(x)
    for name, other in others.items():
        if other is not None:
            require_broadcast(other, name, x.shape)
            total = total + other.astype(total.dtype)
    return total


@microsoft("BiasGelu")
def bias_gelu(x: Array, bias: Array) -> Array:
    return plain(gelu)(_sum(x, bias=bias)).astype(x.dtype)


@microsoft("FastGelu")
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return plain(gelu)(_sum(x, bias=bias), approximate="tanh").astype(x.dtype)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = jnp.split(_sum(x, bias=bias), 2, -1)
    return (value * plain(gelu)(gate)).astype(x.dtype)


def _inverse_rms(x: Array, axis: int, epsilon: float) -> Array:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    return lax.rsqrt(jnp.square(widened(x)).mean(axes, keepdims=True) + epsilon).astype(np.float32)


@register("SimplifiedLayerNormalization", outputs=2, learned=("scale",))
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    y = plain(rms_normalization)(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, _inverse_rms(x, axis, epsilon)


@microsoft("SkipLayerNormalization", outputs=4)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    output_count: int = 4,
) -> tuple[Array, ...]:
    total = _sum(x, skip=skip, bias=bias)
    y, mean, inverse = plain(layer_normalization_with_statistics)(total, gamma, beta, epsilon=epsilon)
    return (y.astype(x.dtype), mean, inverse, total.astype(x.dtype))[:output_count]


@microsoft("SkipSimplifiedLayerNormalization", outputs=4)
def skip_simplified_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    output_count: int = 4,
) -> tuple[Array, ...]:
    total = _sum(x, skip=skip, bias=bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return (y.astype(x.dtype), jnp.zeros_like(inverse), inverse, total.astype(x.dtype))[:output_count]


def _check_embedding(*inputs: Array, **_: Any) -> None:
    words, segments, word_table, position_table, segment_table, _gamma, _beta, _mask, positions = (
        *inputs,
        *[None] * 9,
    )[:9]
    for ids, table in ((words, word_table), (segments, segment_table), (positions, position_table)):
        if ids is not None and table is not None:
            check_bounds(ids, len(table))


@microsoft("EmbedLayerNormalization", outputs=3, check=_check_embedding)
def embed_layer_normalization(
    input_ids: Array,
    segment_ids: Any = None,
    word_embedding: Any = None,
    position_embedding: Any = None,
    segment_embedding: Any = None,
    gamma: Any = None,
    beta: Any = None,
    mask: Any = None,
    position_ids: Any = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    """Returns the normalised embeddings, the number of real tokens in each row, and the plain sum."""
    needed = (word_embedding, position_embedding, gamma)
    require(all(x is not None for x in needed), "a missing input", "word and position embeddings, and gamma")
    paired = (segment_ids is None) == (segment_embedding is None)
    require(paired, "only one of segment_ids and segment_embedding", "both or neither")
    require_rank(input_ids, "input_ids", 2)
    if position_ids is None:
        length, most = input_ids.shape[1], len(position_embedding)
        require(length <= most, f"{length} tokens", f"at most {most}")
        positions = position_embedding[None, :length]
    else:
        positions = plain(gather)(position_embedding, position_ids)
    segments = None if segment_ids is None else plain(gather)(segment_embedding, segment_ids)
    total = _sum(plain(gather)(word_embedding, input_ids), positions=positions, segments=segments)
    y = plain(layer_normalization)(total, gamma, beta, epsilon=epsilon)
    counts = jnp.zeros(input_ids.shape[0], np.int32) if mask is None else (mask == 1).sum(1, dtype=np.int32)
    return y.astype(word_embedding.dtype), counts, total.astype(word_embedding.dtype)


def _activated(y: Array, name: str, **parameters: float | None) -> Array:
    if not name:
        return y
    if name.lower() not in ACTIVATIONS:
        raise UnsupportedError(f"found the fused activation {name!r}, which jaxonnx does not have")
    return named_activation(
        name, **{p: iter([value]) for p, value in parameters.items() if value is not None}
    )(y)


def _fused_conv(
    convolve: Callable[..., Array],
    x: Array,
    w: Array,
    b: Array | None,
    z: Array | None,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    y = _sum(convolve(x, w, b, **window), z=z)
    if activation == "Clip":
        return plain(clip)(y, *np.array(activation_params, y.dtype)).astype(x.dtype)
    return _activated(y, activation, **dict(zip(("alpha", "beta"), activation_params))).astype(x.dtype)


def _fused_conv_channels_last(
    _: object, x: Array, w: Array, b: Any = None, z: Any = None, **options: Any
) -> Array:
    z = None if z is None else to_channels_last(lax.broadcast_to_rank(z, x.ndim))
    return _fused_conv(conv_channels_last, x, w, b, z, **options)


@microsoft(
    "FusedConv",
    channels_last=ChannelsLast(_fused_conv_channels_last, is_preferred=True),
    learned=("w", "b"),
    preparation=WIDENED_WEIGHTS,
)
@with_attributes_of(conv)
def fused_conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Array:
    return _fused_conv(plain(conv), x, w, b, z, activation, activation_params, **window)


@microsoft("ConvTransposeWithDynamicPads", static=("dynamic_pads",), learned=("w", "b"))
@with_attributes_of(conv_transpose)
def conv_transpose_with_dynamic_pads(
    x: Array, w: Array, dynamic_pads: Ints | None = None, b: Array | None = None, **window: Any
) -> Array:
    window["pads"] = dynamic_pads if window.get("auto_pad", "NOTSET") == "NOTSET" else None
    return plain(conv_transpose)(x, w, b, **window)


@microsoft("CDist", fixed=("a", "b"))
def cdist(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    """The distance from each row of `a` to each of `b`. It takes differences: dot products would cancel."""
    one_of(metric, "metric", ("sqeuclidean", "euclidean"))
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1]
    require(fits, f"the shapes {a.shape} and {b.shape}", "(M, K) and (N, K)")
    rows, others = widened(a), widened(b)

    def squares(row: Array) -> Array:
        return jnp.square(row[None] - others).sum(1)

    if is_symbolic(a.shape, b.shape) or len(a) * b.size <= _MOST_DIFFERENCES:
        total = jax.vmap(squares)(rows)
    else:
        total = lax.map(jax.checkpoint(squares), rows, batch_size=max(_MOST_DIFFERENCES // b.size, 1))
    return (plain(sqrt)(total) if metric == "euclidean" else total).astype(a.dtype)


@microsoft("FusedGemm", preparation=WIDENED_WEIGHTS)
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Array:
    y = plain(gemm)(a, b, c, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    return _activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@microsoft("FusedMatMul", preparation=WIDENED_WEIGHTS)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Array:
    def arranged(x: Array, rows_first: int, transposed: int) -> Array:
        x = jnp.moveaxis(x, 0, -2) if rows_first else x
        return widened(x.mT if transposed and x.ndim > 1 else x)

    return (
        alpha * plain(matmul)(arranged(a, trans_batch_a, trans_a), arranged(b, trans_batch_b, trans_b))
    ).astype(a.dtype)
