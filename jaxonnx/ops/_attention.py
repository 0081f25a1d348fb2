"""Scaled dot-product attention."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    ElementType,
    Tensor,
    flag,
    one_of,
    operator,
    plain,
    require,
    require_integers,
    revision_of,
    widened,
    with_arguments_of,
    working_type,
)
from jaxonnx._kernels import (
    attention_scores,
    capped,
    in_window,
    masked,
    merge_heads,
    mix,
    probabilities,
    softmax_type,
    split_heads,
    with_past,
)


@operator("Attention", since=24, outputs=4)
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
    softmax_precision: ElementType | None = None,
    qk_matmul_output_mode: int = 0,
) -> tuple[Array, Array, Array, Array]:
    """`attention_with_cache`, and the scores, (batch, heads, queries, keys).

    `qk_matmul_output_mode` takes them as scaled (0), capped (1), masked (2) or after the softmax (3).

    >>> q, k = np.array([[[[2.0]]]]), np.array([[[[1.0], [3.0]]]])
    >>> attention_with_scores(q, k, k)[3].tolist()
    [[[[2.0, 6.0]]]]
    """
    one_of(qk_matmul_output_mode, "qk_matmul_output_mode", range(4))
    windows = (left_window_size, right_window_size)
    require(min(windows) >= -1, f"the window sizes {windows}", "-1 or more")
    packed = q.ndim == 3
    if packed:
        q = split_heads(q, q_num_heads, "q")
        k, v = split_heads(k, kv_num_heads, "k"), split_heads(v, kv_num_heads, "v")
    for x, heads in ((q, q_num_heads), (k, kv_num_heads)):
        fits = x.ndim == 4 and heads in (None, 0, x.shape[1])
        require(fits, f"the shape {x.shape}", f"(batch, {heads or 'heads'}, length, width)")
    offset, k, v = with_past(k, v, past_key, past_value)

    stages = [attention_scores(q, k, v, scale)]
    stages.append(capped(stages[0], softcap))
    scores, values, keys = masked(stages[1], _full_width(attn_mask, k.shape[2])), v, k.shape[2]
    if nonpad_kv_seqlen is not None:
        require(past_key is None, "nonpad_kv_seqlen with past_key", "only one of them")
        found = nonpad_kv_seqlen.shape
        require(found == (q.shape[0],), f"nonpad_kv_seqlen of shape {found}", f"({q.shape[0]},)")
        require_integers(nonpad_kv_seqlen, "nonpad_kv_seqlen")
        lengths = nonpad_kv_seqlen.astype(np.int32)
        real = jnp.arange(keys, dtype=np.int32)[None] < lengths[:, None]
        # What lies in the unused part of a cache may be anything, even NaN.
        scores, values = masked(scores, real[:, None, None]), jnp.where(real[:, None, :, None], widened(v), 0)
        offset = lengths - q.shape[2]
    ahead = 0 if flag(is_causal, "is_causal") else right_window_size
    stages.append(in_window(scores, offset, left_window_size, ahead))
    precision = working_type(q.dtype, softmax_type(softmax_precision, scores.dtype))
    stages.append(probabilities(stages[2].astype(precision)))
    y = mix(stages[3], values).astype(q.dtype)
    return merge_heads(y) if packed else y, k, v, stages[qk_matmul_output_mode].astype(q.dtype)


def _full_width(mask: Tensor | None, keys: int) -> Tensor | None:
    if mask is None or mask.ndim == 0 or mask.shape[-1] >= keys:
        return mask
    is_bool = mask.dtype == np.bool_
    mask, hidden = (mask, False) if is_bool else (mask.astype(working_type(mask.dtype)), -np.inf)
    return jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])], constant_values=hidden)


@operator("Attention", since=24, outputs=3)
@with_arguments_of(attention_with_scores)
def attention_with_cache(*inputs: Tensor, **attributes: Any) -> tuple[Array, Array, Array]:
    """`attention`, and all the keys and values so far, each (batch, kv_num_heads, length, width).

    They are `past_key` and `past_value` followed by `k` and `v`, ready to be the next call's past.

    >>> new, past = np.ones((1, 2, 1, 4)), np.ones((1, 2, 5, 4))
    >>> [y.shape for y in attention_with_cache(new, new, new, None, past, past)]
    [(1, 2, 1, 4), (1, 2, 6, 4), (1, 2, 6, 4)]
    """
    return plain(attention_with_scores)(*inputs, **attributes)[:3]


@operator("Attention", since=24)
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

    Returns:
        (batch, heads, queries, value width), or (batch, queries, heads * value width) if `q` has rank 3.

    >>> alike, v = np.zeros((1, 1, 2, 1)), np.array([[[[2.0], [4.0]]]])
    >>> attention(alike, alike, v, is_causal=1).tolist()
    [[[[2.0], [3.0]]]]
    """
    return plain(attention_with_scores)(*inputs, **attributes)[0]


def _register_opset_23(function: Callable[..., Any]) -> None:
    @revision_of(function, since=23)
    @with_arguments_of(function)
    def with_broadcast_mask(
        q: Tensor, k: Tensor, v: Tensor, mask: Any = None, past_key: Any = None, *rest: Any, **options: Any
    ) -> Any:
        """Before opset 24, a mask of width 1 applies to every key, instead of hiding all but the first."""
        if mask is not None and mask.shape[-1:] == (1,):
            keys = k.shape[-2] + (0 if past_key is None else past_key.shape[-2])
            mask = jnp.repeat(widened(mask), keys, -1)
        return function(q, k, v, mask, past_key, *rest, **options)


_register_opset_23(plain(attention))
_register_opset_23(plain(attention_with_cache))
_register_opset_23(plain(attention_with_scores))
