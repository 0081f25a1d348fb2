"""`jax.random`, bit for bit: a key is its two words, and Threefry is integer arithmetic on them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_prng_impl as threefry

from jaxonnx._core import Array, UnsupportedError
from jaxonnx._export.pairs import Pair, from_tensor, to_tensor
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, dense, view

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@rule("random_wrap", on="pairs")
def _wrap(translator: Translator, words: View, *, out: Any, **_: Any) -> Any:
    return from_tensor(translator.builder, dense(translator.builder, words), out.dtype)


@rule("random_unwrap", on="pairs")
def _unwrap(translator: Translator, keys: Pair, **_: Any) -> View:
    return view(to_tensor(translator.builder, keys))


def _keys(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl=threefry.name)


def _for_each(function: Callable[..., Array], rank: int, *arrays: Array) -> Array:
    """JAX's own generator takes one key at a time."""
    for _ in range(rank):
        function = jax.vmap(function)
    return function(*arrays)


@rewrite("random_seed", on="pairs")
def _seed(seeds: Array, **_: Any) -> Array:
    return _keys(_for_each(threefry.seed, seeds.ndim, seeds))


@rewrite("random_split", on="pairs")
def _split(keys: Array, *, shape: Any, **_: Any) -> Array:
    return _keys(_for_each(lambda key: threefry.split(key, shape), keys.ndim, jax.random.key_data(keys)))


@rewrite("random_fold_in", on="pairs")
def _fold_in(keys: Array, numbers: Array, *, out: Any) -> Array:
    words = jnp.broadcast_to(jax.random.key_data(keys), (*out.shape, 2))
    return _keys(_for_each(threefry.fold_in, out.ndim, words, jnp.broadcast_to(numbers, out.shape)))


@rewrite("random_bits", on="pairs")
def _bits(keys: Array, *, out: Any, bit_width: int, shape: Any, num_streams: int = 1, **_: Any) -> Array:
    if num_streams != 1:
        raise UnsupportedError("several streams of random bits have no ONNX form. Split the key instead")
    return _for_each(
        lambda key: threefry.random_bits(key, bit_width, shape), keys.ndim, jax.random.key_data(keys)
    )


@rewrite("iota_2x32_shape")
def _counters(*, out: Any, shape: Any) -> list[Array]:
    """Each element's position, as a high and a low word."""
    return [jnp.zeros(shape, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)]


@rewrite("threefry2x32")
def _threefry(first: Array, second: Array, a: Array, b: Array, *, out: Any) -> list[Array]:
    """The 20 rounds of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    schedule = (first, second, first ^ second ^ _PARITY)
    a, b = a + first, b + second
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            a += b
            b = a ^ (b << distance | b >> 32 - distance)
        a, b = a + schedule[block % 3], b + (schedule[(block + 1) % 3] + block)
    return [jnp.broadcast_to(word, out[0].shape) for word in (a, b)]


@rewrite("random_gamma", on="pairs")
def _gamma(keys: Array, shapes: Array, *, out: Any, log_space: bool) -> Array:
    """Marsaglia and Tsang's rejection method. It splits keys as JAX does, so it draws the same numbers."""
    random, dtype = jax.random, out.dtype

    def draw(key: Array, shape: Array) -> Array:
        d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
        c = 1 / 3 / jnp.sqrt(d)

        def next_normal(state: tuple[Array, Array]) -> tuple[Array, Array]:
            later, own = random.split(state[0])
            return later, random.normal(own, (), dtype)

        def attempt(state: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
            later, for_normal, for_uniform = random.split(state[0], 3)
            start = for_normal, jnp.array(-np.inf, dtype)
            _, x = lax.while_loop(lambda state: 1 + state[1] * c <= 0, next_normal, start)
            u, v = random.uniform(for_uniform, (), dtype), (1 + x * c) ** 3
            return (
                later,
                (u >= 1 - 0.0331 * x**4) & (jnp.log(u) >= x**2 / 2 + d * (1 - v + jnp.log(v))),
                d * v,
            )

        for_attempts, for_factor = random.split(key)
        *_, y = lax.while_loop(lambda state: state[1], attempt, (for_attempts, True, d))
        # A shape below 1 was raised by 1, which this factor undoes.
        u = random.uniform(for_factor, (), dtype)
        if log_space:
            return jnp.log(y) + jnp.where((shape < 1) & (u > 0), jnp.log1p(-u) / shape, 0)
        return y * jnp.where(shape < 1, (1 - u) ** (1 / shape), 1)

    own_keys = _for_each(lambda key: random.split(key, out.shape[keys.ndim :]), keys.ndim, keys)
    return _for_each(draw, out.ndim, own_keys, shapes)
