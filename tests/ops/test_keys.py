"""A random operator that must draw needs a key or a seed."""

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import count_compilations

X = np.full((2, 8), 0.5, np.float32)
DRAWS = {
    "random_normal": lambda **key: ops.random_normal(shape=[2, 8], **key),
    "random_uniform": lambda **key: ops.random_uniform(shape=[2, 8], **key),
    "random_normal_like": lambda **key: ops.random_normal_like(X, **key),
    "random_uniform_like": lambda **key: ops.random_uniform_like(X, **key),
    "bernoulli": lambda **key: ops.bernoulli(X, **key),
    "multinomial": lambda **key: ops.multinomial(X, sample_size=8, **key),
    "dropout": lambda **key: ops.dropout(X, 0.5, True, **key),
    "dropout with a traced mode": lambda **key: jax.jit(lambda on: ops.dropout(X, 0.5, on, **key))(True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_needs_a_key_or_a_seed(name):
    for missing in ({}, {"key": None}):
        with pytest.raises(jaxonnx.InvalidError, match=r"no key\. Pass key="):
            DRAWS[name](**missing)
    first, again, other = (DRAWS[name](seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("inputs", [(), (0.5,), (0.5, False), (0.0, True), (np.zeros(1), np.ones(1, bool))])
def test_dropout_that_drops_nothing_needs_no_key(inputs):
    y, mask = jax.jit(lambda x: ops.dropout_with_mask(x, *inputs))(X)
    assert (y == X).all() and mask.all()


def test_a_new_ratio_compiles_nothing():
    key = jax.random.key(0)
    ops.dropout(X, 0.1, True, key=key)
    with count_compilations() as compiled:
        ops.dropout(X, 0.2, True, key=key)
    assert not compiled
