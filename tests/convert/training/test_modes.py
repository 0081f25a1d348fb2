"""What trains, which statistics a norm uses, and where random numbers come from."""

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxonnx
import jaxonnx.equinox
from tests.support import assert_close, normal, parse, run_onnxruntime

X = normal(8, 3, 2) + 2


def two_norms(batch="N", attributes="", end="y = Identity(h)", **options):
    def norm(name, x):
        statistics = f", {name}_new_mean, {name}_new_var" if "training_mode" in attributes else ""
        inputs = ", ".join(f'"{name}.{leaf}"' for leaf in ("weight", "bias", "mean", "var"))
        operator = f"BatchNormalization<momentum=0.5 {attributes}>"
        return f'["/{name}/Norm"] {x[1]}{statistics} = {operator}({x[0]}, {inputs})'

    leaves = {"weight": 2, "bias": 0.5, "mean": 1, "var": 4}
    stored = {f"{name}.{leaf}": np.full(3, x, np.float32) for name in "ab" for leaf, x in leaves.items()}
    text = (
        f"g (float[{batch},3,2] x) => (float[{batch},3,2] y) {{ {norm('a', 'xg')} {norm('b', 'gh')} {end} }}"
    )
    return jaxonnx.load(parse(text, ratio=np.float32(0.5), on=True, **stored), **options)


def normalised(x, by_batch):
    mean, variance = (x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)) if by_batch else (1, 4)
    return 2 * (x - mean) / np.sqrt(variance + 1e-5) + 0.5


def train(model, x=X, **options):
    return model.apply_training(model.params, model.buffers, x, **options)


@pytest.mark.parametrize(
    ("loading", "choice", "by_batch"),
    [
        ({}, None, (True, True)),
        ({"frozen": ["a.*"]}, None, (False, True)),
        ({"frozen": ["a.weight", "a.bias"]}, None, (True, True)),
        ({"frozen": ["*"], "trainable": ["a.*"]}, None, (True, False)),
        ({"frozen": ["*"]}, True, (True, True)),
        ({}, False, (False, False)),
        ({}, ["/b/*"], (False, True)),
        ({"frozen": ["*"]}, "a.var", (True, False)),
    ],
)
def test_which_norms_use_the_batch_also_after_saving(loading, choice, by_batch):
    model = jaxonnx.load((first := two_norms(**loading)).to_proto())
    y, buffers = train(model, batch_statistics=choice)
    assert model.params.keys() == first.params.keys()
    assert_close(y, normalised(normalised(X, by_batch[0]), by_batch[1]), 1e-4)
    assert tuple(bool((buffers[f"{name}.mean"] != 1).all()) for name in "ab") == by_batch


def test_a_saved_file_can_be_thawed_again_but_no_wildcard_makes_a_statistic_a_parameter():
    saved = two_norms(frozen=["*"]).to_proto()
    model = jaxonnx.load(saved, trainable=["a.*"])
    assert model.params.keys() == {"a.weight", "a.bias"}
    assert_close(train(model)[0], normalised(normalised(X, True), False), 1e-4)
    assert "a.mean" in jaxonnx.load(saved, trainable=["a.mean"]).params
    reasons = {w.name: (w.kind, w.reason) for w in model.weights}
    assert [reasons[name] for name in ("a.bias", "b.bias", "b.var")] == [
        ("param", "trainable='a.*'"),
        ("buffer", "frozen='*'"),
        ("buffer", "a running statistic"),
    ]


def test_damaged_notes_in_a_file_are_named():
    proto = two_norms(frozen=["*"]).to_proto()
    proto.metadata_props[0].value = '{"groups": 3}'
    with pytest.raises(jaxonnx.InvalidError, match=r"jaxonnx\.training"):
        jaxonnx.load(proto)


def test_buffers_have_no_gradient():
    model = two_norms(frozen=["a.weight"])
    for loss in (lambda m: (m(X) ** 3).sum(), lambda m: (train(m, batch_statistics="b.*")[0] ** 3).sum()):
        gradient = jax.grad(loss)(model)
        assert gradient.params["b.weight"].all() and not np.any(list(gradient.buffers.values()))


@pytest.mark.parametrize(("producer", "ddof"), [("pytorch", 1), ("other", 0)])
def test_the_running_variance_is_the_sources(producer, ddof):
    proto = two_norms().to_proto()
    proto.producer_name = producer
    assert_close(train(jaxonnx.load(proto))[1]["a.var"], 2 + X.var((0, 2), ddof=ddof) / 2)


