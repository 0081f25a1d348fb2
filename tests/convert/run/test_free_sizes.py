"""`jax.export` with free axes: each model is serialised once, and called at three sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, called_at_free_sizes, normal, parse, run_onnxruntime

SIZES = [(1, 3), (2, 8), (5, 13)]
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "minus": -1, "end": 2**63 - 1, "begin": -(2**63)}
CONSTANTS = {name: np.array([value]) for name, value in NUMBERS.items()}
CONSTANTS |= {"s0": np.array(0), "s1": np.array(1), "half": np.float32([0.5]), "f3": np.float32([3])}
CONSTANTS |= {"table": normal(16, 4), "yes": np.array(True), "big": np.array(2**40 + 7)}
START = """
    shape = Shape(x)  b = Gather(shape, zero)  n = Gather(shape, one)  count = Gather(shape, s1)
"""
LIKE_K = "s = Concat<axis=0>(b, k)  zeros = ConstantOfShape(s)  y = Concat<axis=1>(x, zeros)"

GRAPHS = {
    "reshape": "s = Concat<axis=0>(n, minus, one)  y = Reshape(x, s)",
    "product": "k = ReduceProd(shape)  y = Reshape(x, k)",
    "size": "k = Size(x)  s = Unsqueeze(k, zero)  y = Reshape(x, s)",
    "sum and difference": "m = Add(n, b)  k = Sub(m, one)" + LIKE_K,
    "quotient": "m = Neg(n)  q = Div(m, two)  k = Abs(q)" + LIKE_K,
    "remainder": "k = Mod(n, three)" + LIKE_K,
    "least and most": "m = Min(n, three, b)  k = Max(m, two)" + LIKE_K,
    "clip": "k = Clip(n, s1, count)" + LIKE_K,
    "power": "k = Pow(b, two)" + LIKE_K,
    "through int32": "narrow = Cast<to=6>(n)  m = Add(narrow, narrow)  k = Cast<to=7>(m)" + LIKE_K,
    "floor of a half": "f = Cast<to=1>(n)  h = Mul(f, half)  r = Floor(h)  k = Cast<to=7>(r)" + LIKE_K,
    "ceiling of a third": "f = Cast<to=1>(n)  h = Div(f, f3)  r = Ceil(h)  k = Cast<to=7>(r)" + LIKE_K,
    "truncated third": "f = Cast<to=1>(n)  h = Div(f, f3)  k = Cast<to=7>(h)" + LIKE_K,
    "edited shape": "i = Unsqueeze(zero, zero)  e = ScatterND(shape, i, n)  k = Slice(e, zero, one)" + LIKE_K,
    "split shape": "p, k = Split<num_outputs=2>(shape)" + LIKE_K,
    "pytorch's expand": """
        s = Concat<axis=0>(b, minus, n)  is_kept = Equal(s, minus)  t = Where(is_kept, one, s)
        y = Expand(x, t)""",
    "size as a factor": "f = Cast<to=1>(n)  r = Sqrt(f)  y = Div(x, r)",
    "undecided comparison as data": "is_long = Greater(n, three)  z = Neg(x)  y = Where(is_long, x, z)",
    "undecided equality as data": "is_one = Equal(b, one)  z = Neg(x)  y = Where(is_one, x, z)",
    "positions": "r = Range(s0, count, s1)  y = Gather(table, r)",
    "countdown": "d = Neg(s1)  r = Range(count, s0, d)  f = Cast<to=1>(r)  y = Mul(x, f)",
    "table cut to length": "y = Slice(table, zero, n)",
    "last": "y = Slice(x, minus, end, one)",
    "inner": "y = Slice(x, one, minus, one)",
    "every other": "y = Slice(x, zero, end, one, two)",
    "backwards": "y = Slice(x, minus, begin, one, minus)",
    "backwards from outside": "m = Mul(n, minus)  s = Sub(m, two)  y = Slice(x, s, begin, one, minus)",
    "last by index": "i = Sub(count, s1)  y = Gather<axis=1>(x, i)",
    "tile": "s = Concat<axis=0>(b, one)  y = Tile(table, s)",
    "split": "m = Sub(n, one)  s = Concat<axis=0>(one, m)  p, y = Split<axis=1>(x, s)",
    "causal mask": """
        s = Concat<axis=0>(n, n)  ones = ConstantOfShape<value=float[1] {1}>(s)  m = Trilu(ones)
        y = MatMul(x, m)""",
    "64-bit arithmetic": """
        r = Range(s0, count, s1)  h = Mul(r, big)  m = Mod(h, three)  c = CumSum(m, s0)  i = ArgMax(m)
        j = Add(c, i)  f = Cast<to=1>(j)  y = Add(x, f)""",
    "decided branch": """
        c = Greater(b, zero)
        y = If(c) <then_branch = t () => (float[] p) { p = Relu(x) },
                   else_branch = e () => (float[] q) { q = Transpose(x) }>""",
    "loop over an axis": """
        last, y = Loop(count, yes, half) <body = g (int64 i, bool c, float[] s) => (d, t, r) {
            d = Identity(c)  r = Gather<axis=1>(x, i)  m = ReduceSum<keepdims=0>(r)  t = Add(s, m) }>""",
    "loop that may stop": """
        y = Loop(count, yes, half) <body = g (int64 i, bool c, float[] s) => (bool d, float[1] t) {
            t = Add(s, half)  d = Less(t, f3) }>""",
    "scan": """
        first = Gather(x, s0)
        last, y = Scan<num_scan_inputs=1, body = g (float[] s, float[] r) => (float[] t, float[] u) {
            t = Add(s, r)  u = Mul(s, r) }>(first, x)""",
    "sequence": """
        items = SplitToSequence<axis=1>(x)  k = SequenceLength(items)  i = Sub(k, s1)
        z = SequenceAt(items, i)  all = ConcatFromSequence<axis=1>(items)  y = Add(all, z)""",
}


def model_of(nodes):
    return parse(f"g (float[B, N] x) => (float[] y) {{ {START} {nodes} }}", **CONSTANTS)


@pytest.mark.sweep_except(8)
@pytest.mark.parametrize("name", GRAPHS)
def test_matches_onnxruntime_at_three_sizes(name):
    proto, inputs = model_of(GRAPHS[name]), [[normal(*size)] for size in SIZES]
    results = called_at_free_sizes(jaxonnx.load(proto), ["b, n"], inputs, constraints=["n >= 3"])
    assert_close(results, [run_onnxruntime(proto, {"x": x})[0] for (x,) in inputs])


def test_the_gradient_of_an_exported_model():
    model = jaxonnx.load(model_of(GRAPHS["causal mask"]))
    inputs = [[normal(*size)] for size in SIZES]
    results = called_at_free_sizes(jax.grad(lambda x: model(x).sum()), ["b, n"], inputs)
    assert_close(results, [np.tile(np.arange(n, 0, -1.0), (b, 1)) for b, n in SIZES])


def test_64_bit_arithmetic_exports_for_several_platforms():
    proto, x = (
        model_of("i = Cast<to=7>(x)  h = Mul(i, big)  m = Mod(h, three)  y = Cast<to=1>(m)"),
        normal(2, 5),
    )
    exported = jax.export.export(jax.jit(jaxonnx.load(proto)), platforms=("cuda", "cpu"))(x * 9)
    assert_close(exported.call(x * 9), run_onnxruntime(proto, {"x": x * 9})[0])


SQUEEZE_IF_ONE = """
    c = Equal(b, one)
    y = If(c) <then_branch = t () => (float[] p) { p = Squeeze(x, zero) },
               else_branch = e () => (float[] q) { q = Identity(x) }>"""


@pytest.mark.parametrize(
    ("nodes", "op_type", "constraints"),
    [
        (SQUEEZE_IF_ONE, "Equal", ["b >= 2"]),
        ("z = ReduceSum(x, one)  y = Squeeze(z)", "Squeeze", ["b >= 2"]),
        ("t = Slice(table, zero, n)  y = MatMul(x, t)", "MatMul", ["n <= 16"]),
    ],
)
def test_what_cannot_be_decided_names_the_node_and_a_constraint_that_decides_it(nodes, op_type, constraints):
    proto, inputs = model_of(nodes), [[normal(2, 3)]]
    with pytest.raises(jaxonnx.Error, match=f"{op_type}.*Add the constraint '{constraints[0]}'"):
        called_at_free_sizes(jaxonnx.load(proto), ["b, n"], inputs)
    results = called_at_free_sizes(jaxonnx.load(proto), ["b, n"], inputs, constraints=constraints)
    assert_close(results, run_onnxruntime(proto, {"x": inputs[0][0]}))


def test_a_size_leaves_the_model_in_its_type():
    proto = parse("g (float[B, N] x) => (int64[2] s, float[2] f) { s = Shape(x)  f = Cast<to=1>(s) }")
    ((whole, real),) = called_at_free_sizes(jaxonnx.load(proto), ["b, n"], [[normal(2, 7)]])
    assert (whole.dtype, real.dtype, whole.tolist(), real.tolist()) == (
        jnp.int32,
        jnp.float32,
        [2, 7],
        [2, 7],
    )


def test_same_padding_with_unequal_strides_flattens():
    proto = parse("""g (float[1, 1, H, W] x) => (float[1, N] y) {
        p = MaxPool<kernel_shape=[3, 3], strides=[2, 3], auto_pad="SAME_UPPER">(x)  y = Flatten(p) }""")
    inputs = [[normal(1, 1, *size)] for size in ((4, 6), (5, 7), (8, 11))]
    results = called_at_free_sizes(jaxonnx.load(proto), ["1, 1, h, w"], inputs)
    assert_close(results, [run_onnxruntime(proto, {"x": x})[0] for (x,) in inputs])
