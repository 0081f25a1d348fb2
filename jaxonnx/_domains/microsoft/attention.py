"""ONNX Runtime's fused attention operators."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    UnsupportedError,
    check_bounds,
    listing,
    plain,
    register,
    require,
    require_rank,
    scalar,
    widened,
    with_attributes_of,
)
from jaxonnx._domains.microsoft.quantized import matmul_integer_to_float
from jaxonnx._kernels import (
    WIDENED_WEIGHTS,
    attention_scores,
    capped,
    in_window,
    masked,
    merge_heads,
    mix,
    probabilities,
    split_heads,
    with_past,
)
from jaxonnx.ops import matmul, rms_normalization, rotary_embedding

microsoft = functools.partial(register, domain="com.microsoft")


def _refuse(**features: Any) -> None:
    """Raise for any input that is present, and any attribute that is set."""
    if used := [name for name, value in features.items() if hasattr(value, "shape") or value]:
        raise UnsupportedError(f"found {listing(used)}, which jaxonnx does not implement for this operator")


def _visible(mask: Array, shape: tuple[int, ...]) -> Array:
    """Which keys each query sees, from any of ONNX Runtime's forms of padding mask."""
    batch, _, queries, keys = shape
    if mask.ndim == 4:  # cut from a square of the longest length
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.ndim != 1:
        return mask[:, None, None] > 0 if mask.ndim == 2 else mask[:, None] > 0
    # The ends; the ends and then the starts; or the ends and then offsets that only a GPU kernel needs.
    forms = (batch, 2 * batch, 3 * batch + 2)
    require(mask.shape[0] in forms, f"a mask of length {mask.shape[0]}", f"one of {forms}")
    position = jnp.arange(keys, dtype=mask.dtype).reshape(1, 1, 1, keys)
    visible = position < mask[:batch, None, None, None]
    return visible & (position >= mask[batch:, None, None, None]) if mask.shape[0] == 2 * batch else visible


def _padded_scores(
    scores: Array, mask: Array | None, bias: Array | None, penalty: float, causal: int, past: int
) -> Array:
    """Padding lowers a score by a finite amount, so a row of nothing but padding still attends."""
    if mask is not None:
        scores = masked(scores, jnp.where(_visible(mask, scores.shape), 0, np.asarray(penalty, scores.dtype)))
    scores = masked(scores, bias)
    # ONNX Runtime's last query sees every key, even where there are more keys than positions.
    last = lax.broadcasted_iota(np.int32, scores.shape, 2) == scores.shape[2] - 1
    return jnp.where(last, scores, in_window(scores, past, -1, 0)) if causal else scores


def _with_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else (widened(x) + widened(bias)[None, None]).astype(x.dtype)


def _self_attention(
    projected: Array,
    mask_index: Array | None,
    past: Array | None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    output_count: int = 2,
) -> tuple[Array, ...]:
    """Attention between the queries, keys and values that lie side by side in `projected`."""
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    width = projected.shape[-1]
    sizes = list(qkv_hidden_sizes) or [width // 3] * 3
    require(
        len(sizes) == 3 and sum(sizes) == width, f"the hidden sizes {sizes}", f"three that sum to {width}"
    )
    parts = jnp.split(projected, np.cumsum(sizes[:2]), -1)
    q, k, v = (split_heads(part, num_heads, name) for part, name in zip(parts, "qkv"))
    length, k, v = with_past(k, v, *((None, None) if past is None else jnp.unstack(past)))
    scores = attention_scores(q, k, v, scale or None)
    scores = _padded_scores(scores, mask_index, attention_bias, mask_filter_value, unidirectional, length)
    y = merge_heads(mix(probabilities(scores), v)).astype(projected.dtype)
    return (y, jnp.stack([k, v])) if output_count > 1 and k.shape == v.shape else (y,)


@microsoft("Attention", outputs=2, preparation=WIDENED_WEIGHTS)
@with_attributes_of(_self_attention)
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: Array | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    _refuse(past_sequence_length=past_sequence_length)
    require_rank(weights, "weights", 2)
    projected = _with_bias(plain(matmul)(x, weights), bias)
    return _self_attention(projected, mask_index, past, attention_bias, **options)


@microsoft(
    "QAttention", outputs=2, state=("weights", "x_scale", "weight_scale", "x_zero_point", "weight_zero_point")
)
@with_attributes_of(_self_attention)
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask_index: Array | None = None,
    x_zero_point: Array | None = None,
    weight_zero_point: Array | None = None,
    past: Array | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    """Attention whose projection is a product of 8-bit integers."""
    require_rank(weights, "weights", 2)
    zero_points = (x_zero_point, weight_zero_point)
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, *zero_points, bias)
    return _self_attention(projected, mask_index, past, **options)


@microsoft("MultiHeadAttention", outputs=4)
def multi_head_attention(
    q: Array,
    k: Any = None,
    v: Any = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Array, ...]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)

    def unpacked(x: Array) -> list[Array]:
        require_rank(x, "a packed input", 5)
        return [merge_heads(part.swapaxes(1, 2)) for part in jnp.unstack(x, axis=3)]

    if k is None:
        q, k, v = unpacked(q)
    elif v is None:
        k, v = unpacked(k)
    require_rank(q, "query", 3)
    biases = [None] * 3 if bias is None else jnp.split(bias, [q.shape[2], 2 * q.shape[2]])
    # Keys and values of rank 4 come from a cache, and have had their bias.
    q, k, v = (
        x if x.ndim == 4 else split_heads(_with_bias(x, b), num_heads, name)
        for x, b, name in zip((q, k, v), biases, "qkv")
    )
    length, k, v = with_past(k, v, past_key, past_value)
    scores = attention_scores(q, k, v, scale or None)
    scores = _padded_scores(
        scores, key_padding_mask, attention_bias, mask_filter_value, unidirectional, length
    )
    return merge_heads(mix(probabilities(scores), v)).astype(q.dtype), k, v, scores.astype(q.dtype)


