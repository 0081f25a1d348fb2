"""Loops that end on a condition: one with a bound, which differentiates, and the error for one without."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonnx._core import InvalidError, is_float, is_symbolic, largest_of_batch

_STEPS_A_SCAN = 256


def while_at_most(running: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any, bound: int) -> Any:
    """`lax.while_loop`, for a condition that fails within `bound` steps. Reverse mode can differentiate it.

    A long loop is scans inside scans, which skip whole blocks once it has ended. So its time follows the
    steps that it takes, and not the bound.
    """
    if is_symbolic(bound) or bound <= _STEPS_A_SCAN:
        return _repeated(lambda carry: lax.cond(running(carry), step, lambda c: c, carry), carry, bound)
    span = _STEPS_A_SCAN
    while span * _STEPS_A_SCAN < bound:
        span *= _STEPS_A_SCAN

    @jax.checkpoint
    def block(carry: Any) -> Any:
        is_needed = largest_of_batch(running(carry).astype(jnp.int32)) > 0
        return lax.cond(is_needed, lambda c: while_at_most(running, step, c, span), lambda c: c, carry)

    return _repeated(block, carry, -(-bound // span))


def _repeated(step: Callable[[Any], Any], carry: Any, count: int) -> Any:
    return lax.scan(lambda carry, _: (step(carry), None), carry, jnp.zeros((count, 0)))[0]


def refusing_reverse_mode(state: list[Any]) -> list[Any]:
    return jax.tree.map(lambda value: _forward_only(value) if is_float(value.dtype) else value, state)


@jax.custom_jvp
def _forward_only(value: jax.Array) -> jax.Array:
    return value


@_forward_only.defjvp
def _forward_only_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return _forward_only(primals[0]), _untransposable.bind(tangents[0])


def _refuse(*_: Any) -> Any:
    raise InvalidError(
        "a Loop has no bounded trip count, so it has no reverse-mode gradient. "
        "Give a bound with load(..., max_loop_iterations=n)"
    )


# An identity whose transpose is our error, in place of JAX's own, which cannot name the way out.
_untransposable = Primitive("jaxonnx_unbounded_loop")
_untransposable.def_impl(lambda x: x)
_untransposable.def_abstract_eval(lambda x: x)
ad.deflinear2(_untransposable, _refuse)
batching.defvectorized(_untransposable)
mlir.register_lowering(_untransposable, lambda _, x: [x])
