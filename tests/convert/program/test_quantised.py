"""`dequantize=True`, on what ONNX Runtime's quantisers make of small float models."""

import functools
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization as ort
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import jaxonnx
from tests.copies import COPIES
from tests.ops.cases.quantized import f32, random_integers, scales
from tests.support import assert_close, node_model, normal, parse, run_onnxruntime


def layers(**shapes):
    return {n: normal(*shape, seed=i) / 4 for i, (n, shape) in enumerate(shapes.items())}


IMAGES = parse(
    """g (float[N,3,6,6] x) => (float[N,5] y) {
        [conv] c = Conv(x, filters, shift) [tanh] t = Tanh(c)
        [pool] p = MaxPool<kernel_shape=[2,2]>(t) [flat] f = Flatten(p)
        [first] h = MatMul(f, w) [add] a = Add(h, b) [last] y = Gemm<transB=1>(a, v, offset) }""",
    21,
    **layers(filters=(4, 3, 3, 3), shift=(4,), w=(36, 8), b=(8,), v=(5, 8), offset=(5,)),
)
WORDS = parse(
    """g (int64[N,4] x) => (float[N,4,5] y) {
        [embed] e = Gather(table, x) [first] h = MatMul(e, w) [add] a = Add(h, b)
        [tanh] t = Tanh(a) [last] y = MatMul(t, v) }""",
    21,
    **layers(table=(9, 48), w=(48, 40), b=(40,), v=(40, 5)),
)
RECURRENT = parse(
    """g (float[5,2,3] x) => (float[5,1,2,4] y) { [lstm] y = LSTM<hidden_size=4>(x, w, r, b) }""",
    21,
    **layers(w=(1, 16, 3), r=(1, 16, 4), b=(1, 32)),
)
PIXELS, IDS = normal(6, 3, 6, 6), np.random.default_rng(0).integers(9, size=(6, 4))


class Samples(ort.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x * 2 if x.dtype.kind == "f" else x}])

    def get_next(self):
        return next(self.feeds, None)


def static(source, target, x, **options):
    ort.quantize_static(source, target, Samples(x), **options)


def dynamic(source, target, x, **options):
    ort.quantize_dynamic(source, target, **options)


def fused(source, target, x, **options):
    ort.quantize_dynamic(source, source, **options)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])


def blocks(source, target, x, **options):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


UNSIGNED = {"activation_type": ort.QuantType.QUInt8, "weight_type": ort.QuantType.QUInt8}
CASES = {
    "QDQ": (IMAGES, PIXELS, static, {}),
    "QDQ by channel": (IMAGES, PIXELS, static, {"per_channel": True}),
    "QDQ of an embedding": (WORDS, IDS, static, UNSIGNED),
    "dynamic": (IMAGES, PIXELS, dynamic, {"weight_type": ort.QuantType.QUInt8}),
    "dynamic in 7 bits": (WORDS, IDS, dynamic, {"per_channel": True, "reduce_range": True}),
    "dynamic and fused": (WORDS, IDS, fused, {"reduce_range": True, "op_types_to_quantize": ["MatMul"]}),
    "dynamic LSTM": (RECURRENT, normal(5, 2, 3), dynamic, {"per_channel": True, "reduce_range": True}),
    "4 bits": (WORDS, IDS, blocks, {"op_types_to_quantize": ("MatMul", "Gather")}),
    "4 bits, symmetric": (WORDS, IDS, blocks, {"is_symmetric": True}),
    "4 bits as QDQ": (WORDS, IDS, blocks, {"quant_format": ort.QuantFormat.QDQ}),
    "QOperator": (IMAGES, PIXELS, static, {"quant_format": ort.QuantFormat.QOperator, **UNSIGNED}),
    "QOperator by channel": (
        IMAGES,
        PIXELS,
        static,
        {"quant_format": ort.QuantFormat.QOperator, "per_channel": True},
    ),
}


