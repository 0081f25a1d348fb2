"""Steering XLA's loop fusion on CPUs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxonnx._core.exact import divided, identity, unchanged
from jaxonnx._core.sharding import varying_like
from jaxonnx._core.symbolic import is_symbolic
from jaxonnx._core.values import Array
from jaxonnx._core.vjp import with_vjp

_MOST_AT_ONCE = 2**20  # elements


def unfused(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, compiled by itself on a CPU: neither fused with its neighbours nor sharing work.

    XLA would compute a long expression again in every loop that reads it, and store a gather that two
    loops share, with all its indices. It fuses across an optimization barrier, but not across a call.
    """
    function = jax.jit(function)
    return lax.platform_dependent(*operands, cpu=functools.partial(in_call, function), default=function)


def in_call(function: Callable[..., Any], *operands: Any) -> Any:
    """`unfused`, for code that only a CPU runs."""
    return set_xla_metadata(jax.jit(function)(*operands), inlineable="false")


def unfused_squeezed(function: Callable[..., Any], *operands: Any) -> Any:
    """`unfused`, without axes of length 1 at the border: XLA copies an array just to move one of those."""
    function = jax.jit(function)

    def on_squeezed(*squeezed: Any) -> Any:
        return jax.tree.map(_squeezed, function(*(x.reshape(o.shape) for x, o in zip(squeezed, operands))))

    results = unfused(on_squeezed, *map(_squeezed, operands))
    return jax.tree.map(lambda y, like: y.reshape(like.shape), results, jax.eval_shape(function, *operands))


def _squeezed(x: Any) -> Any:
    return jnp.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1])  # no symbolic size is 1


def in_parts(function: Callable[..., Any], *operands: Any, axis: int, cost: int = 1) -> Any:
    """`unfused`, for a function that works item by item along `axis`. A CPU takes some items at a time.

    Large temporaries are fresh memory at every call, and their page faults can cost more than the work.
    `cost` is how many of them the function needs for each element of the first operand.
    """
    count, size = operands[0].shape[axis], operands[0].size
    parts = 1 if is_symbolic(size) else min(-(-size * cost // _MOST_AT_ONCE), count)
    if parts <= 1:
        return unfused(function, *operands)
    step = -(-count // parts)

    def on_part(start: Any, *operands: Any) -> Any:
        return function(*(lax.dynamic_slice_in_dim(x, start, step, axis % x.ndim) for x in operands))

    def in_steps(*operands: Any) -> Any:
        def fill(result: Any, start: Any) -> tuple[Any, None]:  # the last part overlaps the one before
            part = unfused(on_part, start, *operands)
            return lax.dynamic_update_slice_in_dim(result, part, start, axis % part.ndim), None

        like = jax.eval_shape(function, *operands)
        blank = varying_like(jnp.zeros_like(operands[0], like.dtype, like.shape), like)
        return lax.scan(fill, blank, jnp.arange(0, count, step))[0]

    return lax.platform_dependent(*operands, cpu=in_steps, default=function)


def recomputing(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`function` of a float array. On a CPU, its reverse pass keeps only that array, and no step's result."""

    def cotangents(x: Array, dy: Array) -> tuple[Array, ...]:
        return jax.vjp(function, x)[1](dy)

    return with_vjp(function, lambda arguments, _, dy: unfused(cotangents, *arguments, dy), None)


def computed_once(x: Array) -> Array:
    """`x` itself, a float array. A CPU stores it, and its cotangent, if several loops read them."""
    return _once(x)


# XLA repeats cheap arithmetic in each loop that reads it, but never a division.
_once = identity(cpu=lambda x: divided(x, 1), cuda=unchanged, other=unchanged)
