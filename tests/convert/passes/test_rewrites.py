"""A rewritten graph gives what the file's own graph does."""

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, called_at_free_sizes, normal, parse, run_onnxruntime, run_ours

# Square, with as many channels as pixels, so that a mixed-up axis gives wrong values and no error.
X = normal(2, 4, 4, 4)
STORED = {
    "w": normal(4, 4, 3, 3) / 4,
    "single": normal(4, 1, 3, 3),
    "line": normal(4, 4, 1),
    **{
        name: normal(*shape, seed=3)
        for name, shape in {"v": [4], "planes": [4, 1, 1], "deep": [3, 1, 4, 1, 4]}.items()
    },
    "variance": normal(4) ** 2 + 1,
    "low": np.float32(-0.5),
    "scales": np.float32([1, 1, 2, 1.5]),
    "widths": [0, 1, 2, 0, 0, 0, 1, 3],
    "pair": [1, 2],
    "second": [1],
    "inner": [-1, -2],
    "shape": [4, 4, 8],
}


def after_conv(nodes, opset=22):
    return parse(
        f"g (float[N,4,4,4] x) => (float[] y) {{ c = Conv<pads=[1,1,1,1]>(x, w, v) {nodes} }}",
        opset,
        **STORED,
    )


@pytest.mark.sweep_except(8)
@pytest.mark.parametrize(
    "nodes",
    [
        "r = Relu(c) d = Conv<group=4, pads=[1,0,1,2]>(r, single) y = Add(d, c)",
        "a = Mul(c, planes) b = Sub(v, a) y = Add(x, b)",
        "a = PRelu(c, planes) y = Clip(a, low)",
        "y = Max(c, deep, x)",
        "r = Reshape(c, shape) l = Conv<strides=[2]>(r, line) a = Unsqueeze(c, second) y = Add(a, l)",
        "r = Reshape(c, shape) l = Conv<strides=[2]>(r, line) y = Add(c, l)",
        "y = MaxPool<kernel_shape=[2,3], strides=[2,1], pads=[1,0,0,2], ceil_mode=1>(c)",
        "p, i = MaxPool<kernel_shape=[2,2]>(c) f = Cast<to=1>(i) y = Add(p, f)",
        'y = AveragePool<kernel_shape=[3,2], auto_pad="SAME_LOWER">(c)',
        "m = GlobalAveragePool(c) s = Sigmoid(m) y = Mul(c, s)",
        "y = BatchNormalization(c, v, v, v, variance)",
        "y = Concat<axis=1>(x, c, c)",
        "y = Concat<axis=-1>(c, x)",
        "a, b = Split<axis=1, num_outputs=2>(c) y = Sub(a, b)",
        "y = Pad(c, widths, low)",
        'y = Pad<mode="edge">(c, pair, "", second)',
        'y = Resize<mode="linear">(c, "", scales)',
        'y = Resize<axes=[3,1]>(c, "", "", pair)',
        "y = Softmax<axis=1>(c)",
        """total = ReduceSum<keepdims=0>(c) flag = Greater(total, low)
        y = If(flag) <then_branch = t () => (float[] a) { d = Conv(c, w) a = Relu(d) },
                      else_branch = e () => (float[] b) { f = Conv(x, w) b = Neg(f) }>""",
    ],
)
def test_channels_last_matches_onnxruntime(nodes):
    model = after_conv(nodes)
    assert_close(run_ours(model, {"x": X}), run_onnxruntime(model, {"x": X}))


def test_channels_last_gives_the_gradients_of_the_layers():
    model = jaxonnx.load(
        after_conv(
            "r = Relu(c) d = Conv<group=4, pads=[1,1,1,1]>(r, single) "
            "a = Add(d, c) y = MaxPool<kernel_shape=[2,2]>(a)"
        )
    )

    def layers(params, x):
        c = ops.conv(x, params["w"], params["v"], pads=[1] * 4)
        return ops.max_pool(
            ops.conv(ops.relu(c), params["single"], pads=[1] * 4, group=4) + c, kernel_shape=[2, 2]
        )

    def gradients(function):
        return jax.jit(jax.grad(lambda *xs: (function(*xs) ** 2).mean(), (0, 1)))(model.params, X)

    assert_close(gradients(model.apply), gradients(layers), 1e-4)


def test_names_keep_their_layout_when_read_and_fed():
    model = jaxonnx.load(after_conv("r = Relu(c) y = Conv(r, w)"))
    c = ops.conv(X, STORED["w"], STORED["v"], pads=[1] * 4)
    assert_close(model.run({"x": X}, outputs=["c", "r"]), {"c": c, "r": np.maximum(c, 0)})
    assert_close(model.run({"c": c})["y"], model(X))