@functools.cache
def quantised(case):
    source, x, quantise, options = CASES[case]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        onnx.save(source, Path(folder, "float.onnx"))
        quantise(Path(folder, "float.onnx"), Path(folder, "quantised.onnx"), x, **options)
        return onnx.load(Path(folder, "quantised.onnx")), x


@functools.cache
def loaded(case):
    proto, x = quantised(case)
    return jaxonnx.load(proto, dequantize=True), x


def tensors(proto):
    return {
        t.name: (t.data_type, t.dims, numpy_helper.to_array(t).tobytes()) for t in proto.graph.initializer
    }


def gradients(model, x):
    def loss(params):
        y = model.apply(params, x)
        return (y * normal(*y.shape)).sum()

    return jax.device_get(jax.jit(jax.grad(loss))(model.params))


def assert_runs_as_saved(model, x):
    """To within the last bits, but for the few results that these move to the next level."""
    (expected,) = run_onnxruntime(model.to_proto(), {"x": x})
    assert np.isclose(model(x), expected, 1e-4, 1e-4).mean() > 0.9
    assert_close(model(x), expected, 0, abs(expected).max() / 50)


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("case", CASES)
def test_untouched_weights_give_the_file_s_results_and_its_bits(case):
    (model, x), (proto, _) = loaded(case), quantised(case)
    assert tensors(model.to_proto()) == tensors(proto)
    assert model.to_proto().graph.node == proto.graph.node
    assert_runs_as_saved(model, x)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("case", CASES)
def test_every_weight_and_gradient_is_near_the_float_model_s(case):
    (model, x), source = loaded(case), jaxonnx.load(CASES[case][0])
    ours, theirs = gradients(model, x), gradients(source, x)
    names = {name.partition("_")[0]: name for name in model.params}
    assert names.keys() == source.params.keys()
    for name, weight in jax.device_get(source.params).items():
        value, gradient = np.asarray(model.params[names[name]]), ours[names[name]]
        if value.shape != weight.shape:  # the quantiser transposes some
            value, gradient = value.mT, gradient.mT
        assert_close(value, weight, 0, abs(weight).max() / (7 if "4 bits" in case else 60))
        assert np.linalg.norm(gradient - theirs[name]) < 0.25 * np.linalg.norm(theirs[name]), name


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("case", CASES)
def test_changed_weights_are_saved_in_the_file_s_format_as_the_model_rounds_them(case):
    (model, x), (proto, _) = loaded(case), quantised(case)
    # The embedding's scale is also that of its results, so it cannot grow.
    grows = {n: 0.5 if case == "QDQ of an embedding" and "table" in n else 1.5 for n in model.params}
    old = jax.device_get(model.params)
    tuned = model.replace(params={n: grows[n] * p + normal(*p.shape) / 50 for n, p in old.items()})
    saved = tuned.to_proto()
    assert {n: t[:2] for n, t in tensors(saved).items()} == {n: t[:2] for n, t in tensors(proto).items()}
    assert_runs_as_saved(tuned, x)
    for name, value in jax.device_get(jaxonnx.load(saved, dequantize=True).params).items():
        assert_close(value, tuned.params[name], 0, abs(value).max() / (7 if "4 bits" in case else 60))


def test_a_wider_range_keeps_what_runtimes_rely_on():
    model, _ = loaded("QDQ by channel")
    old, new = model.buffers, jaxonnx.load(model.replace(params=tripled(model)).to_proto()).buffers
    growth = new["filters_scale"] / old["filters_scale"]
    assert_close(growth, np.full(4, 3 * 127 / 127.5))
    assert_close(new["shift_quantized_scale"], old["shift_quantized_scale"] * growth, atol=0)
    assert not new["filters_zero_point"].any()
    model, _ = loaded("dynamic in 7 bits")
    saved = jaxonnx.load(model.replace(params=tripled(model)).to_proto())
    assert np.abs(saved.buffers["w_quantized"]).max() == 64


