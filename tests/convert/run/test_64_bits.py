"""int64 stays exact inside a model in JAX's 32-bit mode, and float64 is right or gives a warning."""

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx._convert.run import plan
from tests.support import assert_close, called_at_free_sizes, normal, parse, run_onnxruntime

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


@pytest.mark.parametrize(
    "nodes",
    [
        "y = NonZero(big)",
        "u, y = Unique(big)",
        "kept = Compress(big, picks) y = Div(kept, shift)",
        "s = SequenceConstruct(big, big) both = ConcatFromSequence<axis=0>(s) y = Div(both, shift)",
        "s = SplitToSequence(big) first = SequenceAt(s, zero) y = Div(first, shift)",
        """rows = Loop(two, ) <body = b (int64 i, bool c) => (bool d, int64[2,2] row) {
            d = Identity(c) row = Add(big, i) }> y = Div(rows, shift)""",
    ],
)
def test_large_values_that_stay_inside_the_model_are_exact(nodes):
    text = f"g (int64[2,2] x) => (int64[] y) {{ big = Mul(x, shift) {nodes} }}".replace(
        "(two, )", '(two, "")'
    )
    proto = parse(text, shift=2**32, picks=[True, False, False, True], zero=0, two=2)
    x = np.int64([[1, 0], [0, 2]])
    assert_close([jaxonnx.load(proto)(x)], run_onnxruntime(proto, {"x": x}))


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("m = Mul(n, prime) y = Mod(m, slots)", 70_000 * 1_000_000_007 % 997),
        ("m = Mul(n, n) y = Div(m, slots)", 70_000**2 // 997),
        ("m = Add(n, far) y = Mod(m, slots)", (70_000 + 2**31 - 5) % 997),
    ],
)
def test_arithmetic_on_a_free_size_is_exact(nodes, expected):
    text = f"g (float[N] x) => (int64[1] y) {{ n = Shape(x) {nodes} }}"
    model = jaxonnx.load(parse(text, prime=[1_000_000_007], slots=[997], far=[2**31 - 5]))
    assert called_at_free_sizes(model, ["n"], [(np.ones(70_000, np.float32),)])[0].tolist() == [expected]


@pytest.mark.parametrize(
    ("nodes", "is_checked"),
    [
        ("y = ArgMax<axis=1>(x)", False),
        ("v, i = TopK(x, one) y = Add(i, one)", False),
        ("i = ArgMin<axis=1>(x) y = Gather(labels, i)", False),
        ("i = ArgMax<axis=1>(x) y = Mul(i, huge)", True),
        ("y = Cast<to=7>(x)", True),
    ],
)
def test_only_a_result_that_might_not_fit_is_read_back(nodes, is_checked, monkeypatch):
    """Reading it waits for the device."""
    text = f"g (float[2,3] x) => (int64[] y) {{ {nodes} }}"
    model, flags = jaxonnx.load(parse(text, one=[1], labels=[7, 8, 9], huge=2**30)), []
    monkeypatch.setattr(plan, "raise_deferred", flags.extend)
    model(np.zeros((2, 3), np.float32))
    assert bool(flags) == is_checked


FAR = "far = Add(d, offset) back = Sub(far, offset) n = Neg(back)"  # in float32 this gives 0
DOUBLES = {
    "an input": f"g (double[1] x) => (double[1] y) {{ d = Identity(x) {FAR} y = Identity(n) }}",
    "a cast": f"g (float[1] x) => (float[1] y) {{ d = Cast<to=11>(x) {FAR} y = Cast<to=1>(n) }}",
    "a table": f"g (int64[1] x) => (float[1] y) {{ d = Gather(table, x) {FAR} y = Cast<to=1>(n) }}",
}


@pytest.mark.parametrize("name", DOUBLES)
def test_a_file_with_doubles_computes_in_float64(name):
    proto = parse(DOUBLES[name], table=[0.0, 1.0], offset=1e12)
    model = jaxonnx.load(proto)
    results = [model([1]), jax.jit(jax.vmap(model))(np.ones((2, 1), np.int32))[0], model.run({"x": [1]})["y"]]
    assert [(y.dtype, y.item()) for y in results] == [(np.float32, -1)] * 3
    with jax.enable_x64():
        assert jaxonnx.load(proto)([1]).tolist() == [-1]


CANCELLING = parse(
    """g (double[N,2] x) => (double[N] y) { h = MatMul(x, w)
    y = Loop(two, , h) <body = b (int64 i, bool c, double[N] a) => (bool d, double[N] next) {
        d = Identity(c) next = Mul(a, h) }> }""",
    w=[1e9 + 0.5, -1e9],
    two=np.int64(2),
)


def test_float64_weights_keep_their_digits_under_every_transformation():
    """The result is h**3, where h is 0.5 for these inputs."""
    model, x = jaxonnx.load(CANCELLING), np.ones((3, 2), np.float32)
    gradient = jax.grad(lambda params: model.apply(params, x).sum())
    for found in (gradient(model.params), jax.jit(gradient)(model.params)):
        assert_close(found["w"], np.float32([2.25, 2.25]))
    assert_close(
        jax.hessian(lambda w: model.apply({"w": w}, x).sum())(model.params["w"]), np.full((2, 2), 9.0)
    )
    assert_close(called_at_free_sizes(model, ["n, 2"], [(x,)]), [np.full(3, 0.125)])
    with jax.enable_x64():
        assert model(x).tolist() == [0.125] * 3
    assert model.replace(params={"w": np.float32([2, 0])})(x).tolist() == [8] * 3
    assert model.astype(np.float32)(x).tolist() == [0] * 3


def test_float64_holds_across_a_shape_that_depends_on_values():
    text = f"""g (double[N] x) => (double[K] y) {{ keep = Greater(x, zero) moved = Add(x, offset)
        kept = Compress(moved, keep) d = Sub(kept, offset) {FAR} y = Mul(n, d) }}"""
    model, x = jaxonnx.load(parse(text, zero=0.0, offset=1e12)), np.float32([1.5, -1, 2])
    assert model(x).tolist() == [-2.25, -4]
    assert jax.grad(lambda x: model(x).sum())(x).tolist() == [-3, 0, -4]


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
