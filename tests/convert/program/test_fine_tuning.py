import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, normal, parse

STATISTICS = {"mean": np.float32([1, 2]), "var": np.float32([4, 9])}
NETWORK = parse(
    """g (int64[N,3] ids) => (float[N,2,6] y) {
        tokens = Gather(embedding, ids)
        literal = Constant<value = float[4] {1, 2, 3, 4}>()
        shifted = Add(tokens, literal)
        turned = Transpose(stored_transposed)
        mixed = MatMul(shifted, turned)
        masked = Add(mixed, mask)
        channels = Transpose<perm=[0,2,1]>(masked)
        normal = BatchNormalization(channels, scale, bias, mean, var)
        squared = Pow(normal, exponent)
        safe = Add(squared, epsilon)
        clipped = Clip(safe, low)
        large = Resize(clipped, "", scales)
        steps = DequantizeLinear(quantised, step)
        y = Mul(large, steps)
    }""",
    embedding=normal(5, 4),
    stored_transposed=normal(2, 4),
    mask=np.float32([0, -np.inf]),
    scale=normal(2),
    bias=normal(2),
    exponent=np.float32(2),
    epsilon=np.float32(1e-5),
    low=np.float32(0),
    scales=np.float32([1, 1, 2]),
    quantised=np.int8([1] * 6),
    step=np.float32(0.5),
    **STATISTICS,
)
PARAMS = {"embedding", "literal", "stored_transposed", "scale", "bias"}


def test_use_decides_what_trains():
    model = jaxonnx.load(NETWORK)
    assert (model.params.keys(), model.buffers.keys()) == (PARAMS, {"mean", "var", "quantised", "step"})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"frozen": ["embedding", "s*"]}, {"literal", "bias"}),
        ({"frozen": "bias"}, PARAMS - {"bias"}),
        ({"frozen": ["*"], "trainable": ["sc*"]}, {"scale"}),
        ({"trainable": ["epsilon", "step"]}, PARAMS | {"epsilon", "step"}),
    ],
)
def test_names_and_patterns_override_it(options, expected):
    model = jaxonnx.load(NETWORK, **options)
    assert model.params.keys() == expected
    assert model.buffers.keys() >= PARAMS - expected


@pytest.mark.parametrize(
    "options", [{"frozen": ["typo*"]}, {"trainable": ["scales"]}, {"trainable": ["quantised"]}]
)
def test_an_override_that_does_nothing_is_an_error(options):
    with pytest.raises(jaxonnx.Error, match="matches nothing"):
        jaxonnx.load(NETWORK, **options)


def test_a_base_grid_does_not_train_even_without_pytorch_s_marks():
    base = np.float32([[-0.5, 0, 1], [0.5, 0, 1]])[..., None]
    text = "g (float[N,1,3,2] theta) => (float[N,2,3,2] y) { y = Mul(base, theta) }"
    assert jaxonnx.load(parse(text, base=base)).params == {}


def test_weights_in_sibling_branches_are_told_apart():
    text = """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] t) <float[2] w = {1, 2}> { t = Mul(x, w) },
        else_branch = b () => (float[2] t) <float[2] w = {3, 4}> { t = Mul(x, w) }> }"""
    assert_close(jaxonnx.load(parse(text)).params, {"w": np.float32([1, 2]), "w#2": np.float32([3, 4])})


@pytest.mark.parametrize("opset", [9, 15])
def test_training_uses_the_batch_and_updates_the_statistics(opset):
    text = """g (float[N,2] x) => (float[N,2] y) {
        y = BatchNormalization<momentum=0.75>(x, scale, bias, mean, var) }"""
    model = jaxonnx.load(parse(text, opset, scale=np.float32([1, 2]), bias=np.float32([0, 1]), **STATISTICS))
    x = np.float32([[0, 10], [4, 30]])
    y, buffers = jax.jit(model.apply_training)(model.params, model.buffers, x)
    assert_close(y, np.float32([[-1, -1], [1, 3]]))
    assert_close(buffers, {"mean": np.float32([1.25, 6.5]), "var": np.float32([4, 31.75])})
    assert_close(model.buffers, STATISTICS)
    assert_close(model(x), (x - [1, 2]) / [2, 1.5] + [0, 1], 1e-4)


@pytest.mark.parametrize(("opset", "call"), [(10, "Dropout<ratio=0.75>(x)"), (22, "Dropout(x, ratio, off)")])
def test_dropout_drops_in_training_only(opset, call):
    text = f"g (float[N] x) => (float[N] y) {{ y = {call} }}"
    model, x = jaxonnx.load(parse(text, opset, ratio=np.float32(0.75), off=False)), np.ones(2000, np.float32)
    first, again, other = (model.apply_training({}, {}, x, key=jax.random.key(k))[0] for k in (0, 0, 1))
    assert set(first.tolist()) == {0, 4}
    assert abs(first.mean() - 1) < 0.15
    assert (first == again).all()
    assert (first != other).any()
    assert_close(model(x), x)


def test_gradients_pass_straight_through_a_quantised_pair():
    text = """g (float[3] x) => (float[3] y) {
        q = QuantizeLinear(w, step, zero) d = DequantizeLinear(q, step, zero)
        y = Mul(x, d) }"""
    model = jaxonnx.load(parse(text, w=np.float32([0.3, -1.1, 100]), step=np.float32(0.5), zero=np.int8(0)))
    x = np.float32([1, 2, 3])
    assert model(x).tolist() == [0.5, -2, 190.5]
    assert_close(jax.grad(lambda p: model.apply(p, x).sum())(model.params), {"w": np.float32([1, 2, 0])})
