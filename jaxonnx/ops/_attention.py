"""Scaled dot-product attention."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core.checks import flag, one_of, require, require_integers, require_rank
from jaxonnx._core.dtypes import canonical, element_type, in_float32, is_float, widened, working_type
from jaxonnx._core.registry import operator, plain
from jaxonnx._core.values import Array, Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def with_arguments_of(sibling: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function which passes on all its arguments takes those of `sibling`."""

    def decorate(function: Function) -> Function:
        parameters = list(inspect.signature(sibling).parameters.values())
        vars(function)["__signature__"] = inspect.signature(function).replace(parameters=parameters)
        return function

    return decorate


def with_attributes_of(sibling: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function's `**options` are the keyword-only arguments of `sibling`."""

    def decorate(function: Function) -> Function:
        own = inspect.signature(function)
        inputs = [p for p in own.parameters.values() if p.kind != p.VAR_KEYWORD]
        attributes = [p for p in inspect.signature(sibling).parameters.values() if p.kind == p.KEYWORD_ONLY]
        vars(function)["__signature__"] = own.replace(parameters=inputs + attributes)
        return function

    return decorate


def split_heads(x: Array, heads: int | None, name: str) -> Array:
    """(batch, length, heads * width) as (batch, heads, length, width)."""
    require_rank(x, name, 3)
    require(
        heads and heads > 0 and x.shape[2] % heads == 0,
        f"{heads} heads for {name}",
        f"a divisor of {x.shape[2]}",
    )
    assert heads
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _per_head(a: Array, b: Array, spec: str) -> Array:
    """A matrix product in which neighbouring heads of `a` share one of `b`, without copying it."""
    batch, heads, rows, depth = a.shape
    grouped = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, depth)
    y = jnp.einsum(spec, grouped, b.astype(a.dtype))
    return y.reshape(batch, heads, rows, y.shape[3])


def attention_scores(q: Array, k: Array, v: Array, scale: float | None) -> Array:
    """`q @ k.T * scale` in at least float32, once the shapes of all three are checked."""
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    fits = (
        fits
        and (len(q), q.shape[3]) == (len(k), k.shape[3])
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    )
    require(
        fits,
        f"heads of shapes {q.shape}, {k.shape} and {v.shape}",
        "(B, G * H, L, D), (B, H, S, D) and (B, H, S, E)",
    )
    factor = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    return _per_head(q.astype(working_type(q.dtype)) * factor, k, "bhld,bhsd->bhls")


def capped(scores: Array, softcap: float) -> Array:
    return softcap * jnp.tanh(scores / softcap) if softcap > 0 else scores


def masked(scores: Array, mask: Array | None) -> Array:
    """Apply a mask: booleans say which keys take part, and numbers are added."""
    if mask is None:
        return scores
    fits = mask.ndim <= 4 and all(m in (1, n) for m, n in zip(mask.shape[::-1], scores.shape[::-1]))
    require(fits, f"a mask of shape {mask.shape}", f"one that broadcasts to {scores.shape}")
    mask = lax.broadcast_to_rank(mask, 4)
    if mask.dtype == np.bool_:
        return jnp.where(mask, scores, -np.inf)
    return jnp.where(
        mask == -np.inf if is_float(mask.dtype) else False, -np.inf, scores + mask.astype(scores.dtype)
    )


def band(scores: Array, offset: Array | int, before: int, after: int) -> Array:
    """Hide the keys too far from each query, whose position is `offset` plus its row. -1 is no limit."""
    rows, columns = (lax.broadcasted_iota(np.int32, (1, 1, *scores.shape[2:]), axis) for axis in (2, 3))
    ahead = columns - rows - jnp.reshape(offset, (-1, 1, 1, 1)).astype(np.int32)
    for distance, limit in ((-ahead, before), (ahead, after)):
        if 0 <= limit < 2**31:
            scores = masked(scores, distance <= limit)
    return scores


def probabilities(scores: Array) -> Array:
    """Softmax over the keys, in which a row that sees none gives zeros."""
    peak = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-np.inf)
    blind = peak == -np.inf
    weights = jnp.exp(scores - jnp.where(blind, 0, peak))
    return weights / jnp.where(blind, 1, weights.sum(-1, keepdims=True))


def mix(weights: Array, v: Array) -> Array:
    return _per_head(weights.astype(working_type(v.dtype)), v, "bhls,bhse->bhle")


def _softmax_type(code: Any, default: np.dtype) -> np.dtype:
    dtype = default if code is None else element_type(code)
    require(is_float(dtype), f"softmax_precision={code}", "a float type")
    return canonical(dtype)


