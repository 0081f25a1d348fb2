"""Real models with free axes under `jax.export`, and in buckets."""

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx._cli.comparison import relative_error
from tests.models.test_real_models import TOLERANCE
from tests.models.zoo import ZOO, path_of
from tests.support import count_compilations, normal, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The shapes in Piper follow from its values, and those in Silero from its sampling rate.
JITTABLE = [name for name in ZOO if name not in ("piper", "silero-vad")]
TOKENS = ("batch, length", ["length <= 512"], [(1, 1), (2, 7), (3, 40)])
PHOTOS = ("batch, 3, height, width", [], [(1, 3, 64, 64), (2, 3, 97, 50), (3, 3, 33, 128)])
FREE = {"minilm": TOKENS, "distilgpt2": TOKENS, "resnet-50": PHOTOS}


@pytest.mark.parametrize("name", JITTABLE)
def test_one_export_with_its_gradient_serves_three_sizes(name):
    model, given = jaxonnx.load(path_of(name)), ZOO[name].inputs(0)
    rest = next(iter(given.values())).shape[1:]
    shape, constraints, sizes = FREE.get(name, ("batch, ...", [], [(n, *rest) for n in (1, 2, 3)]))
    calls = [{key: np.resize(x, size) for key, x in given.items()} for size in sizes]
    narrow = [jax.device_put(feeds) for feeds in calls]
    specs = jax.export.symbolic_args_specs((model.params, narrow[0]), (None, shape), constraints=constraints)
    function = jax.jit(lambda params, feeds: list(model.run(feeds, params=params).values()))
    restored = jax.export.deserialize(jax.export.export(function)(*specs).serialize(vjp_order=1))
    assert restored.has_vjp()
    for feeds, arrays in zip(calls, narrow):
        results = jax.jit(restored.call)(model.params, arrays)
        assert relative_error(results, run_onnxruntime(path_of(name), feeds)) <= TOLERANCE[name]
    jax.clear_caches()


def test_the_exported_gradient_of_minilm_is_the_model_s():
    model, feeds = jaxonnx.load(path_of("minilm")), jax.device_put(ZOO["minilm"].inputs(1))

    def loss(params, feeds):
        return (model.run(feeds, params=params)["last_hidden_state"] * normal(1, 1, 384)).sum()

    specs = jax.export.symbolic_args_specs((model.params, feeds), (None, TOKENS[0]), constraints=TOKENS[1])
    exported = jax.export.export(jax.jit(jax.grad(loss)))(*specs)
    ours, expected = (
        np.concatenate([g.ravel() for g in f(model.params, feeds).values()])
        for f in (exported.call, jax.jit(jax.grad(loss)))
    )
    assert relative_error([ours], [expected]) <= 1e-4


def test_minilm_compiles_six_times_for_every_length_up_to_128():
    model = jaxonnx.load(path_of("minilm"))
    encode = model.bucketed({"sequence_length": [16, 32, 64, 128]}, fill={"attention_mask": 0})
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    calls = [
        dict(zip(model.input_names, (ids[:, :n], ids[:, :n] * 0 + 1, ids[:, :n] * 0))) for n in range(1, 129)
    ]
    with count_compilations() as compiled:
        results = [encode(*feeds.values()) for feeds in calls]
    assert len(compiled) == 4 + 2  # the buckets, and the two exact lengths that show no stride
    for i in (0, 20, 64, 127):
        assert relative_error([results[i]], run_onnxruntime(path_of("minilm"), calls[i])) <= 1e-4
