"""Seeded chains of `jax.numpy` calls, which meet each rule in layouts and broadcasts that nobody planned."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.export.checking import assert_exports
from tests.support import normal


def step(pick, x, free, earlier):
    """One random call on `x`, whose axis `free` is free. Gives the result, and where that axis went."""
    axis = pick.choice([a for a in range(x.ndim) if a != free])
    size, any_axis, shift = x.shape[axis], pick.randrange(x.ndim), free > axis
    order = pick.sample(range(x.ndim), x.ndim)
    along = [size if a == axis else 1 for a in range(x.ndim)]
    weight = normal(*along, seed=pick.randrange(99))
    same = pick.choice([y for y, at in earlier if at == free and y.shape == x.shape])
    window = [min(2, size) if a == axis else 1 for a in range(x.ndim)]
    positions = np.array([pick.randrange(-size - 1, size + 1) for _ in range(3)])
    centred = x - x.mean(axis, keepdims=True)
    keeping = [
        lambda: pick.choice([jnp.tanh, jnp.sin, jax.nn.relu, jax.nn.gelu, jnp.abs, jax.nn.softplus])(x),
        lambda: pick.choice([jnp.add, jnp.subtract, jnp.maximum, jnp.multiply])(
            x, pick.choice([same, weight, 0.5])
        ),
        lambda: jnp.where(weight > 0, x, same),
        lambda: pick.choice([jnp.mean, jnp.max, jnp.min])(x, axis, keepdims=True),
        lambda: pick.choice([jax.nn.softmax, jax.nn.log_softmax, jnp.cumsum, jnp.flip, jnp.sort])(
            x, any_axis
        ),
        lambda: centred * lax.rsqrt(x.var(axis, keepdims=True) + 0.1) * weight + weight,
        lambda: jnp.concatenate([x, jnp.broadcast_to(weight, x.shape), same], axis),
        lambda: jnp.pad(x, [(1, 2) if a == axis else (0, 0) for a in range(x.ndim)]),
        lambda: lax.slice_in_dim(x, size // 3, size, pick.choice([1, 2]), axis),
        lambda: jnp.take(x, positions, axis, fill_value=0.25),
        lambda: x.at[(slice(None),) * axis + (positions,)].add(1.0),
        lambda: jnp.split(x, [size // 2], axis)[1],
        lambda: jnp.moveaxis(jnp.tensordot(x, normal(size, 3) / size, (axis, 0)), -1, axis),
        lambda: lax.reduce_window(x, -np.inf, lax.max, window, window, "SAME"),
        lambda: jnp.broadcast_to(x.sum(axis, keepdims=True) / size, x.shape),
    ]
    moving = [lambda: (x.transpose(order), order.index(free))] * 3
    if x.ndim < 5:
        moving += [
            lambda: (jnp.expand_dims(x, axis), free + shift),
            lambda: (jnp.stack([x, same], axis), free + shift),
        ]
    if x.ndim > 2:
        moving += [lambda: (x.mean(axis), free - shift), lambda: ((x * same).sum(axis) / size, free - shift)]
        moving += [
            lambda: (lax.collapse(jnp.moveaxis(x, free, 0), 1, 3), 0),
            lambda: (jnp.vecdot(x, same, axis=axis) / size, free - shift),
        ]
    return pick.choice(moving)() if pick.random() < 0.4 else (pick.choice(keeping)(), free)


def program(seed):
    def function(x):
        pick, values = random.Random(seed), [(x, 0)]
        for _ in range(16):
            values.append(step(pick, *pick.choice(values[-2:]), values))
        return [y for y, _ in values[-5::2]]

    return function


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(seed):
    assert_exports(program(seed), ("batch", 3, 1, 4), tolerance=1e-4)