def _check_positions(x: Array, position_ids: Array, cos_cache: Array, *_: Array, **__: Any) -> None:
    check_bounds(position_ids, len(cos_cache))


@microsoft("RotaryEmbedding", check=_check_positions, fixed=("position_ids", "cos_cache", "sin_cache"))
def rotary(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Array:
    _refuse(scale=scale != 1, is_packed_batching=is_packed_batching)
    require_rank(cos_cache, "cos_cache", 2)
    if position_ids.size == 1:  # the position of the first token
        position_ids = position_ids.reshape(1, 1) + jnp.arange(x.shape[-2], dtype=position_ids.dtype)[None]
    pairs = rotary_embedding_dim // 2 or cos_cache.shape[1]
    return plain(rotary_embedding)(
        x,
        cos_cache[:, :pairs],
        sin_cache[:, :pairs],
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * pairs),
        rotary_embedding_dim=2 * pairs,
    )


def _appended(past: Array | None, new: Array, start: Array, capacity: int) -> Array:
    """A cache with `new` written from each row's own `start`, and zeros after it."""
    past = new[:, :, :0] if past is None else past
    cache = jnp.pad(widened(past), [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)])
    cache = jnp.where(lax.broadcasted_iota(np.int32, cache.shape, 2) < start[:, None, None, None], cache, 0)
    write = jax.vmap(functools.partial(lax.dynamic_update_slice_in_dim, axis=1))
    return write(cache, widened(new), start).astype(new.dtype)


@microsoft(
    "GroupQueryAttention",
    outputs=3,
    static=("total_sequence_length",),
    block_scales=("k_scale", "v_scale"),
    fixed=("cos_cache", "sin_cache"),
)
def group_query_attention(
    q: Array,
    k: Any = None,
    v: Any = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    seqlens_k: Any = None,
    total_sequence_length: Any = None,
    cos_cache: Any = None,
    sin_cache: Any = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Array, Array, Array]:
    _refuse(
        k_scale=k_scale,
        v_scale=v_scale,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
    )
    _refuse(query_seqlens=query_seqlens, qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    needed = (
        [seqlens_k, total_sequence_length] + [cos_cache, sin_cache] * bool(do_rotary) + [v] * (k is not None)
    )
    require(
        all(x is not None for x in needed),
        "a missing input",
        "both lengths, value with key, and caches to rotate",
    )
    if k is None:
        heads = split_heads(q, num_heads + 2 * kv_num_heads, "the packed query")
        q, k, v = jnp.split(heads, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = (
            split_heads(q, num_heads, "q"),
            split_heads(k, kv_num_heads, "k"),
            split_heads(v, kv_num_heads, "v"),
        )
    (batch, _, length, _), total = q.shape, scalar(total_sequence_length, "total_sequence_length")
    _refuse(keys_of_another_length=k.shape[2] != length)
    require(total >= length, f"total_sequence_length={total}", f"at least {length}")
    require(seqlens_k.size == batch, f"seqlens_k of shape {seqlens_k.shape}", f"({batch},)")
    ends = seqlens_k.reshape(batch).astype(np.int32) + 1
    start = jnp.maximum(ends - length, 0)  # a first prompt may be padded on the right

    q, k = (
        x if weight is None else plain(rms_normalization)(x, weight, epsilon=epsilon or qk_norm_epsilon)
        for x, weight, epsilon in ((q, q_norm_weight, q_norm_epsilon), (k, k_norm_weight, k_norm_epsilon))
    )
    if do_rotary:
        positions = (
            start[:, None] + jnp.arange(length, dtype=np.int32)[None]
            if position_ids is None
            else position_ids
        )
        if position_ids is not None and length == total:  # a first prompt counts on from one position
            positions = position_ids.ravel()[:1]
        cos_cache, sin_cache = widened(cos_cache), widened(sin_cache)
        q, k = (rotary(x, positions, cos_cache, sin_cache, interleaved=rotary_interleaved) for x in (q, k))
    capacity = max(total, 0 if past_key is None else past_key.shape[2])
    k, v = _appended(past_key, k, start, capacity), _appended(past_value, v, start, capacity)

    scores = capped(attention_scores(q, k[:, :, :total], v[:, :, :total], scale or None), softcap)
    scores = masked(scores, None if attention_bias is None else attention_bias[..., :total])
    scores = masked(
        scores, jnp.arange(total, dtype=np.int32).reshape(1, 1, 1, -1) < ends[:, None, None, None]
    )
    scores = in_window(scores, start, max(local_window_size - 1, -1), 0 if causal else -1)
    if head_sink is not None or smooth_softmax == 1:  # one more key, which has no value
        sink = 0 if head_sink is None else widened(head_sink)[:, None, None]
        scores = jnp.concatenate([scores, jnp.full((*scores.shape[:3], 1), sink, scores.dtype)], 3)
    return merge_heads(mix(probabilities(scores)[..., :total], v[:, :, :total])).astype(q.dtype), k, v
