"""Values and gradients of the core operators against results recorded from PyTorch."""

import functools
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxonnx import ops
from tests.fixtures.inputs import POOLS, SAMPLINGS, cotangent, pool_input, sampling_inputs
from tests.support import assert_close, normal

with np.load(Path(__file__).parents[1] / "fixtures/pytorch_operators.npz") as archive:
    RECORDED = dict(archive)


def assert_as_recorded(key, function, *inputs):
    @jax.jit
    def value_and_gradients(*inputs):
        y, vjp = jax.vjp(function, *inputs)
        return y, *vjp(cotangent(y.shape))

    assert_close(
        np.concatenate([np.ravel(x) for x in value_and_gradients(*inputs)]), RECORDED[key], 1e-4, 5e-5
    )


@pytest.mark.sweep_except(5)
@pytest.mark.parametrize(("rank", "mode", "padding", "aligned"), SAMPLINGS)
def test_grid_sample(rank, mode, padding, aligned):
    function = functools.partial(ops.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
    assert_as_recorded(f"sample {rank} {mode} {padding} {aligned}", function, *sampling_inputs(rank))


@pytest.mark.parametrize(("rank", "aligned"), list(itertools.product((2, 3), (False, True))))
def test_affine_grid(rank, aligned):
    function = functools.partial(ops.affine_grid, size=[2, 1, 3, 4, 2][: rank + 2], align_corners=aligned)
    assert_as_recorded(f"grid {rank} {aligned}", function, normal(2, rank, rank + 1))


@pytest.mark.sweep_except(5)
@pytest.mark.parametrize("with_indices", [False, True])
@pytest.mark.parametrize("index", range(len(POOLS)))
def test_max_pool_with_ties(index, with_indices):
    kernel, strides, pads, dilations, ceil_mode = POOLS[index]
    options = {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": pads * 2,
        "dilations": dilations,
        "ceil_mode": ceil_mode,
    }

    def function(x):
        return ops.max_pool_with_indices(x, **options)[0] if with_indices else ops.max_pool(x, **options)

    assert_as_recorded(f"pool {index}", function, pool_input(len(kernel)))
