import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, assert_matches, node_model, normal, run_onnxruntime, run_ours

Q, K, V = normal(2, 4, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 6)


def test_revision_23_with_a_cache():
    inputs = [Q, K, V, normal(3, 7), normal(2, 2, 2, 4), normal(2, 2, 2, 6)]
    assert_matches(run_onnxruntime, "Attention", inputs, opset=23, outputs=3, is_causal=1, softcap=1.5)


@pytest.mark.parametrize(
    "mask", [np.arange(15).reshape(3, 5) > 6, np.float32([[-np.inf] * 5, [0] * 5, [0] * 5])]
)
def test_a_query_that_sees_nothing(mask):
    y, pull = jax.vjp(lambda *qkv: ops.attention(*qkv, mask), Q, K, V)
    gradients = pull(jnp.ones_like(y))
    assert not y[:, :, 0].any()
    assert not gradients[0][:, :, 0].any()
    assert all(np.isfinite(g).all() for g in gradients)


def test_the_unused_part_of_a_cache_may_hold_nan():
    k, v = K.copy(), V.copy()
    k[:, :, 3:] = v[:, :, 3:] = np.nan
    y = ops.attention(Q, k, v, nonpad_kv_seqlen=np.array([3, 3]))
    assert_close(y, ops.attention(Q, K[:, :, :3], V[:, :, :3]))


def test_float16_scores_do_not_overflow():
    q = np.float16([[[[300, 300], [-300, -300]]]])
    y = ops.attention(q, q, np.float16([[[[1], [2]]]]))
    assert y.dtype == np.float16
    assert y.ravel().tolist() == [1, 2]


def test_empty():
    assert ops.attention(Q[:0], K[:0], V[:0]).shape == (0, 4, 3, 6)
    assert_close(ops.attention(Q, K[:, :, :0], V[:, :, :0]), np.zeros((2, 4, 3, 6)))


@pytest.mark.parametrize(
    "inputs", [(Q[:, :3], K, V), (Q, K, V, normal(3, 6)), (Q, K, V, None, K), (Q[0], K[0], V[0])]
)
def test_bad_shapes(inputs):
    with pytest.raises(jaxonnx.Error, match="expected"):
        ops.attention(*inputs)


def test_a_known_position_out_of_range():
    with pytest.raises(IndexError, match="index 4"):
        ops.rotary_embedding(Q, normal(4, 2), normal(4, 2), np.array([[2, 3, 4]]))


def test_states_join_chunks():
    x, weight = normal(1, 2, 7), normal(2, 1, 3)
    first, state = ops.causal_conv_with_state(x[..., :2], weight, dilation=2)
    second, state = ops.causal_conv_with_state(x[..., 2:], weight, None, state, dilation=2)
    assert_close(
        [np.concatenate([first, second], 2), state], ops.causal_conv_with_state(x, weight, dilation=2)
    )


@pytest.mark.sweep_except(4)
@pytest.mark.parametrize("mask", [np.zeros((2, 1), np.float32), np.ones(1, bool)])
@pytest.mark.parametrize(("opset", "expected"), [(23, 4), (24, 1)])
@pytest.mark.parametrize("outputs", [1, 3, 4])
def test_a_mask_of_width_one_broadcasts_until_opset_24(mask, opset, expected, outputs):
    """Equal scores give the mean of the values that are seen: all three, or the first."""
    past, v = np.split(np.float32([1, 4, 7]).reshape(1, 1, 3, 1), [1], 2)
    inputs = [np.zeros_like(v), v, v, mask, past, past]
    y = run_ours(*node_model("Attention", inputs, opset=opset, outputs=outputs))[0]
    assert_close(y.ravel(), np.float32([expected] * 2))
