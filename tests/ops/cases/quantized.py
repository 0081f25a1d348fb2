import ml_dtypes
import numpy as np

from jaxonnx import ops
from tests.ops.cases import Case
from tests.support import normal


def f32(values):
    return np.array(values, np.float32)


def random_integers(*shape, dtype=np.uint8, seed=0):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max + 1, shape).astype(dtype)


def scales(*shape, dtype=np.float32):
    return np.asarray(0.01 + 0.02 * abs(normal(*shape)), dtype)


MATRIX, SCALE = normal(2, 3), np.array(0.05, np.float32)
QUANTISED, ZERO = np.arange(6, dtype=np.uint8).reshape(2, 3), np.array(2, np.uint8)
IMAGE, FILTERS = np.arange(24, dtype=np.uint8).reshape(1, 2, 3, 4), QUANTISED.reshape(3, 2, 1, 1)

CASES = [
    Case(ops.cast, (MATRIX,), {"to": np.float64}),
    Case(ops.cast_like, (MATRIX, normal(1))),
    Case(ops.bit_cast, (MATRIX,), {"to": np.int32}),
    Case(ops.quantize_linear, (MATRIX, SCALE, ZERO)),
    Case(ops.dequantize_linear, (QUANTISED, normal(2, 2)), {"block_size": 2}),
    Case(ops.dynamic_quantize_linear, (MATRIX,)),
    Case(ops.matmul_integer, (QUANTISED, QUANTISED.T, ZERO)),
    Case(ops.qlinear_matmul, (QUANTISED, SCALE, ZERO, QUANTISED.T, SCALE, ZERO, SCALE, ZERO)),
    Case(ops.conv_integer, (IMAGE, FILTERS, ZERO)),
    Case(ops.qlinear_conv, (IMAGE, SCALE, ZERO, FILTERS, SCALE, ZERO, SCALE, ZERO)),
    Case(ops.pack, (QUANTISED,), {"bits": 3}),
    Case(ops.unpack, (QUANTISED, 14), {"radix": 3, "group_size": 5}),
    Case(ops.dequantize_packed, (np.arange(18, dtype=np.uint8),), {"format": "gguf:q4_0", "shape": [32]}),
]
