import pickle
import re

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


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("declared", ["B, L, 4", "MatMul_0, MatMul_1, 4", ""])
def test_every_length_is_right_and_each_bucket_compiles_once(declared):
    proto = parse(ATTENTION.format(declared), **CONSTANTS)
    encode = jaxonnx.load(proto).bucketed(BUCKETS)
    with count_compilations() as compiled:
        results = [encode(*feeds(length).values()) for length in range(1, 17)]
    assert len(compiled) == 4  # two buckets, and the exact shapes of the first two calls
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


def test_traced_inputs_are_not_padded_since_they_cannot_be_compared():
    encode = jaxonnx.load(PROTO).bucketed(BUCKETS, fill={"mask": 1})
    assert_close(jax.jit(encode)(*feeds(3).values()), run_onnxruntime(PROTO, feeds(3)))


def test_gradients_pass_through():
    model, (x, mask) = jaxonnx.load(PROTO), feeds(3).values()
    ours, expected = (
        jax.grad(lambda x, f=f: f(x, mask)[0].sum())(x) for f in (model.bucketed(BUCKETS), model)
    )
    assert_close(ours, expected)


def reduction(op_type):
    return jaxonnx.load(parse(f"g (float[n] x) => (float y) {{ y = {op_type}<keepdims = 0>(x) }}"))


@pytest.mark.parametrize(
    ("op_type", "harmless", "harmful"),
    [
        ("ReduceMean", [0, 0, 0], [3, 3, 3]),
        ("ReduceMean", [np.nan, 1, 1], [1, 1, 1]),
        ("ReduceMean", [-1, 0, 1], [1, 0, 1]),
        ("ReduceMean", [1] * 4093, [1] * 2000),
        ("ReduceMax", [1, 2, 3], [-1, -2, -3]),
        ("ReduceMax", [-1, 2, 3], [-1, -2, -3]),
        ("ReduceProd", [0, 2, 3], [1, 2, 3]),
    ],
)
def test_calls_that_hide_the_padding_do_not_vouch_for_one_that_shows_it(op_type, harmless, harmful):
    padded = reduction(op_type).bucketed({"n": [8, 4096]})
    padded(np.float32(harmless))
    padded(np.float32([*harmless, np.mean(harmless)]))
    with pytest.raises(jaxonnx.InvalidError, match="changes the output"):
        padded(np.float32(harmful))


def test_lengths_that_fit_a_stride_do_not_vouch_for_others():
    text = "g (float[1, 1, L] x) => (float[1, 1, M] y) { y = AveragePool<{}, ceil_mode=1>(x) }"
    pool = jaxonnx.load(parse(text.replace("{}", "kernel_shape=[3], strides=[3]"))).bucketed({"L": [12]})
    for length in (3, 6, 9):
        pool(normal(1, 1, length))
    with pytest.raises(jaxonnx.InvalidError, match="changes the output"):
        pool(normal(1, 1, 7))


def test_values_that_padding_cannot_change_are_accepted_and_stop_compiling():
    """A maximum of positive values needs no mask."""
    largest = reduction("ReduceMax").bucketed({"n": [16]})
    assert [largest(np.arange(n, dtype=np.float32) + 4) for n in (2, 3)] == [5, 6]
    with count_compilations() as compiled:
        assert [largest(np.arange(n, dtype=np.float32) + 4) for n in (7, 12)] == [10, 15]
    assert not compiled


def test_a_model_that_only_other_values_would_upset_stays_right_and_says_that_it_compiles():
    largest = reduction("ReduceMax").bucketed({"n": [16]})
    with pytest.warns(jaxonnx.ModelWarning, match="compiles for every length") as caught:
        assert [largest(np.arange(n, dtype=np.float32) - 1) for n in range(3, 12)] == [*range(1, 10)]
    assert len(caught) == 1


def test_the_fill_has_the_declared_type_and_not_the_callers():
    assert reduction("ReduceMin").bucketed({"n": [4]}, fill={"x": np.inf})([3, 2, 5]) == 2


@pytest.mark.parametrize("check", [True, False])
def test_under_jit_inputs_may_be_closed_over_or_lists_of_tracers(check):
    total = reduction("ReduceSum").bucketed({"n": [4]}, check=check)
    assert jax.jit(lambda a: a * total(np.float32([1, 2, 3])) + total([a, a, 1.0]))(2.0) == 17


