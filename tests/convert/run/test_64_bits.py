"""int64 stays exact inside a model in JAX's 32-bit mode, and float64 is right or gives a warning."""

import warnings

import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, normal, parse, run_onnxruntime

STORED = {
    "big": np.int64(5_000_000_011),
    "prime": np.int64(50021),
    "two": np.int64(2),
    "ax": [0],
    "first": np.int64(0),
    "pads": [1, 0],
    "one": [1],
    "count": np.int64(6),
    "yes": True,
}
X = np.int64([30000, -7, 2_000_000_000, 12])


def hashed(nodes):
    """`nodes` turn w, which is far past 32 bits, into h. Its remainder then weighs the floats."""
    text = f"""g (int64[4] x, float[1] f) => (float[] y) {{ small = Mod(x, prime) w = Mul(small, big) {nodes}
        rest = Mod(h, prime) real = Cast<to=1>(rest) y = Mul(real, f) }}"""
    return parse(text, **STORED)


@pytest.mark.sweep_except(7)
@pytest.mark.parametrize(
    "nodes",
    [
        "h = Mul(x, x)",
        "a = Add(w, w) b = Sub(a, x) n = Neg(b) m = Abs(n) h = Div(m, two)",
        "h = Pow(small, two)",
        "a = ReduceMax(w) b = Min(w, a) h = Clip(b, big)",
        "h = CumSum(w, first)",
        "a = MatMul(small, small) h = Mul(a, prime)",
        "a = ArgMax(w) b = Mul(a, big) h = Add(b, w)",
        "a = ArgMax(f) b = Add(a, small) c = Mul(b, b) h = Mul(c, c)",
        "v, i = TopK(w, one) h = Add(v, i)",
        "g = Greater(w, big) h = Where(g, w, x)",
        "p = Pad(w, pads, big) c = Concat<axis=0>(p, w) h = Gather(c, one)",
        'v = Gather(w, one) h = ScatterElements<reduction="add">(w, ax, v)',
        "r = Cast<to=1>(w) h = Cast<to=7>(r)",
        "r = Cast<to=6>(w) h = CastLike(r, x)",
        'u = Cast<to=13>(w) k = Cast<to=13>(two) s = BitShift<direction="LEFT">(u, k) t = BitwiseXor(s, u)'
        " h = Cast<to=7>(t)",
        "s = SplitToSequence(w) i = ArgMax<keepdims=0>(x) h = SequenceAt(s, i)",
        """t = ReduceMax<keepdims=0>(x) c = Greater(t, first) h = If(c) <
            then_branch = a () => (int64[4] u) { u = Add(w, w) },
            else_branch = b () => (int64[4] v) { v = Identity(x) }>""",
        """h = Loop(count, yes, small) <body = b (int64 i, bool c, int64[4] old) => (bool d, int64[4] new) {
            d = Identity(c) m = Mul(old, prime) n = Mul(i, big) s = Add(m, n) new = Mod(s, big) }>""",
    ],
)
def test_int64_arithmetic_is_exact_under_every_transformation(nodes):
    proto, f = hashed(nodes), np.ones(1, np.float32)
    model, rows = jaxonnx.load(proto), np.stack([X, X[::-1] + 1])
    expected = [run_onnxruntime(proto, {"x": x, "f": f})[0] for x in rows]

    @jax.jit
    def transformed(rows, f):
        gradient = jax.grad(jax.checkpoint(lambda f: model(rows[0], f).max()))(f)
        return jax.vmap(model, (0, None))(rows, f), gradient

    assert_close(model(X, f), expected[0], 0, 0)
    assert_close(transformed(rows, f), [np.stack(expected), expected[0].max().reshape(1)], 1e-6, 0)


def test_values_stay_exact_from_one_stretch_to_the_next():
    proto = hashed("g = Greater(f, f) n = Not(g) i = NonZero(n) a = Add(i, w) h = Mul(a, two)")
    feeds = {"x": X, "f": np.ones(1, np.float32)}
    assert_close(
        [jax.grad(lambda f: jaxonnx.load(proto)(X, f).max())(feeds["f"])[0]],
        [run_onnxruntime(proto, feeds)[0].max()],
        0,
        0,
    )


def test_int32_wraps_as_it_does_elsewhere():
    proto, x = parse("g (int32[1] x) => (int32[1] y) { y = Mul(x, x) }"), np.int32([70000])
    assert_close([jaxonnx.load(proto)(x)], run_onnxruntime(proto, {"x": x}))


