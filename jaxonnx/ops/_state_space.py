"""Sequence layers that carry a state of fixed size: LinearAttention and CausalConvWithState."""

from typing import Any, Literal, cast, get_args

import jax
import jax.numpy as jnp
from jax import lax

from jaxonnx._core import (
    Array,
    Tensor,
    one_of,
    operator,
    plain,
    require,
    require_rank,
    varying_like,
    with_arguments_of,
    working_type,
)
from jaxonnx._kernels import appended, merge_heads, split_heads
from jaxonnx._kernels.convolution import add_bias, conv_window, convolve

UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]
ConvActivation = Literal["none", "silu", "swish"]


@operator("LinearAttention", since=27, outputs=3)
def linear_attention_with_states(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: UpdateRule = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
) -> tuple[Array, Array, Array]:
    """`linear_attention`, and the state after every token: (batch, length, heads, key width, value width).

    >>> one, v = np.ones((1, 2, 1)), np.array([[[2.0], [3.0]]])
    >>> options = dict(q_num_heads=1, kv_num_heads=1, update_rule="linear")
    >>> linear_attention_with_states(one, one, v, **options)[2].ravel().tolist()
    [2.0, 5.0]
    """
    one_of(update_rule, "update_rule", get_args(UpdateRule))
    for name, value, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        needed = word in update_rule
        expected = f"{name} {'too' if needed else 'to be omitted'}"
        require((value is not None) == needed, f"update_rule={update_rule!r}", expected)
    heads, dtype, result_type = v_num_heads or kv_num_heads, working_type(q.dtype), q.dtype
    q, k, v = split_heads(q, q_num_heads, "q"), split_heads(k, kv_num_heads, "k"), split_heads(v, heads, "v")
    divides = q_num_heads % kv_num_heads == heads % kv_num_heads == 0
    fits = divides and (q_num_heads == kv_num_heads or not v_num_heads)
    found = f"{q_num_heads}, {kv_num_heads} and {heads} heads"
    require(fits, found, "more query or more value heads, by a whole factor")
    batch, _, length, width = q.shape
    fits = k.shape[::2] == v.shape[::2] == (batch, length) and k.shape[3] == width > 0
    require(fits, f"heads of shapes {q.shape}, {k.shape} and {v.shape}", "one batch, length and key width")
    q, k = (jnp.repeat(x.astype(dtype), heads // kv_num_heads, 1) for x in (q, k))
    shape = (batch, heads, width, v.shape[3])
    state = jnp.zeros(shape, result_type) if past_state is None else cast(Array, past_state)
    require(state.shape == shape, f"past_state of shape {state.shape}", f"{shape}")
    state_type = state.dtype

    def gate(x: Tensor | None, name: str, sizes: tuple[int, int]) -> Array | None:
        if x is None:
            return None
        fits = x.shape in [(batch, length, n) for n in sizes]
        require(fits, f"{name} of shape {x.shape}", f"({batch}, {length}, one of {sizes})")
        return split_heads(x, min(heads, x.shape[2]), name)

    def step(state: Array, token: Any) -> tuple[Array, Any]:
        query, key, value, fading, rate = token
        if fading is not None:
            state = state * jnp.exp(fading)[..., None]
        if rate is not None:
            value = rate * (value - jnp.einsum("bhk,bhkv->bhv", key, state))
        state = state + key[..., None] * value[:, :, None]
        y = jnp.einsum("bhgk,bhkv->bhgv", query.reshape(batch, heads, q.shape[1] // heads, width), state)
        return state, (y.reshape(batch, q.shape[1], shape[3]), state.astype(state_type))

    tokens = (q, k, v, gate(decay, "decay", (heads, heads * width)), gate(beta, "beta", (heads, 1)))
    tokens = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0).astype(dtype), tokens)
    state, (y, states) = lax.scan(step, varying_like(state.astype(dtype), tokens), tokens)
    y = merge_heads(jnp.moveaxis(y, 0, 2)) * (scale or width**-0.5)
    return y.astype(result_type), state.astype(state_type), states.swapaxes(0, 1)


@operator("LinearAttention", since=27, outputs=2)
@with_arguments_of(linear_attention_with_states)
def linear_attention(*inputs: Tensor, **attributes: Any) -> tuple[Array, Array]:
    """Attention as a recurrence on a matrix `S` for each head. Returns the output and the last `S`.

    For each token, "gated" rules multiply `S` by `exp(decay)`, and "delta" rules replace `v` by
    `beta * (v - k @ S)`. Then `S += outer(k, v)`, and the output is `scale * q @ S`.

    Args:
        q, k, v: (batch, length, heads * width).
        past_state: (batch, heads, key width, value width); by default zeros.
        decay: (batch, length, heads) or (batch, length, heads * key width).
        beta: (batch, length, heads) or (batch, length, 1).
        scale: 0 means `1 / sqrt(key width)`.
        chunk_size: A hint, which changes nothing here.

    >>> one, v = np.ones((1, 2, 1)), np.array([[[2.0], [3.0]]])
    >>> linear_attention(one, one, v, q_num_heads=1, kv_num_heads=1, update_rule="linear")[0].tolist()
    [[[2.0], [5.0]]]
    """
    return plain(linear_attention_with_states)(*inputs, **attributes)[:2]


@operator("CausalConvWithState", since=27, outputs=2)
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: ConvActivation = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    """Filter each channel of `x`, (N, C, L), with its own `weight`, (C, 1, K), looking only back.

    The state is the last `(K - 1) * dilation` samples, by default zeros. Returns the output, after the
    `activation` "none", "silu" or "swish", and the state for the next call. These are (N, C, L) and (N, C,
    (K - 1) * dilation). `bias` is (C,), and the last tap weighs the present sample.

    >>> y, state = causal_conv_with_state(np.array([[[1.0, 2.0, 3.0]]]), np.array([[[10.0, 1.0]]]))
    >>> y.tolist(), state.tolist()
    ([[[1.0, 12.0, 23.0]]], [[[3.0]]])
    """
    one_of(activation, "activation", get_args(ConvActivation))
    require_rank(x, "x", 3)
    fits = weight.ndim == 3 and weight.shape[:2] == (x.shape[1], 1) and weight.shape[2] > 0
    require(fits, f"weight of shape {weight.shape}", f"({x.shape[1]}, 1, K)")
    require(dilation >= 1, f"dilation={dilation}", "1 or more")
    length, taps, dtype = x.shape[2], weight.shape[2], working_type(x.dtype)
    shape = (*x.shape[:2], (taps - 1) * dilation)
    past = jnp.zeros(shape, x.dtype) if past_state is None else past_state
    require(past.shape == shape, f"past_state of shape {past.shape}", f"{shape}")
    history = cast(Array, appended(past, x))
    y = jnp.astype(x, dtype)
    if x.size:
        window = conv_window(history.shape, weight.shape, None, None, [dilation], len(weight), "NOTSET", None)
        y = convolve(history.astype(dtype), cast(Array, weight), window, len(weight))
    y = add_bias(y, bias)
    return (y if activation == "none" else jax.nn.silu(y)).astype(x.dtype), history[:, :, length:]
