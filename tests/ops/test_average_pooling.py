import jax
import numpy as np
import pytest

from jaxonnx import ops
from tests.support import assert_close, assert_matches, normal, run_onnxruntime


@pytest.mark.parametrize("op_type", ["AveragePool", "LpPool", "MaxPool"])
@pytest.mark.parametrize("opset", [7, 11])
def test_old_revisions(op_type, opset):
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
    assert_matches(run_onnxruntime, op_type, [normal(1, 2, 6, 5)], opset=opset, **window)


def test_the_overhang_is_not_counted_even_with_padding():
    x = np.float32([[[3, 6, 9, 12]]])
    y = ops.average_pool(x, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1)
    assert_close(y, [[[9 / 3, 27 / 3, 12 / 2]]])


def test_float16_sums_do_not_overflow():
    x = np.full((1, 1, 20, 20), 60000, np.float16)
    for y in (ops.global_average_pool(x), ops.average_pool(x, kernel_shape=[20, 20])):
        assert y.dtype == np.float16
        assert y.item() == 60000


def test_the_first_tie_takes_the_gradient():
    gradient = jax.grad(lambda x: ops.global_max_pool(x).sum())(np.float32([[[1, 2, 2], [0, np.nan, 5]]]))
    assert_close(gradient, [[[0.0, 1, 0], [0, 1, 0]]])


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_derivative_at_zero(p):
    x = np.float32([[[0, 0, 0, -2]]])
    assert_close(jax.grad(lambda x: ops.lp_pool(x, kernel_shape=[2], p=p).sum())(x), [[[0.0, 0, 0, -1]]])
