"""The window families and matrix products add up in float32, keep NaN, and divide exactly."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, normal, parse

PEAK = 1 - np.abs(np.arange(4096) - 2048).reshape(1, 1, -1).clip(0, 1)


def shared(function):
    """`function` over a batch of its first argument, with the same second one."""
    return jax.vmap(function, (0, None))


def grouped(x, w, b):
    return ops.grouped_matmul(x, w, np.arange(len(x) * 600).reshape(-1, 600) // 4096, b)


def cropped(x, roi):
    return ops.resize(
        x, roi, sizes=[4096], mode="linear", coordinate_transformation_mode="tf_crop_and_resize"
    )


LONG_SUMS = {
    "Conv": (ops.conv, (1, 1, 64, 64), (2, 1, 1, 1), (2,)),
    "depthwise Conv": (partial(ops.conv, group=2), (1, 2, 66, 66), (2, 1, 3, 3), (2,)),
    "Conv's bias under vmap": (shared(lambda x, b: ops.conv(x, x, b)), (4096, 1, 1, 1), (1,)),
    "ConvTranspose": (partial(ops.conv_transpose, strides=[2]), (1, 1, 4096), (1, 2, 3), (2,)),
    "ConvTranspose under vmap": (shared(lambda w, x: ops.conv_transpose(x, w)), (4096, 1, 1, 1), (1, 1, 2)),
    "MaxPool": (lambda x: ops.max_pool(x * PEAK.astype(x.dtype), kernel_shape=[1500]), (1, 1, 4096)),
    "AveragePool": (partial(ops.average_pool, kernel_shape=[1000], dilations=[2]), (1, 1, 4096)),
    "nearest Resize": (partial(ops.resize, sizes=[90, 4097]), (2, 3)),
    "a traced crop": (lambda x, roi: cropped(x, roi / 2), (3,), (2,)),
    "constant Pad": (lambda x, value: ops.pad(x, [4096, 5], value), (4096,), ()),
    **{
        f"{mode} Pad": (partial(ops.pad, pads=[4096, 5], mode=mode), (3,))
        for mode in ("edge", "reflect", "wrap")
    },
    "STFT": (lambda x, window: ops.stft(x, 1, window), (1, 4096), (2,)),
    "MatMul": (ops.matmul, (4096, 1, 1, 2), (1, 3, 2, 1)),
    "MatMul under vmap": (shared(ops.matmul), (4096, 2), (2,)),
    "Gemm": (ops.gemm, (4096, 2), (2, 2), (2,)),
    "GroupedMatMul": (grouped, (7, 2), (600, 2, 2), (600, 2)),
    "Einsum's lone axis": (partial(ops.einsum, equation="ij,k->ik"), (2, 4096), (3,)),
    "Einsum's broadcast": (partial(ops.einsum, equation="...i,...i->...i"), (4096, 2), (1, 2)),
    "Einsum's summed broadcast": (partial(ops.einsum, equation="ij,jk"), (2, 4096), (1, 3)),
    "Einsum's summed ellipsis": (partial(ops.einsum, equation="...i->i"), (4096, 2)),
}


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("name", LONG_SUMS)
def test_half_precision_gives_float32s_values_and_gradients(name):
    function, *shapes = LONG_SUMS[name]

    def derivatives(dy, *inputs):
        y, vjp = jax.vjp(function, *inputs)
        return y, *vjp(dy)

    def positive(shape):  # and exact in every type
        return (np.abs(np.round(normal(*shape) * 4)).clip(0, 7) + 4) / np.float32(8)

    inputs = list(map(positive, shapes))
    inputs.insert(0, positive(jax.eval_shape(function, *inputs).shape) / 16)
    types = (np.float32, jnp.bfloat16, np.float16)
    run = jax.jit(lambda typed: [derivatives(*operands) for operands in typed])
    expected, *halves = run([[x.astype(dtype) for x in inputs] for dtype in types])
    for dtype, results in zip(types[1:], halves):
        assert {result.dtype for result in results} == {np.dtype(dtype)}
        assert_close(results, expected, float(jnp.finfo(dtype).eps), 1e-4)


def test_a_pixel_that_wins_a_few_windows_loses_no_small_share():
    x, dy = jnp.bfloat16([[[0, 0, 0, 0, 1, 0, 0, 0, 0]]]), jnp.bfloat16([[[1, 1, 256, 1, 1]]])
    assert jax.vjp(partial(ops.max_pool, kernel_shape=[5]), x)[1](dy)[0][0, 0, 4].item() == 260


def test_a_matrix_product_keeps_half_precision_operands():
    x = jnp.ones((2, 3, 3), jnp.bfloat16)
    for product in (ops.matmul, partial(ops.einsum, equation="...ij,...jk->...ik")):
        assert "(tensor<2x3x3xbf16>, tensor<2x3x3xbf16>)" in jax.jit(product).lower(x, x).as_text()


@pytest.mark.parametrize(
    "pool",
    [
        partial(ops.max_pool, kernel_shape=[2, 2], strides=[2, 2]),
        partial(ops.max_pool, kernel_shape=[2, 1], strides=[2, 1]),
        partial(ops.max_pool, kernel_shape=[3, 3]),
        partial(ops.max_pool, kernel_shape=[128, 128]),
        partial(ops.lp_pool, kernel_shape=[2, 2], p=1),
        *(ops.global_max_pool, ops.global_lp_pool, ops.global_average_pool),
    ],
)
def test_pooling_keeps_a_nan_before_a_sum(pool):
    total = jax.jit(lambda x: pool(x).sum())
    for place in [(0, 0, 0, 0), (0, 1, 5, 7)]:
        x = normal(1, 2, 128, 128)
        x[place] = np.nan
        assert np.isnan(total(x))


@pytest.mark.parametrize("before", ["Identity(x)", "Conv(x, w)"])
@pytest.mark.parametrize("pool", ["GlobalAveragePool", "AveragePool<kernel_shape=[41]>"])
def test_the_mean_of_ones_is_one(before, pool):
    text = f"g (float[2,2,41] x) => (float[2,2,1] y) {{ a = {before} y = {pool}(a) }}"
    model = jaxonnx.load(parse(text, w=np.eye(2, dtype=np.float32)[..., None]))
    assert np.array_equal(model(np.ones((2, 2, 41), np.float32)), np.ones((2, 2, 1)))
