"""Ten steps of SGD on a model, and how far they end from PyTorch's."""

from pathlib import Path

import jax
import numpy as np

from tests.support import normal

FOLDER = Path(__file__).parent / "fixtures" / "training"
STEPS, LEARNING_RATE = 10, 0.1
# `from_torch`; the default exporter, with and without its optimiser; and the TorchScript one.
ROUTES = ("module", "unoptimised", "default", "torchscript")


def trained(model, inputs, learning_rate=LEARNING_RATE):
    def loss(params, buffers):
        y, buffers = model.apply_training(params, buffers, *inputs)
        return ((y - normal(*y.shape)) ** 2).mean(), buffers

    @jax.jit
    def step(params, buffers):
        gradients, buffers = jax.grad(loss, has_aux=True)(params, buffers)
        return jax.tree.map(lambda p, g: p - learning_rate * g, params, gradients), buffers

    params, buffers = model.params, model.buffers
    for _ in range(STEPS):
        params, buffers = step(params, buffers)
    return model.replace(params=params, buffers=buffers)


def distances(model, state):
    """For each tensor of PyTorch's `state`, the largest difference over its largest magnitude, or over 0.01.

    It is None where the model has no weight of that name, or of one whose tensor PyTorch ties to it.
    """
    ours = {name: np.asarray(x) for name, x in (model.params | model.buffers).items()}

    def distance(name, theirs):
        tied = (other for other, x in state.items() if x.shape == theirs.shape and np.array_equal(x, theirs))
        if (found := next((ours[other] for other in (name, *tied) if other in ours), None)) is None:
            return None
        forms = (x.reshape(theirs.shape) for x in (found, found.T))  # an exporter may have transposed it
        return min(abs(x - theirs).max() for x in forms) / max(abs(theirs).max(), 0.01)

    return {name: distance(name, x) for name, x in state.items()}