def tripled(model):
    return {name: 3 * np.asarray(value) for name, value in model.params.items()}


def test_a_weight_that_cannot_be_stored_says_so():
    model, _ = loaded("QDQ of an embedding")
    with pytest.warns(jaxonnx.ModelWarning, match="'table_quantized' have left their range"):
        model.replace(params=tripled(model)).to_proto()
    with pytest.raises(jaxonnx.InvalidError, match="'w_quantized' is not finite"):
        model.replace(params={**model.params, "w_quantized": np.full((48, 40), np.nan, "f")}).to_proto()


def test_a_qdq_file_learns_and_onnxruntime_sees_it():
    model, x = loaded("QDQ")
    target = np.asarray(model(x))[::-1] / 2

    @jax.jit
    def step(params):
        found = jax.grad(lambda p: jnp.mean((model.apply(p, x) - target) ** 2))(params)
        return jax.tree.map(lambda p, g: p - g / 20, params, found)

    tuned = model.replace(params=functools.reduce(lambda p, _: step(p), range(100), model.params))
    before, after = (
        np.mean((run_onnxruntime(m.to_proto(), {"x": x})[0] - target) ** 2) for m in (model, tuned)
    )
    assert after < before / 10


def dequantiser(stored, scale, zero_point=None, **attributes):
    inputs = [stored, scale, zero_point][: 2 + (zero_point is not None)]
    proto, _ = node_model("DequantizeLinear", inputs, stored=range(3), **attributes)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None))
    proto.graph.node.append(onnx.helper.make_node("MatMul", ["x", "out0"], ["y"]))
    proto.graph.output[0].name = "y"
    return proto


def in_blocks(bits, zero_points=None, steps=None):
    inputs = [
        normal(2, 40),
        random_integers(5, 3, 2 * bits),
        scales(5, 3) if steps is None else steps,
        zero_points,
    ]
    options = {"K": 40, "N": 5, "bits": bits, "block_size": 16, "domain": "com.microsoft", "opset": 1}
    proto, _ = node_model("MatMulNBits", inputs, stored=(1, 2, 3), **options)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "x"
    return proto


@pytest.mark.parametrize(
    "proto",
    [
        dequantiser(random_integers(40, 5, dtype=ml_dtypes.uint4), scales(40, 2), block_size=3),
        dequantiser(
            random_integers(40, 5, dtype=np.int16), scales(40), random_integers(40, dtype=np.int16), axis=0
        ),
        dequantiser((normal(40, 5) * 9).astype(ml_dtypes.float8_e4m3fn), f32(0.1)),
        dequantiser(np.int32(normal(40, 5) * 2**28) | 1, f32(2**-28)),
        dequantiser(random_integers(40, 5), f32([0, 1, -0.1, 0.01, 0])),
        in_blocks(2, random_integers(5, 1)),
        in_blocks(4, normal(5, 3) * 9 + 8),
        in_blocks(8, random_integers(5, 3)),
        in_blocks(4, random_integers(5, 2), scales(5, 3) * f32([0, 1, -1])),
    ],
    ids=["ragged", "int16", "float8", "int32", "scales of 0", "2 bits", "float zeros", "8 bits", "signs"],
)
def test_unusual_codes_come_back_and_can_change(proto):
    model, x = jaxonnx.load(proto, dequantize=True), normal(2, 40)
    ((name, weight),) = model.params.items()
    assert_close([x @ weight], run_onnxruntime(proto, {"x": x}), 1e-4, 1e-3)
    assert tensors(model.to_proto()) == tensors(proto)
    assert_runs_as_saved(model.replace(params={name: 1.2 * np.asarray(weight)[::-1, ::-1]}), x)


