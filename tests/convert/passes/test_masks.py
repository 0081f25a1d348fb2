"""`x[mask] = f(x[mask])`, as PyTorch's two exporters write it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, count_compilations, normal, parse, run_onnxruntime

CONSTANTS = {
    "zero": np.float32(0),
    "first": np.int64(0),
    "at0": [0],
    "at1": [1],
    "last": [-1],
    "ends": [1, 2],
}
# The ways to read `x[m]` as `p`, and to write `q` back.
READ = "i = NonZero(m) t = Transpose<perm=[1,0]>(i) p = GatherND(x, t)"
READ_BY_VECTOR = """i = NonZero(m) t = Transpose<perm=[1,0]>(i) v = Squeeze(t, at1) widest = Max(v)
    common = Shape(widest) each = Expand(v, common) column = Unsqueeze(each, last) p = GatherND(x, column)"""
SPREAD = "whole = Shape(x) spread = Expand({0}, whole) j = NonZero(spread) u = Transpose<perm=[1,0]>(j)"
TORCHSCRIPT = """flat = Reshape(q, last) size = Shape(u) n = Gather(size, first) stop = Unsqueeze(n, at0)
    cut = Slice(flat, at0, stop, at0) y = ScatterND(x, u, cut)"""
DYNAMO = """line = Reshape(m, last) ones = Cast<to=7>(line) n = ReduceSum(ones) rest = Shape<start={0}>(x)
    target = Concat<axis=0>(n, rest) full = Expand(q, target) flat = Reshape(full, last)
    y = ScatterND(x, u, flat)"""
ELEMENTS = "m = Greater(x, zero)"
ROWS = "a = Gather<axis=1>(x, first) b = Gather<axis=1>(a, first) m = Greater(b, zero) r = Unsqueeze(m, ends)"
SPELLINGS = {
    "torchscript": (f"{ELEMENTS} {READ}", f"again = Greater(x, zero) {SPREAD.format('again')} {TORCHSCRIPT}"),
    "dynamo": (f"{ELEMENTS} {READ}", f"u = Identity(t) {DYNAMO.format(3)}"),
    "torchscript, rows": (f"{ROWS} {READ}", f"{SPREAD.format('r')} {TORCHSCRIPT}"),
    "dynamo, rows": (f"{ROWS} {READ_BY_VECTOR}", f"{SPREAD.format('r')} {DYNAMO.format(1)}"),
}


def masked(f, spelling="torchscript", x="float[A,B,C]", **weights):
    read, write = SPELLINGS.get(spelling, spelling)
    return parse(f"g ({x} x) => ({x} y) {{ {read} {f} {write} }}", **CONSTANTS, **weights)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_compiles_whole_and_what_is_not_selected_gives_no_nan(spelling):
    by_rows = "rows" in spelling
    w = np.float32([1, 2, 3, 4] if by_rows else [2])
    proto = masked("s = Sqrt(p) l = Log(s) q = Mul(l, w)", spelling, w=w)
    model = jaxonnx.load(proto, trainable=["w"])
    x = abs(normal(3, 5, 2, 4))
    x[0, 1], x[0, 3], x[1] = -1, 0, -2  # some selected, none, and all
    mask = np.broadcast_to(x[..., :1, :1] if by_rows else x, x.shape) > 0
    safe = np.where(mask, x, 1)

    @jax.jit
    def run(params, x):
        y, pull_back = jax.vjp(jax.vmap(model.apply, (None, 0)), params, x)
        return y, *pull_back(jnp.ones_like(y)), jax.jvp(jax.vmap(model), (x,), (jnp.ones_like(x),))[1]

    y, by_params, by_x, forward = run(model.params, x)
    assert_close(y, np.stack([run_onnxruntime(proto, {"x": item})[0] for item in x]))
    assert_close([by_x, forward], [np.where(mask, w / 2 / safe, 1)] * 2)
    assert_close(by_params["w"], np.log(safe).reshape(-1, w.size).sum(0) / 2, 1e-4)


@pytest.mark.parametrize(
    "f",
    [
        "o = Neg(x) e = GatherND(o, t) q = Sub(p, e)",
        "s = Shape(p) o = ConstantOfShape<value=float[1] {1}>(s) big = Greater(p, o) q = Where(big, o, p)",
        "h = CastLike(at1, p) g = Mul(h, h) q = Add(p, g)",
        "q = Identity(w)",
    ],
    ids=["another tensor", "ones_like", "a cast constant", "a scalar"],
)
def test_other_operands(f):
    proto, x = masked(f, "dynamo", w=np.float32(3)), normal(2, 3, 4)
    assert_close([jax.jit(jaxonnx.load(proto))(x)], run_onnxruntime(proto, {"x": x}))


def test_a_learned_bound_takes_no_gradient_from_what_is_not_selected():
    model = jaxonnx.load(masked("c = Clip(p, , w) q = Sqrt(c)", w=np.float32(4)), trainable=["w"])
    x = np.float32([[[9, -1, 1, 16]]])
    assert jax.jit(jax.grad(lambda params: model.apply(params, x).sum()))(model.params)["w"] == 0.5


X = np.float32([[[1, -2, 3], [-4, 5, -6], [-7, -8, -9]]])


@pytest.mark.parametrize(
    "proto",
    [
        masked("q = Add(p, w)", w=np.float32([10, 20, 30])),
        masked("q = Softmax(p)"),
        masked("mean = ReduceMean(p) q = Sub(p, mean)"),
        masked("q = Slice(p, last, far, at0, last)", far=[-99]),
        masked("c = Unsqueeze(p, at1) q = Mul(c, p)"),
        masked(
            "q = Neg(p)",
            (f"{ELEMENTS} {READ}", f"o = Less(x, w) {SPREAD.format('o')} {TORCHSCRIPT}"),
            w=X[0, 1, 2],
        ),
        masked(  # a mask of rows that is spread along the other axis
            "q = Neg(p)",
            (
                "x2 = Squeeze(x, at0) d = ReduceMax<keepdims=0>(x2, at1) m = Greater(d, zero) "
                + READ.replace("(x,", "(x2,"),
                "whole = Shape(x2) spread = Expand(m, whole) j = NonZero(spread) u = Transpose(j) "
                + TORCHSCRIPT.replace("y = ScatterND(x,", "z = ScatterND(x2,")
                + " y = Unsqueeze(z, at0)",
            ),
        ),
    ],
    ids=["one for each", "softmax", "mean", "reversed", "outer product", "another mask", "across"],
)
def test_what_is_not_element_by_element_runs_as_written(proto):
    model = jaxonnx.load(proto)
    assert_close([model(X)], run_onnxruntime(proto, {"x": X}))
    with pytest.raises(jaxonnx.NotKnownError, match="outside jit"):
        jax.jit(model)(X)


def test_a_short_vector_does_not_become_a_static_argument():
    spelling = (f"{ELEMENTS} {READ_BY_VECTOR}", f"u = Identity(t) {DYNAMO.format(1)}")
    model = jaxonnx.load(masked("q = Mul(p, p)", spelling, "float[N]"))
    with count_compilations() as compilations:
        assert [model(np.float32(x)).tolist() for x in ([2, -3], [4, 5])] == [[4, -3], [16, 25]]
    assert len(compilations) == 1


def test_integers_keep_64_bits():
    spelling = (f"m = Greater(x, first) {READ}", SPELLINGS["dynamo"][1])
    model = jaxonnx.load(
        masked("s = Mul(p, big) q = Div(s, half)", spelling, "int64[A,B,C]", big=[2**40], half=[2**39])
    )
    assert jax.jit(model)(np.int32([[[3, -3]]])).tolist() == [[[6, -3]]]


def test_a_known_mask_still_folds_into_a_shape():
    text = """g (float[N,M] x) => (float[K,L] y) { s = Shape(x) m = Greater(s, three) i = NonZero(m)
        t = Transpose(i) p = GatherND(s, t) q = Div(p, p) n = Neg(q) z = ScatterND(s, t, n)
        y = Reshape(x, z) }"""
    assert jax.jit(jaxonnx.load(parse(text, three=[3])))(normal(2, 5)).shape == (2, 5)


def test_inside_a_compiled_loop():
    read, write = SPELLINGS["torchscript"]
    text = f"""g (float[A,B,C] start) => (float[A,B,C] end) {{ end = Loop(two, , start) <body = b (int64 step,
        bool go, float[A,B,C] x) => (bool on, float[A,B,C] y) {{
        on = Identity(go) {read} q = Mul(p, p) {write} }}> }}"""
    model = jaxonnx.load(parse(text, **CONSTANTS, two=np.int64(2)))
    assert_close(jax.jit(model)(X), np.where(X > 0, X**4, X))


def test_a_free_batch_exports():
    model = jaxonnx.load(masked("q = Sqrt(p)"))
    exported = jax.export.export(jax.jit(model))(*jax.export.symbolic_args_specs([X], "n, ..."))
    assert_close(exported.call(X), np.where(X > 0, np.sqrt(abs(X)), X))
