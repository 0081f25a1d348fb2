"""The steps that every kind of attention is made of."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Tensor,
    canonical,
    element_type,
    in_float32,
    is_float,
    require,
    require_rank,
    working_type,
)
from jaxonnx._kernels.normalization import softmax_or_zeros


def split_heads(x: Tensor, heads: int | None, name: str) -> Array:
    """(batch, length, heads * width) as (batch, heads, length, width)."""
    require_rank(x, name, 3)
    require(
        heads and heads > 0 and x.shape[2] % heads == 0,
        f"{heads} heads for {name}",
        f"a divisor of {x.shape[2]}",
    )
    assert heads
    return jnp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)).swapaxes(1, 2)


def merge_heads(x: Tensor) -> Array:
    return jnp.swapaxes(x, 1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def _per_head(a: Tensor, b: Tensor, spec: str) -> Array:
    """A matrix product in which neighbouring heads of `a` share one of `b`, without copying it."""
    batch, heads, rows, depth = a.shape
    grouped = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, depth)
    y = jnp.einsum(spec, grouped, b.astype(a.dtype))
    return y.reshape(batch, heads, rows, y.shape[3])


def attention_scores(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Array:
    """`q @ k.T * scale` in at least float32, once the shapes of all three are checked."""
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    fits = (
        fits
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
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


def masked(scores: Array, mask: Tensor | None) -> Array:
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


def in_window(scores: Array, offset: Tensor | int, before: int, after: int) -> Array:
    """Hide the keys too far from each query, whose position is `offset` plus its row. -1 is no limit."""
    rows, columns = (lax.broadcasted_iota(np.int32, (1, 1, *scores.shape[2:]), axis) for axis in (2, 3))
    ahead = columns - rows - jnp.reshape(offset, (-1, 1, 1, 1)).astype(np.int32)
    for distance, limit in ((-ahead, before), (ahead, after)):
        if 0 <= limit < 2**31:
            scores = masked(scores, distance <= limit)
    return scores


def probabilities(scores: Array) -> Array:
    """Softmax over the keys, in which a row that sees none gives zeros."""
    return softmax_or_zeros(scores, -1)


def mix(weights: Tensor, v: Tensor) -> Array:
    return _per_head(weights.astype(working_type(v.dtype)), v, "bhls,bhse->bhle")


def softmax_type(code: Any, default: np.dtype) -> np.dtype:
    dtype = default if code is None else element_type(code)
    require(is_float(dtype), f"softmax_precision={code}", "a float type")
    return canonical(dtype)


def with_past(
    k: Tensor, v: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[Any, Array, Array]:
    """The length of the cache, and the keys and values with the cache before them."""
    if past_key is None or past_value is None:
        require(past_key is past_value, "only one of past_key and past_value", "both or neither")
        return 0, jnp.asarray(k), jnp.asarray(v)
    return past_key.shape[2], appended(past_key, k), appended(past_value, v)


def appended(past: Tensor, new: Tensor) -> Array:
    """Join along axis 2. Under `vmap` this broadcasts a shared operand, whose cotangent is then a sum."""
    return jnp.asarray(in_float32(lambda *parts: jnp.concatenate(parts, 2), past, new))


def modified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    softmax_precision: Any,
    *modifiers: Callable[[Array], Array],
) -> Array:
    """Attention with one function applied to the scores, and another to their softmax."""
    on_scores, on_weights = modifiers
    scores = attention_scores(q, k, v, scale)
    dtype = softmax_type(softmax_precision, scores.dtype)
    weights = probabilities(on_scores(scores.astype(dtype)).astype(working_type(dtype)))
    return mix(on_weights(weights.astype(dtype)), v).astype(q.dtype)
