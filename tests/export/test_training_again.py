"""What an exported file keeps for further training: which weights are separate, and where gradients stop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonnx
from tests.export.checking import assert_exports, checked, op_types
from tests.support import assert_close, normal


def reloaded(function, *inputs):
    return jaxonnx.load(checked(jaxonnx.export(function, *inputs)))


def test_flax_s_clones_are_separate_and_its_ties_stay():
    from flax import nnx

    layer = nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0))
    clone = nnx.clone(layer)
    shared = clone.scale.get_value()
    model = reloaded(nnx.Sequential(layer, clone, layer), ("n", 3))
    assert model.params.keys() == {f"layers.{i}.{name}" for i in (0, 1) for name in ("scale", "bias")}
    assert model.buffers.keys() == {f"layers.{i}.{name}" for i in (0, 1) for name in ("mean", "var")}
    assert len(reloaded(lambda x: clone(layer(x)), ("n", 3)).params) == 4
    assert clone.scale.get_value() is shared


def test_leaves_of_a_pytree_are_separate_even_if_they_are_one_array():
    layer = eqx.nn.Linear(3, 3, key=jax.random.key(0))
    twice, names = eqx.nn.Sequential([layer, layer]), ("weight", "bias")
    for function in jax.vmap(twice), eqx.filter_jit(eqx.filter_vmap(twice)), jax.jit(lambda x: twice(x[0])):
        assert reloaded(function, ("n", 3)).params.keys() == {
            f"layers.{i}.{n}" for i in (0, 1) for n in names
        }
    assert reloaded(lambda x: layer(layer(x)), (3,)).params.keys() == set(names)

    first, second, both = np.zeros(3), np.zeros(3), dict.fromkeys("ab", jnp.ones(3))
    model = reloaded(lambda x: (x + first) * both["a"] + second * x * both["b"], (3,))
    assert model.params.keys() == {"first", "second", "both.a", "both.b"}


def stops(model):
    notes = [(n.op_type, {p.key: p.value for p in n.metadata_props}) for n in checked(model).graph.node]
    return notes.count(("Identity", {"jaxonnx.stop_gradient": "1"}))


def test_a_stopped_gradient_is_noted_where_there_is_one_to_stop():
    w = jnp.asarray(normal(3))

    def function(x):
        without_gradient = lax.stop_gradient((x.argmax(), jnp.arange(3.0), x.shape[0] * jnp.ones(3)))
        return x + lax.stop_gradient(jnp.round(x) - x), x * lax.stop_gradient(w)[None], without_gradient

    model, x = assert_exports(function, ("n", 3), sizes=[2]), normal(2, 3)
    assert stops(model) == 2
    gradients = jax.grad(lambda params, x: sum(y.sum() for y in model.apply(params, x)[:2]), (0, 1))(
        model.params, x
    )
    assert_close(gradients, ({"w": np.zeros(3)}, np.tile(1 + w, (2, 1))))


def test_stopped_gradients_within_jax_s_functions_and_fusions_cost_no_node():
    def by_hand(x):
        powers = jnp.exp(x - lax.stop_gradient(x.max(-1, keepdims=True)))
        return powers / powers.sum(-1, keepdims=True)

    assert op_types(jaxonnx.export(lambda x: jax.nn.log_softmax(by_hand(x)), ("n", 3))) == [
        "Softmax",
        "LogSoftmax",
    ]
    assert stops(jaxonnx.export(lambda x: jnp.linalg.solve(x, jax.nn.logsumexp(x, 0)), (3, 3))) == 0


def test_a_keras_model():
    import keras
    from keras import layers

    with jax.numpy_dtype_promotion("standard"):
        image = keras.Input((6, 6, 2))
        features = layers.BatchNormalization(name="norm")(layers.Conv2D(3, 3, name="conv")(image))
        features = layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(features))
        network = keras.Model(image, {"scores": layers.Dense(2, name="head")(features)})
        network.set_weights([w + np.abs(normal(*w.shape)) for w in network.get_weights()])
        model = assert_exports(network, ("n", 6, 6, 2), sizes=[2])
        with pytest.raises(jaxonnx.UnsupportedError, match="training=False"):
            jaxonnx.export(lambda x: network(x, training=True), ("n", 6, 6, 2))
        with pytest.raises(jaxonnx.UnsupportedError, match="Build and train it first"):
            jaxonnx.export(layers.Dense(2), ("n", 3))
    assert model.params.keys() == {
        "conv.kernel",
        "conv.bias",
        "norm.gamma",
        "norm.beta",
        "head.kernel",
        "head.bias",
    }
    assert model.buffers.keys() == {"norm.moving_mean", "norm.moving_variance"}
    assert model.output_names == ("scores",) and "BatchNormalization" in op_types(model)
    assert np.isfinite(network.get_weights()[-3]).all()  # no tracer is left in a variable
