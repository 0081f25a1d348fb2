"""Values of the everyday operators where ONNX's own cases do not look."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxonnx
from jaxonnx import ops
from jaxonnx._core.registry import REGISTRY
from tests.ops.cases.everyday import CASES
from tests.support import assert_close, assert_matches, normal, run_onnxruntime

INF, NAN = np.inf, np.nan
DECLARED = {o.function: o for registrations in REGISTRY.values() for o in registrations}
FOLDING = [case for case in CASES if DECLARED[inspect.unwrap(case.function)].folds]


def f32(*values):
    return np.array(values, np.float32)


def with_floats(case, dtype):
    return [x.astype(dtype) if getattr(x, "dtype", None) == np.float32 else x for x in case.inputs]


@pytest.mark.sweep_except(20)
@pytest.mark.parametrize("case", FOLDING, ids=str)
def test_folding_stays_on_the_host_and_agrees_with_jax(case):
    folded = jax.tree.leaves(inspect.unwrap(case.function)(*case.inputs, **case.attributes))
    compiled = jax.tree.leaves(case.function(*case.inputs, **case.attributes))
    assert all(isinstance(y, np.ndarray | np.generic) for y in folded)
    assert [jax.dtypes.canonicalize_dtype(y.dtype) for y in folded] == [y.dtype for y in compiled]
    assert_close(compiled, folded)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_floats_keep_their_type(dtype):
    for case in CASES:
        inputs = with_floats(case, dtype)
        if any(getattr(x, "dtype", None) == dtype for x in inputs):
            result = jax.eval_shape(lambda c=case, xs=inputs: c.function(*xs, **c.attributes))
            first = jax.tree.leaves(result)[0].dtype
            assert first == dtype or not jnp.issubdtype(first, jnp.floating), case


def test_narrow_floats_accumulate_in_float32():
    many = np.full(4096, 32, np.float16)
    assert ops.reduce_mean(many, keepdims=0) == 32
    assert ops.reduce_l2(many, keepdims=0) == 2048
    assert ops.cum_sum(np.ones(4096, np.float16), 0)[-1] == 4096
    assert_close(ops.rms_normalization(many * 16, np.ones(1, np.float16)), np.ones(4096))


def test_integer_powers_are_exact():
    bases, exponents = np.array([3, -1, -1, 1, 2, 0, 0]), np.array([19, 65, -3, -5, -1, 64, 0])
    expected = np.array([3**19, -1, -1, 1, 0, 0, 1])
    for power in (ops.pow, inspect.unwrap(ops.pow)):
        assert_close(power(bases, exponents), expected)
        assert_close(power(np.array([3, 10]), f32(19, 0.5)), np.array([3**19, 3]))
    assert_close(ops.pow(f32(-2, -2, 0, 0, 0), f32(3, 0.5, 0, 0.5, -1)), f32(-8, NAN, 1, 0, INF))
    assert_close(ops.pow(2, f32(0.5)), f32(2**0.5))


def test_float_remainders_follow_the_special_cases():
    result = np.asarray(ops.mod(f32(0, -4, 4, 3, 3, INF, 1), f32(-2, 2, -2, INF, -INF, 2, 0)))
    assert_close(result, f32(0, 0, 0, 3, -INF, NAN, NAN))
    assert np.signbit(result[:3]).tolist() == [True, False, True]


def test_clip_defaults_to_the_finite_range_and_keeps_nan():
    assert_close(ops.clip(f32(INF, NAN, -1), 0), f32(np.finfo(np.float32).max, NAN, 0))
    assert_close(ops.clip(f32(0, 5), 3, 1), f32(1, 1))


def test_nan_is_not_lost():
    x = np.zeros((2, 5000), np.float32)
    x[0, 77] = NAN
    for reduce in (ops.reduce_max, ops.reduce_min, ops.reduce_l2, ops.reduce_log_sum_exp):
        assert np.isnan(reduce(x, [1], keepdims=0)).tolist() == [True, False]
    for function in (ops.relu, ops.hard_sigmoid, ops.hard_swish, ops.elu, ops.mish, ops.abs, ops.softmax):
        assert np.isnan(function(f32(NAN))).all()


def test_top_k_breaks_ties_by_index_and_ranks_nan_highest():
    x = f32(-0.0, 0.0, -NAN, 1, -0.0, NAN)
    assert ops.top_k(x, 6)[1].tolist() == [2, 5, 3, 0, 1, 4]
    assert ops.top_k(x, 6, largest=0)[1].tolist() == [0, 1, 4, 3, 2, 5]
    assert ops.top_k(np.array([5, -(2**31), 0], np.int32), 2, largest=0)[1].tolist() == [1, 2]
    assert ops.top_k(np.array([5, 255, 0], np.uint8), 2, largest=0)[1].tolist() == [2, 0]


def test_log_sum_exp_at_the_extremes():
    x = f32(-INF, -INF, 1000, 1000, INF, INF, NAN)
    assert_close(ops.log_cum_sum_exp(x), f32(-INF, -INF, 1000, 1000 + np.log(2), INF, INF, NAN))
    assert_close(ops.reduce_log_sum_exp(x[:6].reshape(3, 2), [1], keepdims=0), f32(-INF, 1000.6931, INF))


def test_activations_are_accurate_in_their_tails():
    x = np.linspace(-60, 60, 41)
    narrow = x.astype(np.float32)
    assert_close(ops.mish(narrow), x * np.tanh(np.logaddexp(x, 0)), atol=0)
    assert_close(ops.softplus(narrow), np.logaddexp(x, 0), atol=0)
    assert_close(ops.sigmoid(narrow), scipy.special.expit(x), atol=0)
    assert_close(ops.gelu(narrow * 100), 100 * x * scipy.special.ndtr(100 * x), atol=1e-7)


def test_variance_survives_a_large_mean():
    x = f32(-1, 1, -1, 1) + 10000
    assert_close(ops.layer_normalization(x, f32(1), epsilon=0.0), f32(-1, 1, -1, 1))


@pytest.mark.parametrize(("tokens", "groups"), [(1, 8), (7, 3), (16, 4), (0, 2)])
@pytest.mark.parametrize("lopsided", [False, True])
def test_grouped_matmul_for_any_balance_of_groups(tokens, groups, lopsided):
    x, weights, bias = normal(tokens, 3), normal(groups, 3, 2), normal(groups, 2)
    chosen = np.random.default_rng(0).integers(lopsided * (groups - 1), groups, (tokens, 2))
    expected = np.einsum("mk,mskn->msn", x, weights[chosen]) + bias[chosen]
    assert_close(ops.grouped_matmul(x, weights, chosen, bias), expected)


def test_einsum_sorts_capitals_first():
    a, b = normal(2, 3), normal(3, 4)
    assert_close(ops.einsum(a, b, equation="aj,jB"), (a @ b).T)


def test_scatter_means_do_not_overflow():
    at = np.zeros((2, 1), int)
    for data, updates, expected in [(2**31 - 1, [2**31 - 1, 2**31 - 2], 2**31 - 2), (-1, [0, 0], -1)]:
        assert ops.scatter_nd(np.array([data]), at, np.array(updates), reduction="mean") == expected
    assert_close(ops.scatter_nd(f32(3e38), at, f32(3e38, 3e38), reduction="mean"), f32(3e38))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min", "mean"])
def test_a_traced_index_out_of_range_drops_its_write(reduction):
    result = ops.scatter_elements(f32(1, 2), jnp.array([2, -3, -4]), f32(7, 0, 9), reduction=reduction)
    assert_close(result, f32(1, 2))


def test_a_traced_index_out_of_range_reads_nan():
    assert_close(ops.gather_elements(f32(1, 2), jnp.array([2, -3, -1])), f32(NAN, NAN, 2))
    losses = ops.negative_log_likelihood_loss(np.ones((3, 2)), jnp.array([2, -1, 1]), reduction="none")
    assert_close(losses, f32(NAN, NAN, -1))
    y = ops.grouped_matmul(np.ones((1, 1)), np.ones((2, 1, 1)), jnp.array([[-1, 2, 1]]))
    assert_close(y.ravel(), f32(NAN, NAN, 1))


def test_constant_of_shape_costs_no_memory():
    assert inspect.unwrap(ops.constant_of_shape)([2**18, 2**18]).strides == (0, 0)


def test_range_is_exact_past_float64():
    assert inspect.unwrap(ops.range)(2**62, 2**62 - 3, -2).tolist() == [2**62, 2**62 - 2]


WORDS = np.array([["b", "a"], ["", "c"], ["b", "a"]], object)
EMPTY = np.zeros((0, 4), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Equal", [WORDS, WORDS[0]], {}),
        ("Where", [np.array([True, False]), WORDS, WORDS[1]], {}),
        ("Tile", [WORDS, [1, 2]], {}),
        ("Split", [WORDS, [1, 2]], {"outputs": 2}),
        ("Compress", [WORDS, [False, True]], {"axis": 1}),
        ("GatherElements", [WORDS, [[-1, 1]]], {}),
        ("ScatterND", [WORDS, [[1]], WORDS[:1]], {}),
        ("Unique", [WORDS], {"outputs": 4, "axis": 0, "sorted": 0}),
        ("ReverseSequence", [WORDS, [2, 3]], {}),
        ("Softmax", [EMPTY], {"axis": 0}),
        ("Hardmax", [EMPTY], {}),
        ("Gemm", [EMPTY, EMPTY, normal(4)], {"transA": 1}),
        ("CumSum", [EMPTY, 0], {"exclusive": 1}),
        ("TopK", [EMPTY, [2]], {"outputs": 2}),
        ("LayerNormalization", [EMPTY, normal(4)], {}),
        ("NonZero", [EMPTY], {}),
        ("ReduceMean", [np.array([[-7, 2], [7, 2]], np.int32), [1]], {}),
        ("ReduceL2", [np.array([[-7, 2], [3, 4]], np.int32), [1]], {}),
        ("LRN", [normal(1, 2, 2, 2)], {"size": 7, "alpha": 0.5}),
    ],
)
def test_strings_empty_tensors_and_integers_match_onnxruntime(op_type, inputs, options):
    assert_matches(run_onnxruntime, op_type, inputs, **options)


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression_matches_onnxruntime(centred):
    inputs = [np.abs(normal(2, 60, 4)), normal(2, 3, 60), [9], f32(0.3), f32(-0.2)]
    assert_matches(run_onnxruntime, "NonMaxSuppression", inputs, center_point_box=centred)


def test_value_shaped_operators_say_why_they_cannot_be_compiled():
    with pytest.raises(jaxonnx.Error, match="outside jit"):
        jax.jit(ops.non_zero)(f32(1, 0))
    assert jax.jit(lambda x: ops.compress(x, [False, True]))(f32(1, 2, 3)).tolist() == [2]
    assert ops.non_zero(3.0).shape == (0, 1)


M = normal(2, 3)


@pytest.mark.parametrize(
    ("function", "inputs", "attributes", "message"),
    [
        (ops.gelu, [M], {"approximate": "fast"}, "approximate='fast'"),
        (ops.swiglu, [M, M[0]], {}, "equal shapes"),
        (ops.prelu, [M[0], M], {}, "broadcasts to"),
        (ops.gemm, [M[:1], M.T, normal(2, 2)], {}, "broadcasts to"),
        (ops.einsum, [M], {"equation": "ij,jk"}, "one term"),
        (ops.reduce_sum, [M, [1, -1]], {}, "no axis twice"),
        (ops.top_k, [M, 4], {}, "k=4"),
        (ops.range, [0, 5, 0], {}, "one that ends"),
        (ops.split, [M, [1, 1]], {"axis": 1}, "add up to 3"),
        (ops.split, [normal(5)], {"num_outputs": 4}, "add up to 5"),
        (ops.tile, [M, [2]], {}, "each of the 2 axes"),
        (ops.pad, [M, [0, -2, 0, -2]], {}, "no more cut off"),
        (ops.pad, [EMPTY, [1, 0, 0, 0]], {"mode": "edge"}, "an element to copy"),
        (ops.group_normalization, [M, M[0], M[0]], {"num_groups": 2}, "a divisor"),
        (ops.gather_elements, [M, [[2]]], {}, "index 2"),
        (ops.scatter_nd, [M, [[0]], M[0]], {}, "updates of shape"),
        (ops.scatter_nd, [M, [[-3]], M[:1]], {}, "index -3"),
        (ops.tensor_scatter, [M, M[:, :2], [0, 2]], {"axis": 1}, "write index 2"),
        (ops.softmax_cross_entropy_loss, [M, [0, -100]], {}, "label -100"),
        (ops.reverse_sequence, [M, [1, 3, 1]], {}, "length 3"),
        (ops.compress, [M, [False, False, True]], {"axis": 0}, "past the 2 slices"),
        (ops.dropout, [M, 1.5, True], {}, "ratio=1.5"),
    ],
)
def test_invalid_calls_are_refused(function, inputs, attributes, message):
    with pytest.raises(jaxonnx.Error, match=message):
        function(*inputs, **attributes)
