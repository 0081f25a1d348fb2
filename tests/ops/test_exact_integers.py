"""Integer means, and int64 operands in JAX's 32-bit mode. Python's integers are the oracle."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_matches, called_at_free_sizes, parse, run_onnxruntime

TYPES = [np.int32, np.int64]
TYPES += [
    pytest.param(dtype, marks=pytest.mark.sweep) for dtype in (np.int8, np.uint16, np.uint32, np.uint64)
]
i64 = np.int64


def large(dtype, *shape):
    """Values near the type's highest in the first item, and near its lowest in the second."""
    info, noise = np.iinfo(dtype), np.random.default_rng(0).integers(0, 50, shape).astype(dtype)
    return np.stack([info.max - noise, info.min + noise])


def mean(values):
    return int(Fraction(sum(np.ravel(values).tolist()), np.size(values)))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_mean_of_integers_is_exact(dtype):
    x = large(dtype, 1, 10)
    whole = [mean(item) for item in x]
    with jax.enable_x64(x.itemsize == 8):
        results = [
            jax.vmap(ops.reduce_mean)(x),
            ops.global_average_pool(x),
            ops.average_pool(x, kernel_shape=[10]),
            ops.mean(*x.T),
        ]
        assert [(y.dtype, y.ravel().tolist()) for y in results] == [(dtype, whole)] * 4
        padded = ops.average_pool(x, kernel_shape=[3], pads=[1, 1])
        assert padded[:, 0].tolist() == [
            [mean(row[max(i - 1, 0) : i + 2]) for i in range(10)] for (row,) in x
        ]


@pytest.mark.parametrize("stored", [True, False])
def test_the_mean_of_int64_timestamps_in_a_model_is_exact(stored):
    times = 1_700_000_000 * 10**9 + np.arange(11) * 3
    text = f"""g ({"" if stored else "int64[11] offsets"}) => (int64 y) {{
        t = Add(start, offsets) m = ReduceMean<keepdims = 0>(t) y = Sub(m, start) }}"""
    offsets = {"offsets": times - times[0]}
    model = jaxonnx.load(parse(text, start=times[0], **offsets if stored else {}))
    assert model(*() if stored else offsets.values()) == 15


def test_the_mean_of_a_large_image_is_exact_at_free_sizes_too():
    x = np.full((1, 1, 300, 300), 2**31 - 2, np.int32)
    for function in (ops.reduce_mean, ops.global_average_pool):
        assert called_at_free_sizes(function, ["1, 1, h, w"], [[x]])[0].item() == 2**31 - 2


@pytest.mark.parametrize("count", [2**15, 2**15 + 1, 2**16])
def test_the_mean_of_white_is_white_whether_or_not_its_sum_fits_32_bits(count):
    assert ops.reduce_mean(np.full(count, 65535, np.uint16)).tolist() == [65535]


def test_a_scattered_mean_of_many_integers_is_exact():
    updates, indices = np.full(70_000, 69_999, np.int32), np.zeros(70_000, np.int32)
    assert ops.scatter_elements(np.int32([69_999, -3]), indices, updates, reduction="mean").tolist() == [
        69_999,
        -3,
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
@pytest.mark.parametrize("stored", [(1,), (0, 1)])
def test_the_mean_of_nothing_is_that_of_onnx_runtime(dtype, stored):
    assert_matches(run_onnxruntime, "ReduceMean", [np.zeros((0, 3), dtype), [0]], stored=stored)


OVERFLOWS = {
    "add": lambda: ops.add(i64([2**31 - 1]), 1),
    "numbers": lambda: ops.mul(100_000, 100_000),
    "lists": lambda: ops.mul([100_000], [100_000]),
    "with an earlier result": lambda: ops.mul(ops.add(i64([99_999]), 1), i64([100_000])),
    "unsigned": lambda: ops.sub(np.uint64([0]), np.uint64([1])),
    "neg": lambda: ops.neg(i64([-(2**31)])),
    "pow": lambda: ops.pow(i64([10]), np.float32([10])),
    "shift": lambda: ops.bit_shift(np.uint64([1]), np.uint64([40]), direction="LEFT"),
    "reduce_sum": lambda: ops.reduce_sum(i64([2**30] * 4)),
    "reduce_prod": lambda: ops.reduce_prod(i64([2**16] * 2)),
    "cum_sum": lambda: ops.cum_sum(i64([2**30] * 4), 0),
    "matmul": lambda: ops.matmul(i64([[2**16]]), i64([[2**16]])),
    "scatter": lambda: ops.scatter_elements(i64([2**30]), [0], i64([2**30]), reduction="add"),
    "cast": lambda: ops.cast(jnp.float32(1e10), to=np.int64),
    "cast_like": lambda: ops.cast_like(np.float32(1e10), i64(0)),
    "closed over in jit": jax.jit(lambda: ops.mul(i64([100_000]), i64([100_000]))),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_int64_result_that_does_not_fit_is_an_error(name):
    with pytest.raises(jaxonnx.InvalidError, match=r"does not fit.*enable_x64"):
        OVERFLOWS[name]()


def test_an_int64_result_that_fits_is_exact_whatever_came_between():
    results = [
        ops.gemm(i64([[2**20]]), i64([[2**20]]), i64([[5]]), alpha=2.0**-20),
        ops.reduce_l2(i64([3 * 2**26, 4 * 2**26 + 5])),
        ops.mod(i64([-7]), 2**40, fmod=1),
    ]
    assert [(y.dtype, y.item()) for y in results] == [(np.int32, n) for n in (2**20 + 5, 5 * 2**26 + 4, -7)]


def test_int32_operands_wrap_as_int32_does():
    assert ops.add(np.int32([2**31 - 1]), 1).tolist() == [-(2**31)]


@pytest.mark.parametrize(
    ("opset", "parts", "size", "length"),
    [(13, 2, "2*h", 6), (18, 2, "2*h", 6), (18, 3, "3*h", 6), (18, 2, "n", 7)],
)
def test_equal_split_on_a_free_axis(opset, parts, size, length):
    names, x = "abc"[:parts], np.arange(length, dtype=np.float32)
    attribute = f"<num_outputs = {parts}>" if opset >= 18 else ""
    outputs = ", ".join(f"float[?] {name}" for name in names)
    proto = parse(f"g (float[n] x) => ({outputs}) {{ {', '.join(names)} = Split{attribute}(x) }}", opset)
    (found,) = called_at_free_sizes(jaxonnx.load(proto), [size], [[x]])
    assert [y.tolist() for y in found] == [y.tolist() for y in run_onnxruntime(proto, {"x": x})]
