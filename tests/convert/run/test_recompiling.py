"""The warning for a model that compiles at every call. Any warning that a test does not expect fails it."""

import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import parse


def model_of(shape="batch,length"):
    return jaxonnx.load(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}"))


def sweep(function, lengths):
    for length in lengths:
        function(np.zeros((2, length), np.float32))


def test_many_shapes_in_a_row_warn_once_with_the_axis_and_a_call_that_works():
    model = model_of()
    sweep(model, range(3, 10))
    with pytest.warns(jaxonnx.ModelWarning) as caught:
        sweep(model, range(10, 13))
    (message,) = (str(warning.message) for warning in caught)
    assert "'length' (axis 1 of input 'x') from 3 to 10" in message and "batch" not in message
    assert "model.bucketed({'length': [16, 32, 64]})" in message and "cache" in message


def test_an_axis_without_a_name_under_the_user_s_jit():
    with pytest.warns(
        jaxonnx.ModelWarning, match=r"differ in axis 1 of input 'x' from 1 to 8\. Pad"
    ) as caught:
        sweep(jax.jit(model_of("?,?")), range(1, 9))
    assert "bucketed" not in str(caught[0].message)


def test_shapes_that_are_used_again_do_not_warn():
    model = model_of()
    sweep(model, [1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 1, 2])
    assert model(np.ones((1, 1), np.float32)) == -1


def test_buckets_do_not_warn_however_many():
    padded = model_of().bucketed({"length": range(2, 20, 2)})
    sweep(padded, range(1, 18, 2))
    assert padded(np.ones((2, 1), np.float32)).tolist() == [[-1], [-1]]
