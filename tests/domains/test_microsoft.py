"""ONNX Runtime's own float operators, against ONNX Runtime."""

import jax
import numpy as np
import pytest
from scipy import spatial, special

import jaxonnx
from tests.support import assert_close, node_model, normal, run_onnxruntime, run_ours

X, SKIP, GAMMA, BETA = normal(2, 3, 16), normal(2, 3, 16, seed=1), normal(16), normal(16, seed=1)
WEIGHTS, BIAS = normal(16, 48) / 4, normal(48)
KEYS, VALUES, PAST = normal(2, 4, 16), normal(2, 4, 16, seed=1), normal(2, 2, 2, 2, 8)
COS, SIN = np.cos(normal(12, 8)), np.sin(normal(12, 8))
IDS, PADDING = np.int32([[1, 4, 0], [2, 2, 3]]), np.int32([[1, 1, 0], [0, 1, 1]])
IMAGE, FILTERS = normal(1, 2, 4, 4), normal(3, 2, 3, 3)
HEADS = {"num_heads": 2}
GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}


def grouped(length, past, ends, *rest):
    """GroupQueryAttention's inputs, with room for `past` tokens in its cache."""
    cache = [normal(len(ends), 2, past, 16, seed=seed) if past else None for seed in (0, 1)]
    qkv = [normal(len(ends), length, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    return [*qkv, *cache, np.int32(ends) - 1, np.int32(max(ends)), *rest]


NODES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, BETA], {}),
    ("FastGelu", [X, BETA], {}),
    ("FastGelu", [X], {}),
    ("QuickGelu", [X], {}),
    ("QuickGelu", [X], {"alpha": 1.0}),
    ("GridSample", [IMAGE, normal(1, 2, 3, 2)], {"mode": "bilinear", "padding_mode": "border"}),
    ("FusedConv", [IMAGE, FILTERS, normal(3), normal(1, 3, 2, 2)], {"activation": "Relu"}),
    ("FusedConv", [IMAGE, FILTERS], {"activation": "Clip", "activation_params": [0.0, 2.0], "pads": [1] * 4}),
    ("FusedConv", [IMAGE, FILTERS], {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
    (
        "FusedGemm",
        [X[0], SKIP[0], normal(3)],
        {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3},
    ),
    ("FusedMatMul", [X, SKIP], {"transB": 1, "alpha": 0.25}),
    (
        "FusedMatMul",
        [normal(3, 2, 2, 4), normal(3, 2, 2, 5)],
        {"transA": 1, "transBatchA": 1, "transBatchB": 1},
    ),
    ("LayerNormalization", [X, GAMMA, BETA], {"domain": "", "opset": 12, "outputs": 3}),
    ("SimplifiedLayerNormalization", [X, GAMMA], {"domain": "", "opset": 14, "outputs": 2}),
    ("SkipLayerNormalization", [X, SKIP[0], GAMMA, BETA, BIAS[:16]], {"outputs": 4}),
    ("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA, BETA], {"outputs": 4, "epsilon": 0.1}),
    (
        "EmbedLayerNormalization",
        [IDS, PADDING, normal(5, 16), normal(4, 16), normal(2, 16), GAMMA, BETA, PADDING],
        {"outputs": 3},
    ),
    (
        "EmbedLayerNormalization",
        [IDS, None, normal(5, 16), normal(6, 16), None, GAMMA, BETA, None, IDS[:1]],
        {"outputs": 2},
    ),
    ("RotaryEmbedding", [X, np.int64([2]), COS[:, :4], SIN[:, :4]], {}),
    ("RotaryEmbedding", [X, np.int64(IDS), COS[:, :2], SIN[:, :2]], HEADS | {"rotary_embedding_dim": 4}),
    ("RotaryEmbedding", [normal(2, 2, 3, 16), np.int64(IDS), COS, SIN], {"interleaved": 1}),
    *(
        ("Attention", [X, WEIGHTS, BIAS, mask], HEADS)
        for mask in (
            None,
            np.int32([3, 1]),
            np.int32([3, 2, 1, 0]),
            PADDING,
            np.int32(normal(2, 3, 3) > -1) | np.eye(3, dtype=np.int32),
        )
    ),
    ("Attention", [X, WEIGHTS, BIAS, np.int32([5, 4]), PAST], HEADS | {"unidirectional": 1, "outputs": 2}),
    (
        "Attention",
        [X, WEIGHTS, BIAS, PADDING, None, normal(1, 2, 3, 3)],
        HEADS | {"qkv_hidden_sizes": [12, 12, 24], "scale": 0.2, "mask_filter_value": -3.0},
    ),
    ("MultiHeadAttention", [X, KEYS, VALUES, BIAS, np.int32([4, 2]), normal(2, 1, 3, 4)], HEADS),
    (
        "MultiHeadAttention",
        [X, SKIP, -X, BIAS, None, None, *PAST],
        HEADS | {"unidirectional": 1, "outputs": 3},
    ),
    ("MultiHeadAttention", [X, *PAST, BIAS], HEADS),
    ("MultiHeadAttention", [X, KEYS, VALUES], HEADS | {"unidirectional": 1}),
    ("GroupQueryAttention", grouped(4, 0, [4, 4]), GROUPS | {"softcap": 1.5, "scale": 0.3}),
    ("GroupQueryAttention", grouped(5, 0, [5], COS, SIN), GROUPS | {"do_rotary": 1, "local_window_size": 2}),
    (
        "GroupQueryAttention",
        grouped(1, 4, [5, 3], COS, SIN),
        GROUPS | {"do_rotary": 1, "rotary_interleaved": 1},
    ),
    ("GroupQueryAttention", grouped(2, 8, [5]), GROUPS | {"smooth_softmax": 1}),
    ("GroupQueryAttention", grouped(3, 0, [3], COS, SIN, np.int64([[2, 3, 4]])), GROUPS | {"do_rotary": 1}),
    (
        "GroupQueryAttention",
        grouped(2, 2, [4], COS, SIN, np.int64([[7, 3]]), normal(1, 4, 2, 4), normal(4)),
        GROUPS | {"do_rotary": 1},
    ),
    ("GroupQueryAttention", [normal(2, 3, 128), None, None, *grouped(3, 0, [3, 2])[3:]], GROUPS),
    ("GroupQueryAttention", grouped(3, 0, [3]), GROUPS | {"causal": 0}),
    (
        "GroupQueryAttention",
        grouped(3, 0, [3, 3], COS, SIN, np.int64([[2, 7, 9], [5, 1, 0]]), normal(1, 4, 3, 3)),
        GROUPS | {"do_rotary": 1},
    ),
    ("GroupQueryAttention", grouped(1, 0, [1, 1], COS, SIN, np.int64([[2], [5]])), GROUPS | {"do_rotary": 1}),
    (
        "ConvTransposeWithDynamicPads",
        [IMAGE, normal(2, 3, 3, 3), np.int64([0, 1, 2, 0])],
        {"strides": [2, 2]},
    ),
    (
        "ConvTransposeWithDynamicPads",
        [IMAGE, normal(2, 1, 3, 3), np.int64([1, 1, 0, 1]), normal(2)],
        {"strides": [2, 3], "group": 2, "output_padding": [1, 0], "dilations": [1, 2]},
    ),
    ("CDist", [X[0], KEYS[0]], {"metric": "sqeuclidean"}),
    ("CDist", [X[0], KEYS[0]], {"metric": "euclidean"}),
]


def model_of(op_type, inputs, **options):
    return node_model(op_type, inputs, **{"domain": "com.microsoft", "opset": 1} | options)


@pytest.mark.parametrize(("op_type", "inputs", "options"), NODES, ids=[node[0] for node in NODES])
def test_against_onnxruntime(op_type, inputs, options):
    model, feeds = model_of(op_type, inputs, **options)
    assert_close(run_ours(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.sweep_except(5)
@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    {node[0]: node for node in NODES}.values(),
    ids=dict.fromkeys(node[0] for node in NODES),
)
def test_float16(op_type, inputs, options):
    halves = [x.astype(np.float16) if x is not None and x.dtype == np.float32 else x for x in inputs]
    actual = run_ours(*model_of(op_type, halves, **options))
    assert actual[0].dtype == np.float16
    assert_close(actual, run_onnxruntime(*model_of(op_type, inputs, **options)), rtol=1e-2, atol=1e-2)


def test_forms_that_only_a_gpu_kernel_takes():
    parts = [x.reshape(2, 3, 2, 8) for x in (X, SKIP, -X)]
    expected = run_onnxruntime(
        *model_of("MultiHeadAttention", [X, SKIP, -X, None, np.int32([3, 2])], **HEADS)
    )
    offsets = np.int32([3, 2, 0, 3, 6, 0, 3, 6])
    for inputs in ([np.stack(parts, 3), None], [X, np.stack(parts[1:], 3)]):
        assert_close(
            run_ours(*model_of("MultiHeadAttention", [*inputs, None, None, offsets], **HEADS)), expected
        )


def test_bias_split_gelu():
    value, gate = np.split(X + BETA, 2, -1)
    assert_close(run_ours(*model_of("BiasSplitGelu", [X, BETA])), [value * gate * special.ndtr(gate)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Attention", [X, WEIGHTS, BIAS], HEADS | {"do_rotary": 1}),
        ("GroupQueryAttention", grouped(2, 0, [2]), GROUPS | {"k_quant_type": "PER_TENSOR"}),
        ("FusedGemm", [X[0], SKIP[0].T], {"activation": "ParametricSoftplus"}),
    ],
)
def test_what_is_missing_is_refused(op_type, inputs, options):
    with pytest.raises(NotImplementedError, match="jaxonnx does not"):
        run_ours(*model_of(op_type, inputs, **options))


@pytest.mark.parametrize("rows", [0, 3, 300])
def test_distances_between_far_points_and_their_gradient_where_two_meet(rows):
    points = 1000 + normal(300, 64)
    model = jaxonnx.load(model_of("CDist", [points[:rows], points], metric="euclidean", stored=(1,))[0])
    assert not model.params
    expected = spatial.distance.cdist(points[:rows], points)
    assert_close(model(points[:rows]), expected)
    directions = (points[:rows, None] - points) / np.where(expected, expected, 1)[..., None]
    assert_close(jax.grad(lambda a: model(a).sum())(points[:rows]), directions.sum(1), 1e-4, 1e-4)
