"""A clear error for reverse-mode differentiation of an unbounded loop."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonnx._core import InvalidError, is_float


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