def test_a_result_past_32_bits_is_an_error_where_one_can_be_raised():
    model = jaxonnx.load(parse("g (int64[2] x) => (int64[2] y) { y = Mul(x, x) }"))
    assert (model([3, 46340]).dtype, model([3, 46340]).tolist()) == (np.int32, [9, 46340**2])
    with pytest.raises(jaxonnx.Error, match=r"output 'y'.*enable_x64"):
        model([3, 70000])
    assert jax.jit(model)(np.array([3, 70000])).tolist() == [9, -(2**31)]
    with jax.enable_x64():
        assert model([3, 70000]).tolist() == [9, 70000**2]


def test_an_index_past_32_bits_stays_out_of_range():
    text = "g (int64[1] x) => (float[1] y) { i = Mul(x, x) y = Gather(table, i) }"
    assert np.isnan(jaxonnx.load(parse(text, table=normal(3)))([2**16]))


@pytest.mark.parametrize("limit", [2**40, 2**63 - 1])
def test_large_constants(limit):
    text = "g (int64[2] x) => (int64[2] y) { y = Min(x, limit) }"
    assert jaxonnx.load(parse(text, limit=limit))([5, -5]).tolist() == [5, -5]


def test_no_limit_leaves_as_the_32_bit_extreme():
    text = "g (int64[2] x) => (int64[2] y) { c = Less(x, zero) y = Where(c, limit, x) }"
    assert jaxonnx.load(parse(text, limit=2**63 - 1, zero=0))([5, -5]).tolist() == [5, 2**31 - 1]


DOUBLES = {
    "an input": "g (double[1] x) => (double[1] y) { y = Neg(x) }",
    "a cast": "g (float[1] x) => (float[1] y) { d = Cast<to=11>(x) n = Neg(d) y = Cast<to=1>(n) }",
    "a table": "g (int64[1] x) => (float[1] y) { d = Gather(table, x) y = Cast<to=1>(d) }",
}


@pytest.mark.parametrize("name", DOUBLES)
def test_computing_in_double_gives_one_warning(name):
    proto = parse(DOUBLES[name], table=[0.0, -1.0])
    model = jaxonnx.load(proto)
    with pytest.warns(jaxonnx.ModelWarning, match=r"jax\.enable_x64") as caught:
        results = [
            model([1]),
            jax.jit(jax.vmap(model))(np.ones((2, 1), np.int32))[0],
            model.run({"x": [1]})["y"],
        ]
    assert (len(caught), np.ravel(results).tolist()) == (1, [-1, -1, -1])
    with jax.enable_x64(), warnings.catch_warnings(action="error"):
        assert jaxonnx.load(proto)([1]).tolist() == [-1]


def test_weights_that_were_narrowed_on_loading_give_the_warning_in_64_bit_mode_too():
    model = jaxonnx.load(parse("g (double[2] x) => (double[2] y) { y = Mul(x, w) }", w=[0.1, 0.2]))
    with jax.enable_x64(), pytest.warns(jaxonnx.ModelWarning, match="'w'"):
        model([1, 1])


def test_shape_arithmetic_in_double_is_exact_and_silent():
    text = """g (float[N] x) => (float[K] y) { n = Shape(x) d = Cast<to=11>(n) half = Mul(d, share)
        end = Cast<to=7>(half) y = Slice(x, ax, end) }"""
    assert jaxonnx.load(parse(text, share=0.5, ax=[0]))(normal(6)).shape == (3,)


def test_a_table_that_is_worked_out_in_double_is_exact_and_silent():
    text = """g (float[N] x) => (float[N] y) { n = Size(x) positions = Range(zero, n, one)
        d = Cast<to=11>(positions) angles = Mul(d, rate) waves = Sin(angles)
        table = Cast<to=1>(waves) y = Add(x, table) }"""
    model = jaxonnx.load(parse(text, zero=0, one=1, rate=1000.1))
    assert_close(model(np.zeros(4000)), np.sin(np.arange(4000) * 1000.1), 0, 1e-7)


def test_a_table_that_is_joined_from_several_doubles_folds_without_a_warning():
    proto = parse(
        """g (float[2, 4000] x) => (float[2, 4000] y) {
            limit = Constant<value=double {1000}>()  one = Constant<value=double {1}>()  zero = Sub(one, one)
            angles = Range(zero, limit, one)  s = Sin(angles)  c = Cos(angles)
            table = Concat<axis=0>(s, c, s, c)  narrow = Cast<to=1>(table)  y = Add(x, narrow) }"""
    )
    x = np.zeros((2, 4000), np.float32)
    assert_close(jaxonnx.load(proto)(x), run_onnxruntime(proto, {"x": x})[0], 0, 1e-7)
