"""A hand-written vector-Jacobian product (VJP) that, unlike `jax.custom_vjp`, keeps forward mode.

The tangent is one linear primitive. Run forwards, it is the function's ordinary JVP. Transposed, it is
the hand-written rule: plain JAX code, which differentiates and batches in its turn.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonnx._core.sharding import varying_like
from jaxonnx._core.values import Array

# (arguments, the positions whose cotangents are wanted, the result's cotangent) -> those cotangents
Vjp = Callable[[Sequence[Array], tuple[int, ...], Array], Sequence[Array]]
# For each argument and then the result, an axis along which the function works item by item;
# None for an argument that all items share.
ItemAxes = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class _Rule:
    function: Callable[..., Array]
    vjp: Vjp
    item_axes: ItemAxes | None
    count: int
    wanted: tuple[int, ...]


def with_vjp(function: Callable[..., Array], vjp: Vjp, item_axes: ItemAxes | None) -> Callable[..., Array]:
    """`function` of float arrays, whose reverse-mode derivative is `vjp`.

    Inside `shard_map` both see arguments that all vary alike, and JAX sums a replicated one's cotangent.
    """
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))

    def jvp(arguments: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        wanted = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero))
        y, rule = wrapped(*arguments), _Rule(function, vjp, item_axes, len(arguments), wanted)
        return y, _tangent.bind(*arguments, *(tangents[i] for i in wanted), rule=rule, type_=jax.typeof(y))

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return lambda *arguments: wrapped(*varying_like(arguments))


def with_gradients(function: Callable[..., Array], *gradients: Callable[..., Array]) -> Callable[..., Array]:
    """`function` of a batch and shared weights, given `gradient(*arguments, cotangent)` for each."""

    def vjp(arguments: Sequence[Array], wanted: tuple[int, ...], cotangent: Array) -> list[Array]:
        return [gradients[position](*arguments, cotangent) for position in wanted]

    return with_vjp(function, vjp, (0, *[None] * (len(gradients) - 1), 0))


def with_others_fixed(
    function: Callable[..., Any], arguments: Sequence[Array], wanted: Sequence[int]
) -> Callable[..., Any]:
    """`function` of the arguments at the positions `wanted`, with the others held fixed."""

    def partial(*some: Array) -> Any:
        given = dict(zip(wanted, some))
        return function(*(given.get(i, argument) for i, argument in enumerate(arguments)))

    return partial


def _forward_mode(*operands: Array, rule: _Rule, type_: Any = None) -> Array:
    arguments, tangents = operands[: rule.count], operands[rule.count :]
    function = with_others_fixed(rule.function, arguments, rule.wanted)
    return jax.jvp(function, tuple(arguments[i] for i in rule.wanted), tangents)[1]


def _transpose(cotangent: Any, *operands: Any, rule: _Rule, type_: Any) -> list[Any]:
    unknown = [ad.is_undefined_primal(tangent) for tangent in operands[rule.count :]]
    wanted = tuple(position for position, is_unknown in zip(rule.wanted, unknown) if is_unknown)
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    results = iter(varying_like(rule.vjp(operands[: rule.count], wanted, cotangent), cotangent))
    return [None] * rule.count + [next(results) if is_unknown else None for is_unknown in unknown]


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, rule: _Rule, type_: Any
) -> tuple[Array, Array]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    function = with_others_fixed(functools.partial(_forward_mode, rule=rule), operands, moving)
    return jax.jvp(function, [operands[i] for i in moving], [tangents[i] for i in moving])


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, rule: _Rule, type_: Any
) -> tuple[Array, int]:
    size = next(x.shape[dim] for x, dim in zip(operands, dims) if dim is not None)
    if size == 0:
        return varying_like(jnp.zeros((0, *type_.shape), type_.dtype), operands), 0
    if rule.item_axes is not None:
        axes = (*rule.item_axes[:-1], *(rule.item_axes[i] for i in rule.wanted))
        if all(dim is None for dim, axis in zip(dims, axes) if axis is None):
            # The mapped axis joins the batch, so a shared argument gets one cotangent, not one for each item.
            merged = (
                x if axis is None else lax.collapse(_placed(x, dim, axis, size), axis, axis + 2)
                for x, dim, axis in zip(operands, dims, axes)
            )
            axis = rule.item_axes[-1] or 0
            shape = type_.shape[:axis] + (size,) + type_.shape[axis:]
            return _bind(rule, *merged).reshape(shape), axis

    def vjp(arguments: Sequence[Array], wanted: tuple[int, ...], cotangent: Array) -> Sequence[Array]:
        return jax.vmap(lambda some, c: rule.vjp(some, wanted, c), (list(in_axes), 0))(
            list(arguments), cotangent
        )

    batched = [dim is not None for dim in dims[: rule.count]]
    in_axes = tuple(0 if batched[i] or i in rule.wanted else None for i in range(rule.count))
    placed = (
        x if axis is None else _placed(x, dim, 0, size)
        for x, dim, axis in zip(operands, dims, (*in_axes, *[0] * len(rule.wanted)))
    )
    return _bind(_Rule(jax.vmap(rule.function, in_axes), vjp, None, rule.count, rule.wanted), *placed), 0


def _placed(x: Array, dim: int | None, axis: int, size: int) -> Array:
    if dim is not None:
        return jnp.moveaxis(x, dim, axis)
    return jnp.broadcast_to(jnp.expand_dims(x, axis), x.shape[:axis] + (size,) + x.shape[axis:])


def _bind(rule: _Rule, *operands: Array) -> Array:
    (type_,) = jax.make_jaxpr(rule.function)(*operands[: rule.count]).out_avals
    return _tangent.bind(*operands, rule=rule, type_=type_)


_tangent = Primitive("jaxonnx_tangent")
_tangent.def_impl(_forward_mode)
_tangent.def_abstract_eval(lambda *operands, rule, type_: type_)
mlir.register_lowering(_tangent, mlir.lower_fun(_forward_mode, multiple_results=False))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _jvp
batching.primitive_batchers[_tangent] = _batch