def test_axis_name_pools_over_vmap_and_shard_map():
    expected, single, model = train(two_norms()), two_norms(batch=1), two_norms()
    y, buffers = jax.vmap(lambda x: train(single, x, axis_name="i"), 0, (0, None), "i")(X[:, None])
    assert_close((y[:, 0], buffers), expected, 1e-4)
    mesh, split = jax.sharding.Mesh(jax.devices()[:4], "i"), PartitionSpec("i")
    sharded = jax.shard_map(
        lambda x: train(model, x, axis_name="i"),
        mesh=mesh,
        in_specs=split,
        out_specs=(split, PartitionSpec()),
    )
    assert_close(jax.jit(sharded)(X), expected, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(two_norms(batch=1), X[:1]), "fixed at 1.*axis_name.*batch_statistics"),
        (lambda: jax.vmap(jax.jit(lambda x: train(two_norms(), x)))(X[:, None]), "under `vmap`.*axis_name"),
        (lambda: train(two_norms(), axis_name="i"), "no vmap or shard_map around"),
        (lambda: train(two_norms(), batch_statistics=["c.*"]), "matches nothing.*BatchNormalization"),
        (lambda: train(two_norms(), batch_statistics=3), "a list of names"),
        (lambda: train(two_norms(), key=0), "expected a random key"),
        (lambda: train(two_norms(end="y = Dropout(h)")), "key"),
    ],
)
def test_what_would_spoil_a_run_is_an_error(call, message):
    with pytest.raises(jaxonnx.InvalidError, match=message):
        call()


def test_one_value_for_each_channel_is_an_error():
    text = "g (float[N,2] x) => (float[N,2] y) { y = BatchNormalization(x, s, s, m, v) }"
    model = jaxonnx.load(parse(text, **dict.fromkeys("smv", np.ones(2, np.float32))))
    with pytest.raises(jaxonnx.InvalidError, match="one value for each channel"):
        train(model, normal(1, 2))


def written_for_training():
    return two_norms(attributes=", training_mode=1", end="y = Dropout(h, ratio, on)")


def test_a_file_that_is_written_for_training():
    model, still = written_for_training(), normalised(normalised(X, False), False)
    assert (model(X) == 0).any() and not np.array_equal(model(X), model(X))
    inference = model.for_inference()
    assert_close([inference(X), *run_onnxruntime(inference.to_proto(), {"x": X})], [still] * 2)
    key = jax.random.key(0)
    assert_close(train(inference, key=key), train(model, key=key))
    assert_close(train(model, key=key, batch_statistics=False)[0].max(), 2 * still.max(), 0.3)


def test_a_norm_that_was_in_eval_among_training_ones_stays_so():
    proto = written_for_training().to_proto()
    del proto.graph.node[0].attribute[1], proto.graph.node[0].output[1:]
    buffers = train(jaxonnx.load(proto).for_inference(), key=jax.random.key(0))[1]
    assert [bool((buffers[name] == 1).all()) for name in ("a.mean", "b.mean")] == [True, False]


def test_an_equinox_layer_takes_the_modes():

    make = eqx.nn.make_with_state(jaxonnx.equinox.OnnxModule)
    layer, state = make(written_for_training())
    assert_close(layer(X, state=state)[0], normalised(normalised(X, False), False))
    layer, state = make(two_norms(batch=1), axis_name="i")
    layer, key = eqx.nn.inference_mode(layer, False), jax.random.key(0)
    y, _ = jax.vmap(lambda x: layer(x, state=state, key=key, batch_statistics="a.*"), 0, (0, None), "i")(
        X[:, None]
    )
    assert_close(y[:, 0], normalised(normalised(X, True), False), 1e-4)


def test_a_flax_layer_takes_the_modes():
    from jaxonnx.flax import OnnxModule

    layer, still = OnnxModule(written_for_training()), normalised(normalised(X, False), False)
    assert_close([layer(X), jaxonnx.export(layer, X.shape)(X)], [still] * 2)
    layer = OnnxModule(two_norms(), batch_statistics=["b.*"])
    layer.train()
    assert_close(layer(X, batch_statistics=False), still)
    assert_close(layer(X), normalised(normalised(X, False), True), 1e-4)


def noise(attributes=""):
    text = f"""g (float[8] x) => (float[8] n, float[8] m) {{
        n = RandomNormalLike{attributes}(x) m = RandomUniformLike(x) }}"""
    return jaxonnx.load(parse(text))


def test_only_a_plain_call_draws_without_a_key():
    model, x = noise(), np.zeros(8, np.float32)
    assert not np.any(model(x)[0] == model(x)[0])
    for call in (lambda: model.apply({}, x), jax.jit(lambda: model(x)), lambda: jax.vmap(model)(x[None])):
        with pytest.raises(jaxonnx.InvalidError, match="key"):
            call()


def test_dropout_that_an_input_switches_off_needs_no_key():
    text = "g (float[8] x, bool on) => (float[8] y) { y = Dropout(x, ratio, on) }"
    model, x = jaxonnx.load(parse(text, ratio=np.float32(0.5))), normal(8)
    assert_close(model.apply({}, x, False), x, 0, 0)
    for call in (model.apply, jax.jit(model.apply)):
        with pytest.raises(jaxonnx.InvalidError, match="key"):
            call({}, x, True)


def test_a_model_that_draws_exports_without_a_key():
    exported, x = jaxonnx.export(noise(), (8,)), np.zeros(8, np.float32)
    assert not np.any(exported(x)[0] == exported(x)[0])


def test_a_seed_counts_as_a_key():
    model, x = noise("<seed=3.0>"), np.zeros(8, np.float32)
    assert_close([model(x)[0], jax.jit(model.cut(["n"]))(x)], [model(x)[0]] * 2, 0, 0)
