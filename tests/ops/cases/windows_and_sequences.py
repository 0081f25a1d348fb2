import numpy as np

from jaxonnx import ops
from tests.ops.cases import Case
from tests.support import normal

IMAGE = normal(2, 2, 4, 5)
POOL = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [2, 1], "ceil_mode": 1}
BOXES, IMAGES = np.float32([[0.7, 0.9, 4.1, 3.2], [-2.3, 1.1, 2.45, 2.75]]), np.array([1, 0])
BINS = {"output_height": 2, "output_width": 2}
HEADS = (normal(2, 4, 2, 3), normal(2, 2, 3, 3), normal(2, 2, 3, 2))
CACHED = (*HEADS, normal(2, 4), normal(2, 2, 1, 3), normal(2, 2, 1, 2))
TOKENS = (
    normal(1, 3, 4),
    normal(1, 3, 2),
    normal(1, 3, 3),
    normal(1, 1, 2, 3),
    normal(1, 3, 1),
    normal(1, 3, 1, seed=1),
)
GROUPED = {"q_num_heads": 2, "kv_num_heads": 1}


def recurrent(gates):
    return normal(3, 2, 2), normal(2, gates * 2, 2), normal(2, gates * 2, 2, seed=1), normal(2, gates * 4)


CASES = [
    Case(ops.rnn, recurrent(1), {"direction": "bidirectional"}),
    Case(ops.gru, (*recurrent(3), np.int32([3, 1]), normal(2, 2, 2)), {"direction": "bidirectional"}),
    Case(
        ops.lstm, (*recurrent(4), None, None, normal(2, 2, 2), normal(2, 6)), {"direction": "bidirectional"}
    ),
    Case(ops.average_pool, (IMAGE,), POOL),
    Case(ops.average_pool, (normal(1, 2, 13),), {"kernel_shape": [9], "strides": [2]}, label="long"),
    Case(ops.lp_pool, (IMAGE,), POOL | {"p": 3}),
    *(Case(f, (IMAGE,)) for f in (ops.global_average_pool, ops.global_lp_pool, ops.global_max_pool)),
    Case(ops.conv_transpose, (IMAGE, normal(2, 2, 3, 2), normal(4)), {"strides": [2, 1], "group": 2}),
    Case(ops.conv_transpose, (IMAGE, normal(2, 1, 4, 2)), {"strides": [2, 2]}, label="phases"),
    Case(ops.resize, (IMAGE, None, None, [2, 2, 7, 3]), {"mode": "cubic", "antialias": 1}),
    Case(ops.resize, (normal(2, 3), None, None, [40, 2]), {"mode": "linear"}, label="many-taps"),
    Case(ops.upsample, (IMAGE, [1, 1, 2, 1.5])),
    Case(ops.roi_align, (IMAGE, BOXES, IMAGES), BINS),
    Case(ops.roi_align, (IMAGE, BOXES, IMAGES), BINS | {"mode": "max", "sampling_ratio": 1}, label="max"),
    Case(ops.max_roi_pool, (IMAGE, np.float32([[0, 0, 1, 4, 3]])), {"pooled_shape": [2, 2]}, fixed=(1,)),
    Case(ops.deform_conv, (IMAGE, normal(3, 2, 2, 2), normal(2, 8, 3, 4), normal(3), normal(2, 4, 3, 4))),
    Case(ops.col2im, (normal(2, 4, 6), [3, 4], [2, 2])),
    Case(ops.max_unpool, (normal(1, 1, 3), np.array([[[1, 1, 3]]])), {"kernel_shape": [2]}),
    Case(ops.attention, (*HEADS, None, None, None, np.array([1, 3])), {"is_causal": 1}),
    Case(ops.attention_with_cache, CACHED, {"left_window_size": 1}),
    Case(ops.attention_with_scores, HEADS, {"softcap": 2.0, "qk_matmul_output_mode": 3}),
    Case(ops.rotary_embedding, (normal(1, 2, 2, 4), normal(3, 2), normal(3, 2, seed=1), np.array([[2, 0]]))),
    Case(ops.linear_attention, TOKENS, GROUPED),
    Case(ops.linear_attention_with_states, TOKENS[:3], GROUPED | {"update_rule": "linear"}),
    Case(
        ops.causal_conv_with_state,
        (normal(2, 3, 4), normal(3, 1, 2), normal(3), normal(2, 3, 1)),
        {"activation": "silu"},
    ),
    Case(ops.dft, (normal(2, 3, 2), 4), {"inverse": 1, "onesided": 1}),
    Case(ops.stft, (normal(2, 9, 1), 2, normal(4))),
    *(Case(f, (5,)) for f in (ops.hann_window, ops.hamming_window, ops.blackman_window)),
    Case(ops.mel_weight_matrix, (4, 16, 8000, 0.0, 4000.0)),
]
