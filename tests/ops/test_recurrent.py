import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, assert_matches, normal, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def inputs_for(op_type, directions=1, lengths=None):
    rows = GATES[op_type] * 3
    weights = [normal(directions, rows, 2), normal(directions, rows, 3) / 2, normal(directions, 2 * rows)]
    memory = [normal(directions, 4, 3, seed=1), normal(directions, 9)] * (op_type == "LSTM")
    return [normal(5, 4, 2), *weights, lengths, normal(directions, 4, 3), *memory]


def check(op_type, inputs, **options):
    assert_matches(
        run_onnxruntime, op_type, inputs, outputs=2 + (op_type == "LSTM"), hidden_size=3, **options
    )


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_lengths_and_clip_at_opset_7(op_type, direction):
    inputs = inputs_for(op_type, 1 + (direction == "bidirectional"), np.int32([5, 2, 1, 0]))
    check(op_type, inputs, opset=7, direction=direction, clip=0.8)


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("RNN", {"activations": ["ThresholdedRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"activations": ["HardSigmoid", "Softplus"]}),
        ("GRU", {"activations": ["Sigmoid", "Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
        ("LSTM", {"activations": ["Softsign", "Elu", "LeakyRelu"], "activation_alpha": [0.7, 0.2]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "ScaledTanh"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.4, 0.6],
            },
        ),
    ],
)
def test_options(op_type, options):
    check(op_type, inputs_for(op_type), **options)


def test_batch_first():
    x, w, r, b, _, h, c, p = inputs_for("LSTM", 2)
    y, *last = ops.lstm(x, w, r, b, None, h, c, p, direction="bidirectional")
    x, h, c, *last = (value.swapaxes(0, 1) for value in (x, h, c, *last))
    assert_close(
        ops.lstm(x, w, r, b, None, h, c, p, direction="bidirectional", layout=1),
        [y.transpose(2, 0, 1, 3), *last],
    )


def test_padding_reaches_no_gradient():
    x, w, r = inputs_for("GRU")[:3]
    expected = jax.grad(lambda w: ops.gru(x[:2], w, r)[1].sum())(w)
    x[2:] = np.nan
    assert_close(jax.grad(lambda w: ops.gru(x, w, r, None, np.int32([2] * 4))[1].sum())(w), expected)


def test_no_steps_keep_the_state_and_its_type():
    x, w, r, b, _, h = (None if v is None else v.astype(np.float16) for v in inputs_for("RNN"))
    y, last = ops.rnn(x[:0], w, r, b, None, h)
    assert (y.shape, y.dtype, last.dtype) == ((0, 1, 4, 3), np.float16, np.float16)
    assert_close(last, h)


@pytest.mark.parametrize(
    "options",
    [
        {"direction": "bidirectional"},
        {"hidden_size": 4},
        {"activations": ["Tanh"]},
        {"activations": ["Sigmoid", "Cube"]},
        {"sequence_lens": np.int32([1, 1, 1, 6])},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(jaxonnx.Error, match="expected"):
        ops.gru(*inputs_for("GRU")[:3], **options)