def test_codes_inside_a_branch_train():
    text = """g (bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] t) { w = DequantizeLinear(outer, s) t = Mul(x, w) },
        else_branch = b () => (float[2] t) <int8[2] inner = {3, 4}> {
            w = DequantizeLinear(inner, s) t = Mul(x, w) }> }"""
    model = jaxonnx.load(parse(text, outer=np.int8([1, 2]), s=f32(0.5)), dequantize=True)
    found = jax.jit(jax.grad(lambda p, c: model.apply(p, c, f32([5, 7])).sum()))(model.params, False)
    assert_close(found, {"outer": f32([0, 0]), "inner": f32([5, 7])})


@pytest.mark.sweep_except("pickle")
@pytest.mark.parametrize("copied", COPIES)
def test_the_choice_survives_pickling_cutting_and_the_layers(copied):
    proto, x = quantised("dynamic in 7 bits")
    model = jaxonnx.load(proto, dequantize=True, frozen=["table*"])
    tuned = model.replace(params={n: 1.1 * np.asarray(p) for n, p in model.params.items()})
    assert tuned.buffers["table_quantized"].dtype == np.float32
    part = tuned.cut(["t"])
    assert_close(part.params, {name: tuned.params[name] for name in ("w_quantized", "b")}, 0, 0)
    assert_close(tuned.cut(inputs=["t"])(part(x)), tuned(x))
    assert copied(tuned).to_proto() == tuned.to_proto()
    assert_close(tuned.astype(jnp.bfloat16)(x), tuned(x), 0, 0.1)


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("case", ["QDQ", "dynamic", "dynamic LSTM", "QOperator", "QOperator by channel"])
def test_every_format_passes_a_gradient_to_its_input_without_an_option(case):
    (proto, x), source = quantised(case), jaxonnx.load(CASES[case][0])
    cotangent = normal(*source(x).shape)
    ours, exact = (
        jax.grad(lambda x, m=m: (m(x) * cotangent).sum())(x) for m in (jaxonnx.load(proto), source)
    )
    assert (ours * exact).sum() / np.linalg.norm(ours) / np.linalg.norm(exact) > 0.95
    assert_close(np.linalg.norm(ours), np.linalg.norm(exact), 0.05)


@pytest.mark.parametrize(
    ("nodes", "derivative"),
    [
        ("r = com.microsoft.QLinearAdd(q, s, z, q, s, z, s, z)", [2, 2, 0]),
        ("r = com.microsoft.QLinearMul(k, s, z, q, s, z, s, z)", [1.5, 1.5, 1.5]),
        ("r = com.microsoft.QLinearLeakyRelu<alpha=0.25>(q, s, z, s, z)", [1, 0.25, 1]),
        ("r = com.microsoft.QLinearConcat<axis=0>(s, z, k, s, z, q, s, z)", [1, 1, 1]),
        ("r = com.microsoft.QLinearWhere(yes, q, s, z, k, s, z, s, z)", [1, 1, 1]),
        ("r = Concat<axis=0>(k, q, q)", [2, 2, 2]),
        ("r = Max(q, k)", [1, 0, 1]),
        ("r, other = Split<num_outputs=2>(q)", [1, 1, 0]),
    ],
)
def test_operators_on_integers_pass_the_gradients_of_their_float_forms(nodes, derivative):
    text = f"g (float[3] x) => (float[] y) {{ q = QuantizeLinear(x, s, z) {nodes} "
    text += "y = DequantizeLinear(r, s, z) }"
    model = jaxonnx.load(parse(text, s=f32(0.5), z=np.int8(0), k=np.int8([3]), yes=[True]))
    assert jax.grad(lambda x: model(x).sum())(f32([4, -7, 40])).tolist() == derivative


@pytest.mark.parametrize("case", ["QDQ by channel", "QOperator by channel"])
def test_a_bias_that_outgrows_int32_widens_the_range_of_its_weight(case):
    model, _ = loaded(case)
    far = model.replace(params={**model.params, "shift_quantized": model.params["shift_quantized"] + 1e6})
    again = jaxonnx.load(far.to_proto(), dequantize=True)
    assert_close(again.params["shift_quantized"], far.params["shift_quantized"], 1e-4)


