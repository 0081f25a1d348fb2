"""Every compiled operator under `jax.export`, with its gradient, for a batch of any size."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.cases import all_cases
from tests.support import assert_close, called_at_free_sizes

# Whether the first axis is dropped depends on its size; tests/convert/run/test_free_sizes.py holds the error.
CASES = [case for case in all_cases() if case.traced and str(case) != "squeeze"]


def resized(inputs, axes, size):
    return [
        x if axis is None else x.take(np.arange(size), axis, mode="wrap") for x, axis in zip(inputs, axes)
    ]


def batch_axes(function, inputs):
    """The axis of each input that must follow the first input's first axis, or None if that is no batch."""
    if not inputs[0].ndim:
        return None
    choices = [[None, *(i for i, n in enumerate(x.shape) if n == len(inputs[0]))] for x in inputs[1:]]
    for others in itertools.product(*choices):
        try:
            for size in (7, 1):
                jax.eval_shape(function, *resized(inputs, (0, *others), size))
        except (TypeError, ValueError):
            continue
        return (0, *others)
    return None


@pytest.mark.sweep_except(8)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_exports_with_a_free_batch(case):
    function, inputs = case.of(case.traced)
    # Where other arguments fix the size of the first axis, as AffineGrid's do, no axis is free.
    axes = batch_axes(function, inputs) or [None] * len(inputs)
    varied = [case.traced.index(i) for i in case.floats if case.operator.differentiable]

    def loss(*xs):
        results = function(*xs)
        floats = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum((jnp.sin(y).sum().astype(float) for y in floats), 0.0), results

    both = jax.grad(loss, varied, has_aux=True) if varied else function
    shapes = ["..." if axis is None else "_, " * axis + "b, ..." for axis in axes]
    larger = resized(inputs, axes, 5)
    assert_close(called_at_free_sizes(both, shapes, [larger])[0], jax.jit(both)(*larger), 1e-4)
