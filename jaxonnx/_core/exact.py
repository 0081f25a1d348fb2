"""Arithmetic that XLA's simplifier cannot turn into something else.

XLA rewrites by the rules of real numbers: it merges constants, cancels `log(exp(x))`, and multiplies by
the reciprocal of a divisor. In floats that turns `log(1 - x + 1e-10)` into -inf, and `floor(41 / 41)` into 0.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonnx._core.dtypes import converted, is_float
from jaxonnx._core.sharding import varying_like
from jaxonnx._core.values import Array, ArrayLike, as_data, compact, on_host

Lowering = Callable[[Array], Array]


def identity(cpu: Lowering, cuda: Lowering, other: Lowering) -> Callable[[Array], Array]:
    """A function that gives its operand back, and compiles as these for each platform, in tangents too."""
    return functools.partial(_identity.bind, lowerings=(cpu, cuda, other))


def _lower_identity(context: Any, x: Any, *, lowerings: Sequence[Lowering], choice: int) -> Any:
    return mlir.lower_fun(lowerings[choice], multiple_results=False)(context, x)


_identity = Primitive("jaxonnx_identity")
_identity.def_impl(lambda x, lowerings: x)
_identity.def_abstract_eval(lambda x, lowerings: x)
for _choice, _platform in enumerate(("cpu", "cuda", None)):
    mlir.register_lowering(_identity, functools.partial(_lower_identity, choice=_choice), platform=_platform)
ad.deflinear2(_identity, lambda cotangent, x, lowerings: [_identity.bind(cotangent, lowerings=lowerings)])
batching.defvectorized(_identity)


def unchanged(x: Array) -> Array:
    return x


def _in_own_precision(x: Array) -> Array:
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)


def _selected(x: Array) -> Array:
    """XLA for GPUs deletes a rounding that changes nothing, but keeps a selection that changes nothing."""
    if x.dtype.itemsize == 1:  # a GPU selects these in a wider type, and then skips the rounding again
        return lax.optimization_barrier(x)
    return lax.select(x != x, lax.full_like(x, jnp.nan), x)


_opaque = identity(cpu=_in_own_precision, cuda=_selected, other=_in_own_precision)
_rounded = identity(cpu=unchanged, cuda=_selected, other=unchanged)


def opaque(x: Any) -> Array:
    """`x` itself, but the simplifier no longer sees what computed it. It still fuses, unlike a barrier."""
    return x if on_host(x) or not is_float(x.dtype) or x.dtype.itemsize == 1 else _opaque(x)


def rounded_to(x: Any, dtype: Any) -> Array:
    """`x` cast to a float type. XLA for GPUs would drop the rounding, if a cast to a wider type follows."""
    y = converted(x, dtype)
    return y if on_host(x) or y.dtype.itemsize > x.dtype.itemsize else _rounded(y)


def opaque_literal(value: Any) -> Array:
    """A float constant that the simplifier takes for a variable, and so cannot merge with another."""
    if isinstance(value, int | float):
        return lax.optimization_barrier(jnp.asarray(value))
    small = as_data(compact(value) if on_host(value) else value)
    return jnp.broadcast_to(lax.optimization_barrier(small), value.shape)


def divided(x: ArrayLike, divisor: ArrayLike) -> Array:
    """`x / divisor` for floats, correctly rounded."""
    dtype = jnp.result_type(x, divisor)
    operands = jnp.broadcast_arrays(*(jnp.asarray(operand, dtype) for operand in (x, divisor)))
    return _division.bind(*varying_like(operands))


def _divide(x: Array, divisor: Array) -> Array:
    # A divisor that depends on `x` is neither a constant nor a broadcast, so XLA takes no reciprocal.
    return opaque(x) / jnp.where(jnp.isnan(x), x, divisor)


def _divide_in_float64(x: Array, divisor: Array) -> Array:
    """A GPU's float32 division is approximate. This one's error is too small to change how it rounds."""
    return (opaque(x).astype(jnp.float64) * (1 / opaque(divisor).astype(jnp.float64))).astype(x.dtype)


def _lower_for_cuda(context: Any, *operands: Any) -> Any:
    if context.avals_out[0].dtype != jnp.float32:
        return mlir.lower_fun(_divide, multiple_results=False)(context, *operands)
    with jax.enable_x64():
        return mlir.lower_fun(_divide_in_float64, multiple_results=False)(context, *operands)


def _divide_at_once(x: Array, divisor: Array) -> Array:
    with jax.disable_jit(False):
        return _compiled_division(x, divisor)


def _divide_batch(operands: Sequence[Array], dims: Sequence[Any]) -> tuple[Array, int]:
    size = next(x.shape[dim] for x, dim in zip(operands, dims) if dim is not None)
    return divided(*(batching.bdim_at_front(x, dim, size) for x, dim in zip(operands, dims))), 0


# A primitive, so that transformations see a plain division, which is linear in `x`.
_division = Primitive("jaxonnx_division")
_compiled_division = jax.jit(lambda x, divisor: _division.bind(x, divisor))
_division.def_impl(_divide_at_once)
_division.def_abstract_eval(lambda x, divisor: x)
mlir.register_lowering(_division, mlir.lower_fun(_divide, multiple_results=False))
mlir.register_lowering(_division, _lower_for_cuda, platform="cuda")
ad.defjvp2(_division, lambda dx, y, x, divisor: dx / divisor, lambda dd, y, x, divisor: -dd * (y / divisor))
ad.primitive_transposes[_division] = lambda dy, x, divisor: [ad.instantiate_zeros(dy) / divisor, None]
batching.primitive_batchers[_division] = _divide_batch
