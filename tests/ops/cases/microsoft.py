import numpy as np

from tests.ops.cases import Case
from tests.ops.cases.quantized import random_integers, scales
from tests.support import normal

X, SKIP, GAMMA, BETA = normal(2, 3, 4), normal(1, 3, 4), normal(4), normal(4, seed=1)
IMAGE, IDS = normal(1, 2, 3, 3), np.int32([[0, 2, 1], [1, 1, 2]])
COS, SIN, HEADS = np.cos(normal(4, 1)), np.sin(normal(4, 1)), {"num_heads": 2}
STEP, ZERO = np.float32([0.02]), np.uint8([3])
ROWS, WEIGHTS = random_integers(2, 3, 4) % 8, random_integers(4, 12) % 8
RANGE = (STEP, ZERO)
QUANTISED = (random_integers(1, 2, 3, 3), *RANGE)
MATRICES = (random_integers(2, 4), *RANGE, random_integers(4, 2), *RANGE)


def case(op_type, *inputs, fixed=(), **attributes):
    return Case(f"com.microsoft::{op_type}", inputs, attributes, fixed)


CASES = [
    *(case(name, X) for name in ("Gelu", "QuickGelu")),
    *(case(name, X, BETA) for name in ("BiasGelu", "FastGelu", "BiasSplitGelu")),
    # Their statistics are float32, which is too coarse for finite differences.
    case("SkipLayerNormalization", X, SKIP, GAMMA, BETA, -BETA, output_count=1),
    case("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BETA, output_count=1),
    case("EmbedLayerNormalization", IDS, IDS % 2, normal(3, 4), normal(5, 4), normal(2, 4), GAMMA, BETA),
    case("GridSample", IMAGE, normal(1, 2, 2, 2) / 2),
    case("FusedConv", IMAGE, normal(2, 2, 2, 2), normal(2), normal(1, 2, 2, 2), activation="Relu"),
    case("ConvTransposeWithDynamicPads", IMAGE, normal(2, 1, 2, 2), [0, 1, 0, 0], normal(1), strides=(2, 1)),
    case("FusedGemm", X[0], normal(4, 4), BETA, activation="Tanh"),
    case("FusedMatMul", X, SKIP, alpha=0.5, trans_b=1),
    case("CDist", X[0], X[1], metric="euclidean"),
    case("RotaryEmbedding", X, IDS, COS, SIN),
    case("Attention", X, normal(4, 12) / 2, normal(12), np.int32([4, 2]), normal(2, 2, 2, 1, 2), **HEADS),
    case("MultiHeadAttention", X, X[::-1] / 2, -X, normal(12), None, normal(1, 1, 3, 3), **HEADS),
    case(
        "GroupQueryAttention",
        *(X, *normal(2, 2, 3, 2), *normal(2, 2, 1, 1, 2), np.int32([3, 2]), 4, COS, SIN),
        *(None, None, normal(2)),
        **HEADS,
        kv_num_heads=1,
        do_rotary=1,
    ),
    case("DequantizeLinear", ROWS, scales(3), random_integers(3) % 8),
    case("MatMulNBits", X, random_integers(4, 1, 4), scales(4, 1), None, None, BETA, k=4, n=4, block_size=8),
    case("GatherBlockQuantized", random_integers(3, 8), IDS, scales(3, 1), block_size=16),
    case("MatMulIntegerToFloat", ROWS, WEIGHTS, STEP, scales(12), ZERO, None, normal(12)),
    case("QAttention", ROWS, WEIGHTS, normal(12), STEP, 1 + scales(12), None, ZERO, ZERO, **HEADS),
    # No gradient passes what is quantised as the operator runs: the input, and each `h` but the last.
    case("DynamicQuantizeMatMul", X, WEIGHTS, scales(12), ZERO, normal(12), fixed=(0,)),
    case(
        "DynamicQuantizeLSTM",
        *(SKIP, WEIGHTS[None], WEIGHTS[None, :3], normal(1, 24), None, *normal(2, 1, 3, 3), None),
        *(4 * STEP, ZERO) * 2,
        fixed=(0, 5),
    ),
    case("QuantizeLinear", X, *RANGE),
    case("QGemm", *MATRICES, None, *RANGE),
    case("QLinearConv", *QUANTISED, random_integers(2, 3, 1, 1), *RANGE, 100 * STEP, ZERO, channels_last=1),
    *(case(name, *QUANTISED, *QUANTISED, 4 * STEP, ZERO) for name in ("QLinearAdd", "QLinearMul")),
    *(case(f"QLinear{name}", *QUANTISED, *RANGE) for name in ("Sigmoid", "LeakyRelu", "GlobalAveragePool")),
    case("QLinearSoftmax", *QUANTISED, *RANGE, opset=13),
    case("QLinearAveragePool", *QUANTISED, *RANGE, kernel_shape=(2, 2)),
    case("QLinearConcat", *RANGE, *QUANTISED, *QUANTISED, axis=1),
    case("QLinearWhere", IMAGE > 0, *QUANTISED, QUANTISED[0] // 2, *RANGE, *RANGE),
    case("NhwcMaxPool", QUANTISED[0], kernel_shape=(2, 2)),
]
