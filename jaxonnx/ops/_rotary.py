"""Rotary position embedding."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import Array, Tensor, check_bounds, flag, operator, plain, require, working_type
from jaxonnx._kernels import merge_heads, split_heads
from jaxonnx.ops._gathering import gather


def _check_ids(
    x: Tensor, cos_cache: Tensor, sin_cache: Tensor, position_ids: Tensor | None = None, **_: Any
) -> None:
    if position_ids is not None:
        check_bounds(position_ids, np.shape(cos_cache)[:1])


@operator("RotaryEmbedding", since=23, check=_check_ids, fixed=("cos_cache", "sin_cache", "position_ids"))
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    """Rotate pairs of each head's features by angles that depend on the token's position.

    Args:
        x: (batch, heads, length, width), or (batch, length, num_heads * width).
        cos_cache, sin_cache: (positions, pairs) with `position_ids`, else (batch, length, pairs).
        position_ids: (batch, length).
        interleaved: Pair up neighbours, instead of the first half with the second.
        rotary_embedding_dim: Rotate only this many features; 0 means all.

    Returns:
        The shape of `x`, with each pair `(a, b)` turned to `(a * cos - b * sin, a * sin + b * cos)`.

    >>> cos, sin = np.zeros((1, 1, 1)), np.ones((1, 1, 1))  # a quarter turn
    >>> rotary_embedding(np.array([[[[1.0, 2.0]]]]), cos, sin).tolist()
    [[[[-2.0, 1.0]]]]
    """
    heads = x if x.ndim == 4 else split_heads(x, num_heads, "x")
    batch, _, length, width = heads.shape
    turned, dtype = rotary_embedding_dim or width, working_type(x.dtype)
    is_paired = 0 <= turned <= width and turned % 2 == 0
    require(is_paired, f"{turned} features to rotate", f"an even number up to {width}")

    def per_token(cache: Tensor) -> Array:
        rank = 3 if position_ids is None else 2
        require(cache.ndim == rank, f"a cache of shape {cache.shape}", f"rank {rank}")
        rows = cache if position_ids is None else plain(gather)(cache, position_ids)
        fits = rows.shape in ((batch, length, turned // 2), (1, length, turned // 2))
        require(fits, f"angles of shape {rows.shape}", f"{(batch, length, turned // 2)}")
        return cast(Array, rows.astype(dtype)[:, None])

    cos, sin, part = per_token(cos_cache), per_token(sin_cache), heads[..., :turned].astype(dtype)
    pairs, axis = ((turned // 2, 2), 4) if flag(interleaved, "interleaved") else ((2, turned // 2), 3)
    a, b = jnp.unstack(part.reshape(*part.shape[:3], *pairs), axis=axis)
    part = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(part.shape)
    y = jnp.concatenate([part, heads[..., turned:].astype(dtype)], 3).astype(x.dtype)
    return y if x.ndim == 4 else merge_heads(y)
