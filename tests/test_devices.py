"""A batch split over four devices, and lowering for hardware that the tests do not have."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxonnx
from jaxonnx import ops, spatial
from tests.support import assert_close, normal, parse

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


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", MODELS)
def test_the_training_step_lowers(name, platform):
    source, x = MODELS[name]
    model = jaxonnx.load(source)
    exported = jax.export.export(training_step(model), platforms=[platform])(model.params, x)
    assert [a.shape for a in exported.out_avals] == [p.shape for p in jax.tree.leaves(model.params)]
    assert "callback" not in exported.mlir_module()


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


def test_two_processes_train_to_the_same_weights():
    lines = run_python(ROOT / "examples/train_distributed.py", "--steps", "30").splitlines()
    reports = [line.split() for line in lines if line.startswith("process")]
    assert len(reports) == 2
    assert reports[0][2:] == reports[1][2:]
    assert float(reports[0][5]) < float(reports[0][3])


def test_a_second_process_hits_the_persistent_cache(tmp_path):
    script = f"""
import jax, jaxonnx, numpy
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jaxonnx.load({str(MODELS["torchscript"][0])!r})(numpy.zeros((2, 1, 42, 42), "float32"))"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (run_python("-c", script, **settings) for _ in range(2))
    assert ("cache_misses" in first, "cache_hits" in first) == (True, False)
    assert ("cache_misses" in second, "cache_hits" in second) == (False, True)