def test_strings_are_padded_with_empty_ones():
    doubled = jaxonnx.load(parse("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    padded = doubled.bucketed({"n": [4]})
    assert [padded(["a", "b", "c"][:n]).tolist()[-1] for n in (1, 2, 3)] == ["aa", "bb", "cc"]


def test_it_pickles_with_its_options():
    smallest = reduction("ReduceMin").bucketed({"n": [4]}, fill={"x": 1.5}, check=False)
    stored = pickle.dumps(smallest)
    assert pickle.loads(stored)([3, 2, 5]) == 1.5 and b"buckets" not in stored  # no private module's name


# Steps from `a` to `b`, both (1, 2, L). `mask` is (1, 1, L).
MASKED_STEPS = [
    "b = Tanh(a)",
    "b = Add(a, half)",
    "b = CumSum(a, last)",
    "k = Mul(a, mask)  b = Conv<pads=[1, 1]>(k, w)",
    "k = Mul(a, mask)  s = ReduceSum(k, axes)  n = ReduceSum(mask, axes)  m = Div(s, n)  b = Sub(a, m)",
    "s = Cast<to=9>(mask)  k = Where(s, a, lowest)  b = Softmax(k)",
]
UNMASKED_STEPS = [
    "m = ReduceMean(a, axes)  b = Sub(a, m)",
    "m = ReduceMax(a, axes)  b = Mul(a, m)",
    "m = ReduceMin(a, axes)  b = Add(a, m)",
    "m = ReduceSum(a, axes)  b = Add(a, m)",
    "b = Softmax(a)",
    "b = CumSum<reverse=1>(a, last)",
    "b = Conv<pads=[1, 1]>(a, w)",
    "b = MaxPool<kernel_shape=[2], pads=[0, 1]>(a)",
]
STORED = {"half": np.float32(0.5), "lowest": np.float32(-1e9), "last": 2, "axes": [2], "w": normal(2, 2, 3)}
VALUES = [np.zeros_like, np.ones_like, np.abs, lambda x: -np.abs(x), lambda x: x / 1000, lambda x: x]


def chain(steps):
    def numbered(i, step):
        return re.sub(r"\b[abkmns]\b", lambda name: {"a": f"b{i}"}.get(name[0], f"{name[0]}{i + 1}"), step)

    nodes = " ".join(numbered(i, step) for i, step in enumerate(steps))
    signature = f"g (float[1, 2, L] b0, float[1, 1, L] mask) => (float[1, 2, L] b{len(steps)})"
    return parse(f"{signature} {{ {nodes} }}", **STORED)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(i, marks=pytest.mark.sweep) for i in range(4, 24))]
)
def test_random_graphs_in_random_call_orders_give_what_exact_shapes_do_or_an_error(seed):
    rng, is_masked = np.random.default_rng(seed), seed % 4 == 0
    steps = [*rng.choice(MASKED_STEPS, rng.integers(2) + is_masked * 2)]
    steps += [] if is_masked else [rng.choice(UNMASKED_STEPS)]
    proto = chain(rng.permutation(steps))
    padded = jaxonnx.load(proto).bucketed({"L": [4, 8]})
    for call in range(20):
        length = rng.choice([1, 2, 3, 6, 7, 8])
        x = VALUES[rng.integers(len(VALUES))](normal(1, 2, length, seed=call))
        given = {"b0": x, "mask": np.ones((1, 1, length), np.float32)}
        (expected,) = run_onnxruntime(proto, given)
        try:
            y = padded(*given.values())
        except jaxonnx.InvalidError as error:
            assert not is_masked and "changes the output" in str(error)
        else:
            assert_close(y, expected, atol=1e-3 * np.abs(expected).max() + 1e-6)


@pytest.mark.parametrize(
    ("buckets", "options", "inputs", "message"),
    [
        (BUCKETS, {}, feeds(17), "at most the largest bucket, 16"),
        (BUCKETS, {}, feeds(3) | {"mask": feeds(2)["mask"]}, "'L' of size 2 in 'mask', expected 3"),
        ({"l": [4]}, {}, {}, "no free axis 'l'.*Did you mean 'L'"),
        ({"L": []}, {}, {}, "at least one size"),
        (BUCKETS, {"fill": {"masks": 0}}, {}, "Did you mean 'mask'"),
        ([4, 16], {}, {}, "expected a dict of sizes"),
        ({"L": None}, {}, {}, "expected a list of integers"),
        ({"L": [4.5]}, {}, {}, "expected a list of integers"),
        (BUCKETS, {"fill": 3}, {}, "expected a dict of values"),
        (
            BUCKETS,
            {"fill": {"mask": 7.5}},
            {},
            "7.5 as the fill of 'mask', expected one value that int64 holds",
        ),
        (BUCKETS, {"fill": {"x": [0, 1]}}, {}, "expected one value"),
        (BUCKETS, {"fill": {"x": None}}, {}, "expected one value"),
        (BUCKETS, {"check": "no"}, {}, "expected True or False"),
        (BUCKETS, {}, feeds(3) | {"x": normal(3, 4)}, r"input 'x': found float32\[3,4\]"),
    ],
)
def test_mistakes(buckets, options, inputs, message):
    with pytest.raises(jaxonnx.InvalidError, match=message):
        jaxonnx.load(PROTO).bucketed(buckets, **options)(*inputs.values())
