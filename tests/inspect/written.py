"""Running what `write_source` wrote, and comparing it with the model."""

import runpy
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import normal


def written(model, folder):
    path = model.write_source(folder)
    return SimpleNamespace(**runpy.run_path(str(path)), text=path.read_text())


def value_and_gradients(function, weights, inputs):
    """Under jit: the outputs, and the gradients of the float weights and inputs. Other inputs stay static."""

    def floats(tensors):
        return {key: x for key, x in tensors.items() if jnp.issubdtype(x.dtype, jnp.floating)}

    def loss(moving, fed):
        outputs = function(weights | moving, *(inputs | fed).values())
        leaves = floats(dict(enumerate(jax.tree.leaves(outputs)))).values()
        return sum(((y.astype(np.float32) * normal(*y.shape)).sum() for y in leaves), 0.0), outputs

    inputs = dict(enumerate(inputs))
    gradients, outputs = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(floats(weights), floats(inputs))
    return outputs, *gradients


def of_model(model, inputs, **options):
    def function(weights, *inputs):
        parts = ({name: weights[name] for name in part} for part in (model.params, model.buffers))
        return jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(list(parts)))(*inputs, **options)

    return value_and_gradients(function, model.params | model.buffers, inputs)