@operator("Attention", since=23, outputs=4)
def attention_with_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: Any = None,
    qk_matmul_output_mode: int = 0,
) -> tuple[Array, Array, Array, Array]:
    """`attention_with_cache`, and the scores, (batch, heads, queries, keys).

    `qk_matmul_output_mode` takes them as scaled (0), capped (1), masked (2) or after the softmax (3).
    """
    one_of(qk_matmul_output_mode, "qk_matmul_output_mode", range(4))
    windows = (left_window_size, right_window_size)
    require(min(windows) >= -1, f"the window sizes {windows}", "-1 or more")
    packed = q.ndim == 3
    if packed:
        q, k, v = (
            split_heads(q, q_num_heads, "q"),
            split_heads(k, kv_num_heads, "k"),
            split_heads(v, kv_num_heads, "v"),
        )
    for x, heads in ((q, q_num_heads), (k, kv_num_heads)):
        require(
            x.ndim == 4 and heads in (None, 0, x.shape[1]),
            f"the shape {x.shape}",
            f"(batch, {heads or 'heads'}, length, width)",
        )
    offset, k, v = with_past(k, v, past_key, past_value)

    stages = [attention_scores(q, k, v, scale)]
    stages.append(capped(stages[0], softcap))
    scores, values, keys = masked(stages[1], _full_width(attn_mask, k.shape[2])), v, k.shape[2]
    if nonpad_kv_seqlen is not None:
        require(past_key is None, "nonpad_kv_seqlen with past_key", "only one of them")
        require(
            nonpad_kv_seqlen.shape == (len(q),),
            f"nonpad_kv_seqlen of shape {nonpad_kv_seqlen.shape}",
            f"({len(q)},)",
        )
        require_integers(nonpad_kv_seqlen, "nonpad_kv_seqlen")
        lengths = nonpad_kv_seqlen.astype(np.int32)
        real = jnp.arange(keys, dtype=np.int32)[None] < lengths[:, None]
        # What lies in the unused part of a cache may be anything, even NaN.
        scores, values = masked(scores, real[:, None, None]), jnp.where(real[:, None, :, None], widened(v), 0)
        offset = lengths - q.shape[2]
    stages.append(
        band(scores, offset, left_window_size, 0 if flag(is_causal, "is_causal") else right_window_size)
    )
    precision = working_type(q.dtype, _softmax_type(softmax_precision, scores.dtype))
    stages.append(probabilities(stages[2].astype(precision)))
    y = mix(stages[3], values).astype(q.dtype)
    return merge_heads(y) if packed else y, k, v, stages[qk_matmul_output_mode].astype(q.dtype)


def with_past(
    k: Array, v: Array, past_key: Array | None, past_value: Array | None
) -> tuple[Any, Array, Array]:
    """The length of the cache, and the keys and values with the cache before them."""
    if past_key is None or past_value is None:
        require(past_key is past_value, "only one of past_key and past_value", "both or neither")
        return 0, k, v
    return past_key.shape[2], appended(past_key, k), appended(past_value, v)


def appended(past: Array, new: Array) -> Array:
    """Join along axis 2. Under `vmap` this broadcasts a shared operand, whose cotangent is then a sum."""
    return in_float32(lambda *parts: jnp.concatenate(parts, 2), past, new)


def _full_width(mask: Array | None, keys: int) -> Array | None:
    if mask is None or mask.ndim == 0 or mask.shape[-1] >= keys:
        return mask
    mask, hidden = (
        (mask, False) if mask.dtype == np.bool_ else (mask.astype(working_type(mask.dtype)), -np.inf)
    )
    return jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])], constant_values=hidden)


@operator("Attention", since=23, outputs=3)
@with_arguments_of(attention_with_scores)
def attention_with_cache(*inputs: Tensor, **attributes: Any) -> tuple[Array, Array, Array]:
    """`attention`, and all the keys and values so far, each (batch, kv_num_heads, length, width)."""
    return plain(attention_with_scores)(*inputs, **attributes)[:3]


@operator("Attention", since=23)
@with_arguments_of(attention_with_scores)
def attention(*inputs: Tensor, **attributes: Any) -> Array:
    """`softmax(q @ k.T * scale + mask) @ v`, in at least float32. A query that sees no key gives zeros.

    Args:
        q, k, v: (batch, heads, length, width); or (batch, length, heads * width), with `q_num_heads` and
            `kv_num_heads`. Neighbouring query heads share a key head if there are fewer of those.
        attn_mask: True where a key takes part, or numbers to add. It broadcasts to (batch, heads,
            queries, keys), except that keys past the end of its last axis are hidden.
        past_key, past_value: A cache that goes before `k` and `v`.
        nonpad_kv_seqlen: (batch,), how many keys are real. The queries are the last of those positions.
        is_causal: Hide the keys after each query.
        scale: By default `1 / sqrt(width)`.
        softcap: Squash the scores to `softcap * tanh(scores / softcap)` before the mask.
        left_window_size, right_window_size: How far back and ahead a query sees; -1 is no limit.
    """
    return plain(attention_with_scores)(*inputs, **attributes)[0]


def modified_attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float | None,
    softmax_precision: Any,
    *modifiers: Callable[[Array], Array],
) -> Array:
    """Attention with one function applied to the scores, and another to their softmax."""
    on_scores, on_weights = modifiers
    scores = attention_scores(q, k, v, scale)
    dtype = _softmax_type(softmax_precision, scores.dtype)
    weights = probabilities(on_scores(scores.astype(dtype)).astype(working_type(dtype)))
    return mix(on_weights(weights.astype(dtype)), v).astype(q.dtype)
