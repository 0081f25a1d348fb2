"""The optimizers of ai.onnx.preview.training.

A node updates several tensors. Its inputs are those, then their gradients, then each kind of state.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxonnx._core import Array, one_of, register, require

TRAINING: dict[str, Any] = {"domain": "ai.onnx.preview.training", "outputs": None}


@register("Adagrad", **TRAINING)
def adagrad(
    r: Array,
    t: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    def step(rate: Array, count: Array, x: Array, g: Array, h: Array) -> tuple[Array, ...]:
        h = h + g * g
        return x - rate / (1 + count * decay_factor) * g / (jnp.sqrt(h) + epsilon), h

    return _update(step, r, t, inputs, 3, norm_coefficient)


@register("Adam", **TRAINING)
def adam(
    r: Array,
    t: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    def step(rate: Array, count: Array, x: Array, g: Array, v: Array, h: Array) -> tuple[Array, ...]:
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        steps = jnp.maximum(count, 1)
        rate = jnp.where(count > 0, rate * jnp.sqrt(1 - beta**steps) / (1 - alpha**steps), rate)
        return (1 - norm_coefficient_post) * (x - rate * v / (jnp.sqrt(h) + epsilon)), v, h

    return _update(step, r, t, inputs, 4, norm_coefficient)


@register("Momentum", **TRAINING)
def momentum(
    r: Array, t: Array, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    one_of(mode, "mode", ("standard", "nesterov"))

    def step(rate: Array, count: Array, x: Array, g: Array, v: Array) -> tuple[Array, ...]:
        v = alpha * v + jnp.where(count > 0, beta * g, g)
        return x - rate * (g + alpha * v if mode == "nesterov" else v), v

    return _update(step, r, t, inputs, 3, norm_coefficient)


def _update(
    step: Callable[..., tuple[Array, ...]],
    r: Array,
    t: Array,
    inputs: tuple[Array, ...],
    roles: int,
    decay: float,
) -> tuple[Array, ...]:
    count, rest = divmod(len(inputs), roles)
    require(count and not rest, f"{len(inputs)} tensors after R and T", f"a multiple of {roles}")
    results = []
    for x, g, *state in (inputs[i::count] for i in range(count)):
        rate, steps = (scalar.reshape(()).astype(x.dtype) for scalar in (r, t))
        results.append(step(rate, steps, x, decay * x + g, *state))
    return tuple(value for role in zip(*results) for value in role)
