import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, count_compilations, normal, parse, run_onnxruntime

ATTENTION = """g (float[B, L, 4] x, int64[B, L] mask) => (float[{}] y, float[B, 4] pooled) {{
    t = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(x, t)  seen = Cast<to=9>(mask)
    keys = Unsqueeze(seen, one)  hidden = Where(keys, scores, lowest)  weights = Softmax(hidden)
    y = MatMul(weights, x)  pooled = Gather<axis=1>(y, first) }}"""
CONSTANTS = {"one": [1], "lowest": np.float32(-1e9), "first": 0}
PROTO = parse(ATTENTION.format("B, L, 4"), **CONSTANTS)
BUCKETS = {"L": [4, 16]}


def feeds(length, batch=2):
    return {"x": normal(batch, length, 4), "mask": np.ones((batch, length), np.int64)}


@pytest.mark.parametrize("declared", ["B, L, 4", "MatMul_0, MatMul_1, 4", ""])
def test_every_length_is_right_and_each_bucket_compiles_once(declared):
    proto = parse(ATTENTION.format(declared), **CONSTANTS)
    encode = jaxonnx.load(proto).bucketed(BUCKETS)
    with count_compilations() as compiled:
        results = [encode(*feeds(length).values()) for length in range(1, 17)]
    assert len(compiled) == 3  # two buckets, and the exact shape of the first call
    assert_close(results, [run_onnxruntime(proto, feeds(length)) for length in range(1, 17)])


def test_two_axes():
    encode = jaxonnx.load(PROTO).bucketed({"B": [4], "L": [8]})
    for given in (feeds(3, 4), feeds(8, 1), feeds(5, 2)):
        assert_close(encode(*given.values()), run_onnxruntime(PROTO, given))


def test_an_output_that_is_a_fraction_of_the_input_is_trimmed_to_its_own_length():
    proto = parse(
        "g (float[1, 1, L] x) => (float[1, 1, M] y) { y = MaxPool<kernel_shape=[2], strides=[2]>(x) }"
    )
    pool = jaxonnx.load(proto).bucketed({"L": [16]})
    for x in (normal(1, 1, 15), normal(1, 1, 6)):
        assert_close(pool(x), run_onnxruntime(proto, {"x": x})[0])


def test_padding_that_changes_the_result_is_an_error_every_time_unless_unchecked():
    model, inputs = jaxonnx.load(PROTO), feeds(3).values()
    encode = model.bucketed(BUCKETS, fill={"mask": 1})
    for _ in range(2):
        with pytest.raises(jaxonnx.InvalidError, match="changes the output 'y'"):
            encode(*inputs)
    unchecked = model.bucketed(BUCKETS, fill={"mask": 1}, check=False)(*inputs)[0]
    padded = feeds(4) | {"x": np.pad(feeds(3)["x"], [(0, 0), (0, 1), (0, 0)])}
    assert_close(unchecked, run_onnxruntime(PROTO, padded)[0][:, :3])


def test_traced_inputs_are_not_padded_before_the_check():
    encode = jaxonnx.load(PROTO).bucketed(BUCKETS, fill={"mask": 1})
    assert_close(jax.jit(encode)(*feeds(3).values()), run_onnxruntime(PROTO, feeds(3)))


def test_gradients_pass_through():
    model, (x, mask) = jaxonnx.load(PROTO), feeds(3).values()
    ours, expected = (
        jax.grad(lambda x, f=f: f(x, mask)[0].sum())(x) for f in (model.bucketed(BUCKETS), model)
    )
    assert_close(ours, expected)


@pytest.mark.parametrize(
    ("buckets", "options", "inputs", "message"),
    [
        (BUCKETS, {}, feeds(17), "at most the largest bucket, 16"),
        (BUCKETS, {}, feeds(3) | {"mask": feeds(2)["mask"]}, "'L' of size 2 in 'mask', expected 3"),
        ({"l": [4]}, {}, {}, "no free axis 'l'.*Did you mean 'L'"),
        ({"L": []}, {}, {}, "at least one size"),
        (BUCKETS, {"fill": {"masks": 0}}, {}, "Did you mean 'mask'"),
    ],
)
def test_mistakes(buckets, options, inputs, message):
    with pytest.raises(jaxonnx.InvalidError, match=message):
        jaxonnx.load(PROTO).bucketed(buckets, **options)(*inputs.values())
