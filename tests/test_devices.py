"""A batch split over four devices, and lowering for hardware that the tests do not have."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxonnx
from jaxonnx import ops, spatial
from jaxonnx._core import exact
from tests.support import assert_close, node_model, normal, parse, run_reference

ROOT = Path(__file__).parents[1]
TRANSFORMER = parse(
    """g (int64[N,5] ids) => (float[N,4] y) {
        tokens = Gather(embedding, ids)
        batch = Shape<end=1>(ids) shape = Concat<axis=0>(batch, rest) first = Expand(class_token, shape)
        x = Concat<axis=1>(first, tokens)
        q = MatMul(x, w) attended = Attention<q_num_heads=2, kv_num_heads=2>(q, x, x)
        normed = LayerNormalization(attended, scale)
        steps = Transpose<perm=[1,0,2]>(normed)
        all, last = GRU<hidden_size=4>(steps, gate_w, gate_r)
        y = Squeeze(last, axes) }""",
    23,
    embedding=normal(9, 4),
    rest=[1, 4],
    class_token=normal(1, 1, 4),
    w=normal(4, 4),
    scale=normal(4),
    gate_w=normal(1, 12, 4),
    gate_r=normal(1, 12, 4, seed=1),
    axes=[0],
)
MODELS = {
    "torchscript": (ROOT / "examples/spatial_transformer.onnx", normal(8, 1, 42, 42)),
    "dynamo": (ROOT / "tests/fixtures/dynamo.onnx", normal(8, 1, 12, 12)),
    "transformer": (TRANSFORMER, np.arange(40, dtype=np.int32).reshape(8, 5) % 9),
}


def training_step(model):
    return jax.jit(jax.grad(lambda params, x: (model.apply(params, x) ** 2).mean()))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    return jax.make_mesh((4,), ("batch",), axis_types=(request.param,), devices=jax.devices("cpu"))


def split(tree, mesh, *axes):
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(*axes)))


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("name", MODELS)
def test_a_split_batch_gives_the_same_gradients_with_no_all_gather(name, mesh):
    source, x = MODELS[name]
    model = jaxonnx.load(source)
    # Off the identity warp, where rounding decides between two slopes.
    params = {key: p + normal(*p.shape) / 100 for key, p in model.params.items()}
    expected = training_step(model)(params, x)
    with jax.set_mesh(mesh):
        inputs = split(params, mesh), split(x, mesh, "batch")
        step = training_step(model).lower(*inputs).compile()
        assert_close(step(*inputs), expected, 1e-4)
    assert "all-gather" not in step.as_text()


def test_shard_map_gives_a_model_the_gradients_of_one_device():
    source, x = MODELS["dynamo"]
    model = jaxonnx.load(source)
    params = {key: p + normal(*p.shape) / 100 for key, p in model.params.items()}
    gradient = jax.grad(lambda params, x: jax.lax.pmean((model.apply(params, x) ** 2).mean(), "batch"))
    mesh, specs = Mesh(jax.devices("cpu"), ("batch",)), (PartitionSpec(), PartitionSpec("batch"))
    step = jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=PartitionSpec())
    assert_close(jax.jit(step)(params, x), training_step(model)(params, x), 1e-4)


def test_a_plain_call_keeps_the_batch_split_without_a_current_mesh(mesh):
    source, x = MODELS["transformer"]
    model = jaxonnx.load(source)
    y = model(split(x, mesh, "batch"))
    assert y.sharding.shard_shape(y.shape) == (2, 4)
    assert_close(y, model(x))


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, theta: ops.grid_sample(x, ops.affine_grid(theta, x.shape)),
        lambda x, theta: spatial.warp(x, ops.affine_grid(theta, x.shape), mode="cubic"),
        lambda x, theta: ops.max_pool(x, kernel_shape=[3, 3], strides=[2, 2]) * theta.sum(),
    ],
)
@pytest.mark.parametrize("size", [8, 200])
def test_operators_keep_the_batch_split(layer, size, mesh):
    inputs = normal(4, 2, size, size), normal(4, 2, 3)
    gradient = jax.jit(jax.grad(lambda *xs: layer(*xs).mean(), (0, 1)))
    expected = gradient(*inputs)
    with jax.set_mesh(mesh):
        step = gradient.lower(*split(inputs, mesh, "batch")).compile()
        assert_close(step(*split(inputs, mesh, "batch")), expected, 1e-3, 1e-4)
    assert "all-gather" not in step.as_text()


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", MODELS)
def test_the_training_step_lowers(name, platform):
    source, x = MODELS[name]
    model = jaxonnx.load(source)
    exported = jax.export.export(training_step(model), platforms=[platform])(model.params, x)
    assert [a.shape for a in exported.out_avals] == [p.shape for p in jax.tree.leaves(model.params)]
    assert "callback" not in exported.mlir_module()


def lowered(platform, function, *inputs):
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()


def with_gradients(function):
    def run(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        return y, pull_back(y)

    return run


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def codes(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


IMAGES = floats(8, 64, 112, 112)
# A function, its inputs, and how often some operations occur in its program for a GPU or TPU.
PROGRAMS = {
    "depthwise Conv": (
        with_gradients(functools.partial(ops.conv, group=64)),
        [IMAGES, floats(64, 1, 7, 7)],
        {"convolution": 3},
    ),
    "strided Conv": (
        with_gradients(functools.partial(ops.conv, strides=[2, 2])),
        [floats(8, 3, 224, 224), floats(64, 3, 3, 3)],
        {"convolution": 3},
    ),
    "ConvTranspose": (
        functools.partial(ops.conv_transpose, strides=[2, 2]),
        [IMAGES, floats(64, 8, 3, 3)],
        {"convolution": 1},
    ),
    "MaxPool": (
        with_gradients(functools.partial(ops.max_pool, kernel_shape=[3, 3], strides=[2, 2])),
        [IMAGES],
        {"scatter": 0, "select_and_scatter": 0},
    ),
    "Resize": (
        with_gradients(lambda x: ops.resize(x, None, None, [8, 64, 150, 150], mode="linear")),
        [IMAGES],
        {"scatter": 0},
    ),
    "ReduceMax": (lambda x: ops.reduce_max(x, [2, 3]), [IMAGES], {"reduce": 1}),
    "MatMulInteger": (ops.matmul_integer, [codes(4, 1536), codes(1536, 8), codes()], {"dot_general": 1}),
    "ConvInteger": (
        ops.conv_integer,
        [codes(2, 64, 5, 5), codes(8, 64, 3, 3)],
        {"dot_general": 1, "convolution": 0},
    ),
    "ConvInteger with a large kernel": (
        ops.conv_integer,
        [codes(1, 1, 20, 20), codes(2, 1, 17, 17)],
        {"convolution": 0},
    ),
    "Multinomial": (lambda x: ops.multinomial(x, seed=0.0), [floats(4, 1000)], {}),
    "Unpack": (lambda x: ops.unpack(x, 40, radix=3, group_size=5), [codes(8)], {}),
}


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_devices_get_no_loop_and_nothing_that_is_made_for_a_cpu(name):
    function, inputs, expected = PROGRAMS[name]
    traced = jax.jit(function).trace(*inputs)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        counts = {op: len(re.findall(rf"= \"?stablehlo\.{op}\b", text)) for op in ["while", *expected]}
        assert counts == {"while": 0, **expected}
        assert "inlineable" not in text
        assert name != "Resize" or "batching_dims" not in text


@pytest.fixture
def as_other_devices(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, **branches: branches["default"](*args))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("as_other_devices")
@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        (codes(2, 3, 700), codes(700, 5, dtype=np.int8), codes(), codes(5, dtype=np.int8)),
        (codes(3, 9, dtype=np.int8), codes(2, 9, 4), codes(3, 1, dtype=np.int8), None),
        (codes(9), codes(2, 9, 4), None, codes(2, 1, 4)),
        (np.full(9000, 255, np.uint8), np.full(9000, 255, np.uint8), None, None),
    ],
)
def test_the_integer_product_of_other_devices_is_exact(a, b, a_zero, b_zero):
    rows, columns = (x.astype(int) - (0 if zero is None else zero) for x, zero in ((a, a_zero), (b, b_zero)))
    assert_close(ops.matmul_integer(a, b, a_zero, b_zero), rows @ columns)


@pytest.mark.usefixtures("as_other_devices")
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        (codes(2, 6, 9, 8), codes(4, 3, 3, 2), {"group": 2, "pads": [2, 0, 1, 1], "strides": [2, 3]}),
        (codes(1, 3, 12, dtype=np.int8), codes(3, 1, 3), {"group": 3, "pads": [1, 4], "dilations": [2]}),
    ],
)
def test_the_integer_convolution_of_other_devices_is_exact(x, w, options):
    x_zero, w_zero = codes(dtype=x.dtype), codes(len(w))
    centred = [np.float64(x) - x_zero, np.float64(w) - w_zero.reshape(-1, *[1] * (w.ndim - 1))]
    (expected,) = run_reference(*node_model("Conv", centred, **options))
    assert_close(ops.conv_integer(x, w, x_zero, w_zero, **options), expected.astype(np.int32))


@pytest.mark.usefixtures("as_other_devices")
def test_the_resize_of_other_devices_matches_the_reference():
    inputs = [normal(2, 2, 5, 7), None, None, np.array([2, 2, 8, 5])]
    (expected,) = run_reference(*node_model("Resize", inputs, mode="cubic"))
    assert_close(ops.resize(*inputs, mode="cubic"), expected)


def test_a_gpu_divides_float32_in_float64_which_rounds_correctly():
    text = lowered("cuda", ops.div, floats(4), floats(4))
    assert re.findall(r"stablehlo.divide.*tensor<4x(\w+)>", text) == ["f64"]
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, 2e-38, 1])
    x, divisor = np.meshgrid(*[np.concatenate([edges, np.arange(200, dtype=np.float32), normal(200)])] * 2)
    with jax.enable_x64(), np.errstate(all="ignore"):
        actual, expected = np.asarray(jax.jit(exact._divide_in_float64)(x, divisor)), x / divisor
    is_subnormal = np.abs(expected) < np.finfo(np.float32).tiny  # a CPU flushes those to zero
    np.testing.assert_array_equal(actual[~is_subnormal], expected[~is_subnormal])


def run_python(*arguments, **variables):
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "",
        **variables,
    }
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.sweep
def test_two_processes_train_to_the_same_weights():
    lines = run_python(ROOT / "examples/train_distributed.py", "--steps", "30").splitlines()
    reports = [line.split() for line in lines if line.startswith("process")]
    assert len(reports) == 2
    assert reports[0][2:] == reports[1][2:]
    assert float(reports[0][5]) < float(reports[0][3])


@pytest.mark.sweep
def test_a_second_process_hits_the_persistent_cache(tmp_path):
    script = f"""
import jax, jaxonnx, numpy
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jaxonnx.load({str(MODELS["torchscript"][0])!r})(numpy.zeros((2, 1, 42, 42), "float32"))"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (run_python("-c", script, **settings) for _ in range(2))
    assert ("cache_misses" in first, "cache_hits" in first) == (True, False)
    assert ("cache_misses" in second, "cache_hits" in second) == (False, True)
