import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from skimage.transform import resize

import jaxonnx
import jaxonnx.equinox
from tests.support import assert_close, normal, parse, run_onnxruntime

TRANSFORMS = ["affine", "perspective", "thin_plate", "bspline"]
X = normal(8, 3) + 2
# Moves whatever it is given, even with no gradient.
DECAYING = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1))


def normalised_model():
    text = """g (float[N, 3] x) => (float[N, 2] y) {
        normalised = BatchNormalization<momentum = 0.75>(x, scale, bias, mean, var)
        y = MatMul(normalised, w)
    }"""
    ones, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    return jaxonnx.load(parse(text, scale=ones, bias=zeros + 0.1, mean=zeros + 0.5, var=ones, w=normal(3, 2)))


def dropout_model():
    return jaxonnx.load(parse("g (float[N, 3] x) => (float[N, 3] y) { y = Dropout(x) }"))


def train_in_flax(model, training):
    from flax import nnx

    from jaxonnx.flax import OnnxModule

    network = nnx.Sequential(OnnxModule(model), nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    if training:
        network.train()

    @nnx.jit
    def step(network, optimiser):
        optimiser.update(network, nnx.grad(lambda network: (network(X) ** 2).mean())(network))

    step(network, nnx.Optimizer(network, DECAYING, wrt=nnx.Param))
    network.eval()
    return network.layers[0].to_model(), network.layers[0](X)


def train_in_equinox(model, training):
    def build():
        return eqx.nn.Sequential([jaxonnx.equinox.OnnxModule(model), eqx.nn.Lambda(jnp.square)])

    network, state = eqx.nn.make_with_state(build)()
    network = eqx.nn.inference_mode(network, not training)

    def loss(network, state):
        y, state = network(X, state, key=jax.random.key(0))
        return y.mean(), state

    gradients, state = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(network, state)
    arrays = eqx.filter(network, eqx.is_array)
    updates, _ = DECAYING.update(gradients, DECAYING.init(arrays), arrays)
    layer = eqx.nn.inference_mode(eqx.apply_updates(network, updates))[0]
    return layer.to_model(state), layer(X, state=state)[0]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("train", [train_in_flax, train_in_equinox])
def test_an_imported_submodule_trains_and_saves(train, training, tmp_path):
    model = normalised_model()
    trained, y = train(model, training)
    assert trained.params.keys() == {"scale", "bias", "w"}
    assert all((trained.params[name] != model.params[name]).all() for name in model.params)
    if training:
        assert_close(trained.buffers["mean"], 0.75 * 0.5 + 0.25 * X.mean(0))
    else:
        assert_close(trained.buffers, model.buffers, 0, 0)
    trained.save(tmp_path / "trained.onnx")
    assert_close([y], run_onnxruntime(tmp_path / "trained.onnx", {"x": X}))


def test_flax_drops_anew_at_each_training_call_and_follows_views():
    from flax import nnx

    from jaxonnx.flax import OnnxModule

    layer = OnnxModule(dropout_model(), rngs=nnx.Rngs(3))
    training = nnx.view(layer, deterministic=False)
    assert (training(X) != training(X)).any()
    assert_close(layer(X), X)


def test_equinox_needs_a_state_only_for_buffers_and_a_key_only_for_training():
    layer = jaxonnx.equinox.OnnxModule(dropout_model())
    assert_close(layer(X), X)
    training = eqx.nn.inference_mode(layer, False)
    assert (training(X, key=jax.random.key(0)) != training(X, key=jax.random.key(1))).any()
    with pytest.raises(jaxonnx.Error, match="no key"):
        training(X)
    with pytest.raises(jaxonnx.Error, match="make_with_state"):
        jaxonnx.equinox.OnnxModule(normalised_model())(X)


def in_flax(size, **options):
    from flax import nnx

    from jaxonnx.flax import SpatialTransformer

    network = nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.Linear(size, 3, rngs=nnx.Rngs(0)))
    return SpatialTransformer(network, 3, **options)


def in_equinox(size, **options):
    network = eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(size, 3, key=jax.random.key(0))])
    return jaxonnx.equinox.SpatialTransformer(network, 3, **options)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_flax_starts_as_the_identity(transform):
    images = normal(2, 5, 7, 3)
    np.testing.assert_array_equal(in_flax(105, transform=transform)(images), images)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_equinox_starts_as_the_identity_on_a_volume(transform):
    volume, layer = normal(2, 3, 4, 5), in_equinox(120, transform=transform, rank=3)
    np.testing.assert_array_equal(eqx.filter_jit(layer)(volume), volume)


def test_with_an_output_shape_it_starts_as_a_resize():
    image = normal(1, 9, 7)
    layer = in_equinox(63, output_shape=[4, 10], padding_mode="border")
    assert_close(eqx.filter_jit(layer)(image), resize(image, (1, 4, 10), 1, "edge", anti_aliasing=False))


def blob(x, y):
    rows, columns = np.indices((12, 16), np.float32)
    return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 8)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_flax_learns_to_centre_each_image(transform):
    from flax import nnx

    images, target = np.stack([blob(6, 5), blob(9, 7)])[..., None], blob(7.5, 5.5)[..., None]
    layer = in_flax(192, transform=transform)
    start = np.array(layer.localisation.layers[1].kernel[...])
    optimiser = nnx.Optimizer(layer, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimiser):
        loss, gradients = nnx.value_and_grad(lambda layer: ((layer(images) - target) ** 2).mean())(layer)
        with jax.numpy_dtype_promotion("standard"):  # Adam raises a float to an integer power
            optimiser.update(layer, gradients)
        return loss

    losses = [step(layer, optimiser) for _ in range(60)]
    assert losses[-1] < losses[0] / 20
    assert (layer.localisation.layers[1].kernel[...] != start).any()


def test_equinox_offsets_are_in_half_widths_and_gradients_reach_the_network():
    image, layer = normal(1, 4, 8), in_equinox(32)
    shifted = eqx.tree_at(lambda layer: layer.bias, layer, jnp.array([0, 0, 0.25, 0, 0, -0.5]))
    assert_close(shifted.grid(image) - layer.grid(image), np.broadcast_to([1.0, -1.0], (4, 8, 2)))
    layer = eqx.tree_at(lambda layer: layer.weight, layer, layer.weight + 0.01)
    gradients = eqx.filter_jit(eqx.filter_grad(lambda layer: jax.vmap(layer)(image[None]).sum()))(layer)
    assert [bool(leaf.any()) for leaf in jax.tree.leaves(gradients)] == [True] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "elastic"}, "transform='elastic'"),
        ({"transform": "bspline", "control_points": 3}, "4 or more"),
        ({"output_shape": (4, 4, 4)}, "rank=2"),
        ({"rank": 3}, "3 spatial axes"),
    ],
)
def test_mistaken_settings_are_named(options, message):
    with pytest.raises(jaxonnx.Error, match=message):
        in_equinox(16, **options)(normal(1, 4, 4))


def test_features_of_the_wrong_width_are_named():
    from jaxonnx.flax import SpatialTransformer

    with pytest.raises(jaxonnx.Error, match=r"features of shape \(2, 16\), expected \(2, 3\)"):
        SpatialTransformer(lambda x: x.reshape(2, -1), 3)(normal(2, 4, 4, 1))


def test_importing_jaxonnx_imports_neither_framework():
    code = "import sys, jaxonnx; print(sorted({'flax', 'equinox'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