def test_an_error_names_the_layout_of_the_shapes_that_it_shows():
    with pytest.raises(jaxonnx.Error, match=r"\[2,4,4,4\] with channels last.*4 input channels, expected 1"):
        jaxonnx.load(after_conv("y = Conv(c, single)"))(X)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(
    ("a", "b", "axes"),
    [
        ((2, 5, 3, 1), (2, 1, 3, 4), [2]),
        ((5, 1, 3), (4, 3), [-1]),
        ((5, 1), (4,), [0]),
        ((2, 3), (2, 3), [0, 1]),
        ((5, 1), (4,), []),
    ],
)
def test_a_sum_of_products(a, b, axes, keepdims):
    nodes = f"p = Mul(a, b) y = ReduceSum<keepdims={keepdims}>(p, axes)"
    text = f"g (float[] a, float[] b) => (float[] y) {{ {nodes} }}"
    feeds = {"a": normal(*a), "b": normal(*b, seed=1)}
    expected = (feeds["a"] * feeds["b"]).sum(tuple(axes) or None, keepdims=keepdims)
    assert_close(run_ours(parse(text, axes=np.int64(axes)), feeds), [expected])


def test_a_sum_of_products_on_free_sizes():
    text = """g (float[N,1,3] a, float[1,M,3] b) => (float[N,M] y, int64[1] n) { p = Mul(a, b)
        y = ReduceSum<keepdims=0>(p, last) s = Shape(y) t = Mul(s, weights) n = ReduceSum(t) }"""
    model, a, b = jaxonnx.load(parse(text, last=[2], weights=[3, 10])), normal(2, 1, 3), normal(1, 4, 3)
    assert_close(
        called_at_free_sizes(model, ["n, 1, 3", "1, m, 3"], [(a, b)]), [[(a * b).sum(2), np.int32([46])]]
    )


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Sin(x) v = Div(s, x)",
        "l = Log(x) v = Mul(x, l) unused = Equal(x, zero)",
        "q = Div(x, x) t = Atan(q) n = Neg(t) left = Less(x, zero) v = Where(left, n, t)",
        "big = Mul(x, far) s = Sigmoid(big) v = Log(s)",
    ],
)
@pytest.mark.parametrize("test", ["bad = IsNaN(v)", "bad = IsInf(v)", "same = Equal(v, v) bad = Not(same)"])
def test_a_fallback_that_the_file_has_still_applies(nodes, test):
    text = f"g (float[3] x) => (float[3] y) {{ {nodes} {test} y = Where(bad, other, v) }}"
    proto = parse(text, zero=np.float32(0), far=np.float32(1e4), other=np.float32(-7))
    feeds = {"x": np.float32([0, -1, 2])}
    assert_close(run_ours(proto, feeds), run_onnxruntime(proto, feeds))


def test_the_log_of_a_sum_of_exponentials_does_not_overflow():
    model = jaxonnx.load(parse("g (float[2] x) => (float[1] y) { e = Exp(x) s = ReduceSum(e) y = Log(s) }"))
    assert_close(model([1000.0, 1000.0]), [1000 + np.log(2)], atol=0)


def test_a_users_own_operator_is_not_rewritten():
    model = jaxonnx.load(after_conv("y = Relu(c)"), operators={"Relu": lambda x: x[:, 0]})
    assert_close(model(X), ops.conv(X, STORED["w"], STORED["v"], pads=[1] * 4)[:, 0])


def test_no_internal_name_reaches_a_message():
    with pytest.raises(jaxonnx.Error, match=r"^node 'y' \(Conv\)") as caught:
        jaxonnx.load(after_conv("y = Conv(c, single)"))(X)
    assert str(caught.value).isascii() and "\\ud" not in str(caught.value)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (13, "m = BatchNormalization(c, v, v, v, variance)"),
        (13, 'm = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(c, w, v)'),
        (10, "m = Pad<pads=[0,0,2,0,0,0,1,3], value=0.5>(c)"),
        (10, 'm = Resize<mode="linear">(c, scales)'),
        (9, "m = Upsample(c, scales)"),
    ],
)
def test_old_revisions_and_fused_forms_keep_the_channels_last(opset, nodes):
    proto = after_conv(nodes + " y = Conv(m, w)", opset)
    model = jaxonnx.load(proto)
    assert_close([model(X)], run_onnxruntime(proto, {"x": X}), 1e-4, 1e-4)
    (plan,) = model._program.plans.values()
    assert [
        node.outputs[0] for node in plan.graph.nodes if node.builtin_type == "jaxonnx::ToChannelsFirst"
    ] == ["y"]