def test_unsigned_weights_in_7_bits_stay_in_them():
    proto = parse(
        "g (float[1,2] x) => (float[1,2] y) { w = DequantizeLinear(q, s, z) y = MatMul(x, w) }",
        q=np.uint8([[0, 128], [70, 60]]),
        s=f32(0.5),
        z=np.uint8(64),
    )
    model = jaxonnx.load(proto, dequantize=True)
    saved = {
        t.name: numpy_helper.to_array(t)
        for t in model.replace(params=tripled(model)).to_proto().graph.initializer
    }
    assert (saved["q"].max(), saved["z"]) == (128, 64)


def test_a_gradient_that_starts_after_the_integers_gives_none():
    proto, x = quantised("dynamic")
    found = gradients(jaxonnx.load(proto, frozen=["*"], trainable=["offset"]), x)
    assert_close(found, {"offset": normal(6, 5).sum(0)})


def test_a_pattern_for_quantised_weights_asks_for_the_option():
    with pytest.raises(jaxonnx.InvalidError, match=r"misses the quantised weights.*dequantize=True"):
        jaxonnx.load(quantised("QDQ")[0], trainable=["*quantized"])


def test_a_scale_trains_only_by_its_exact_name():
    proto, _ = quantised("QDQ")
    load = functools.partial(jaxonnx.load, proto, dequantize=True, frozen=["*"])
    assert load(trainable=["w_*"]).params.keys() == {"w_quantized"}
    with pytest.raises(jaxonnx.InvalidError, match="exact name: 'w_scale'"):
        load(trainable=["w_s*"])
    assert load(trainable=["w_scale"]).params.keys() == {"w_scale"}


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Transpose(q) c = Cast<to=3>(r) y = DequantizeLinear(c, s, z)",
        """y = If(yes) <then_branch = a () => (float[3] t) { t = DequantizeLinear(q, s, z) },
            else_branch = b () => (float[3] t) { t = Neg(x) }>""",
    ],
    ids=["moved", "in a branch"],
)
def test_a_pair_that_lies_apart_passes_gradients(nodes):
    text = f"g (float[3] x) => (float[3] y) {{ q = QuantizeLinear(x, s, z) {nodes} }}"
    proto, x = parse(text, s=f32(0.5), z=np.int8(0), yes=True), f32([0.3, -7, 100])
    model = jaxonnx.load(proto)
    assert jax.grad(lambda x: model(x).sum())(x).tolist() == [1, 1, 0]


def test_a_fused_attention_has_the_gradients_of_its_float_form():
    options = {"domain": "com.microsoft", "opset": 1, "num_heads": 2}
    x, w, bias, step = (
        random_integers(2, 3, 8, dtype=np.int8),
        random_integers(8, 24, dtype=np.int8),
        normal(24),
        f32(2**-7),
    )
    proto, _ = node_model("QAttention", [x, w, bias, step, step], stored=range(1, 5), **options)
    source, _ = node_model("Attention", [x * step, w * step, bias], stored=(1, 2), **options)
    ours = gradients(jaxonnx.load(proto, dequantize=True), x)
    assert_close(ours, gradients(jaxonnx.load(source), x * step), 1e-4)


def test_float16_blocks_train_in_float32():
    inputs = [normal(2, 32, dtype=np.float16), random_integers(5, 2, 8), scales(5, 2, dtype=np.float16)]
    options = {"K": 32, "N": 5, "block_size": 16, "domain": "com.microsoft", "opset": 1}
    proto, feeds = node_model("MatMulNBits", inputs, stored=(1, 2), **options)
    model = jaxonnx.load(proto, dequantize=True)
    tuned = model.replace(params=tripled(model))
    assert (tuned.params["in1"].dtype, tuned(inputs[0]).dtype) == (np.float32, np.float16)
    assert_close([tuned(inputs[0])], run_onnxruntime(tuned.to_proto(), feeds), 2e-3, 2e-3)
    assert tensors(model.to_proto()) == tensors(proto)
