"""The ways in which a model leaves and comes back. Only the tests that take Flax's need Flax."""

import pickle

import equinox as eqx

import jaxonnx.equinox


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


def through_equinox(model):
    layer, state = eqx.nn.make_with_state(jaxonnx.equinox.OnnxModule)(model)
    return layer.to_model(state)


def through_flax(model):
    from flax import nnx

    from jaxonnx.flax import OnnxModule

    return nnx.clone(OnnxModule(model)).to_model()


COPIES = [through_pickle, through_equinox, through_flax]
