"""ONNX Runtime's differentiable operators at sizes where half precision stalls and XLA drops NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy import spatial

import jaxonnx
from tests.support import assert_close, node_model, normal

ROWS = 1024
X, SKIP, GAMMA, BETA = 1 + normal(ROWS, 2, 8), normal(1, 2, 8), normal(8), 1 + normal(8, seed=1)
IMAGE, IDS = 1 + normal(4, 2, 16, 16), np.zeros((ROWS, 2), np.int32)
COS, SIN = np.cos(normal(2, 2)), np.sin(normal(2, 2))
BYTES, STEP = np.arange(192, dtype=np.uint8).reshape(8, 24) % 3, np.float32([2**-8])
ONE = np.uint8([1])
LENGTHS = [np.ones(ROWS, np.int32), np.int32(2)]
HEADS = {"num_heads": 2}

NODES = {
    "BiasGelu": ([X, BETA], {}),
    "FastGelu": ([X, BETA], {}),
    "BiasSplitGelu": ([X, BETA], {}),
    "SkipLayerNormalization": ([X, SKIP, GAMMA, BETA, BETA], {}),
    "SkipSimplifiedLayerNormalization": ([X, SKIP, GAMMA, BETA], {}),
    "EmbedLayerNormalization": ([IDS, IDS, normal(3, 8), normal(2, 8), normal(1, 8), GAMMA, BETA], {}),
    "FusedConv": ([IMAGE, normal(3, 2, 1, 1), 20 + normal(3)], {"activation": "Relu"}),
    "ConvTransposeWithDynamicPads": ([IMAGE, normal(2, 3, 2, 2), np.int64([0, 1, 0, 0]), normal(3)], {}),
    "FusedGemm": ([X[:, 0], normal(8, 8), BETA], {"activation": "LeakyRelu"}),
    "FusedMatMul": ([X, normal(1, 8, 4)], {"alpha": 0.5}),
    "CDist": ([X[:, 0], normal(4, 8)], {"metric": "euclidean"}),
    "RotaryEmbedding": ([X, IDS, COS, SIN], {}),
    "Attention": ([X, normal(8, 24) / 4, normal(24), None, None, normal(1, 2, 2, 2)], HEADS),
    "MultiHeadAttention": ([X, X / 4, -X, normal(24), None, normal(1, 1, 2, 2)], HEADS),
    "GroupQueryAttention": (
        [X, X[..., :4], X[..., 4:], None, None, *LENGTHS, COS, SIN, None, normal(1, 2, 2, 2), normal(2)],
        HEADS | {"kv_num_heads": 1, "do_rotary": 1},
    ),
    "MatMulNBits": ([X, BYTES[:, :4], 1 + GAMMA**2, None, None, BETA], {"K": 8, "N": 8, "block_size": 8}),
    "GatherBlockQuantized": ([BYTES[:, :8], IDS, normal(8, 1)], {"block_size": 16}),
    "MatMulIntegerToFloat": ([np.tile(BYTES.T, (64, 1)), BYTES, STEP, STEP, None, None, normal(24)], {}),
    "QAttention": ([np.tile(BYTES.T, (64, 1)).reshape(-1, 2, 8), BYTES, normal(24), STEP, 1 + STEP], HEADS),
    "DynamicQuantizeLSTM": (
        [X.swapaxes(0, 1), BYTES[None], BYTES[None, :6], normal(1, 48), *[None] * 4, *[16 * STEP, ONE] * 2],
        {"hidden_size": 6},
    ),
    "DynamicQuantizeMatMul": ([X, BYTES, STEP, None, normal(24)], {}),
}


def as_function(op_type):
    """The node as a function of its float inputs, whose type it leaves open, and those inputs."""
    inputs, options = NODES[op_type]
    floats = [i for i, x in enumerate(inputs) if x is not None and x.dtype == np.float32]
    others = set(range(len(inputs))).difference(floats)
    proto, _ = node_model(op_type, inputs, domain="com.microsoft", opset=1, stored=others, **options)
    for value in proto.graph.input:
        value.ClearField("type")
    return jaxonnx.load(proto), [inputs[i] for i in floats]


@pytest.mark.sweep_except(2)
@pytest.mark.filterwarnings("ignore:.*computes on integers:jaxonnx.ModelWarning")
@pytest.mark.parametrize("op_type", NODES)
def test_half_precision_gradients_add_up_in_float32(op_type):
    model, inputs = as_function(op_type)

    @jax.jit
    def gradients(inputs, weights):
        y, pull = jax.vjp(model, *inputs)
        return pull(jnp.broadcast_to(weights[: y.shape[-1]], y.shape).astype(y.dtype))

    weights = np.resize(np.float32([1, 2, 0.5]) / 64, 32)
    for dtype in (jnp.bfloat16, jnp.float16):
        halves = [x.astype(dtype) for x in inputs]
        expected = gradients([x.astype(np.float32) for x in halves], weights)
        for position, (actual, exact) in enumerate(zip(gradients(halves, weights), expected)):
            error = np.linalg.norm(np.float32(actual) - exact)
            assert error <= 2 * float(jnp.finfo(dtype).eps) * np.linalg.norm(exact), (dtype, position)


@pytest.mark.parametrize("op_type", ["DynamicQuantizeMatMul", "DynamicQuantizeLSTM"])
def test_quantising_an_input_keeps_its_nan(op_type):
    model, (x, *weights) = as_function(op_type)
    spoiled = x.copy()
    spoiled.flat[0] = np.nan
    assert np.isfinite(model(x, *weights)).all()
    assert np.isnan(model(spoiled, *weights)).any()


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_distances_in_parts_under_shard_map(metric):
    points = normal(400, 64)
    model = jaxonnx.load(
        node_model("CDist", [points[:200], points], domain="com.microsoft", opset=1, metric=metric)[0]
    )
    mesh, rows = Mesh(np.array(jax.devices()[:2]), ("rows",)), PartitionSpec("rows")
    sharded = jax.shard_map(model, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    assert_close(jax.jit(sharded)(points, points), spatial.distance.cdist(points, points, metric))
