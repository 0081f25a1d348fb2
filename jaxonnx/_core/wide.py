"""Computing with 64-bit types while JAX is in its 32-bit mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from jaxonnx._core.dtypes import canonical
from jaxonnx._core.errors import InvalidError
from jaxonnx._core.values import Array


def is_wide_type(dtype: Any) -> bool:
    """Whether this is an integer type that JAX's current mode would narrow."""
    return dtype in (np.int64, np.uint64) and canonical(dtype) != dtype


def exact_or_error(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run(inputs, key, attributes)`, compiled, on 32-bit integers that stand for 64-bit ones.

    It computes in 64 bits, and gives its results in 32. An integer that does not fit is an error.
    """

    def widened(x: Array) -> Array:
        return x.astype(f"{x.dtype.kind}8") if x.dtype in (np.int32, np.uint32) else x

    def narrowed(y: Array) -> Array:
        return y.astype(f"{y.dtype.kind}4") if y.dtype in (np.int64, np.uint64, np.float64) else y

    @functools.partial(jax.jit, static_argnums=2)
    def checked(inputs: Any, key: Any, attributes: Any) -> tuple[Any, list[Array]]:
        results = run(jax.tree.map(widened, inputs), key, attributes)
        integers = (y for y in jax.tree.leaves(results) if y.dtype in (np.int64, np.uint64))
        return jax.tree.map(narrowed, results), [(widened(narrowed(y)) != y).any() for y in integers]

    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            results, overflows = checked(*arguments)
        if any(overflows):
            raise InvalidError(
                "the result does not fit the 32-bit integers of JAX's default mode. "
                "Run under `with jax.enable_x64():`"
            )
        return results

    return call


def in_64_bits(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` with 64-bit types on, also when it is batched or compiled later."""
    with jax.enable_x64(True):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*operands)
    leaves = _wide_call.bind(*jax.tree.leaves(operands), traced=traced)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _evaluate(*operands: Array, traced: Any) -> list[Array]:
    with jax.enable_x64(True):
        return jaxpr_as_fun(traced)(*operands)


def _lower(context: Any, *operands: Any, traced: Any) -> Any:
    if context.dim_var_values and is_wide_type(np.int64):
        # `jax.export` passes free sizes to every function in the mode's width, so the two modes share none.
        wide = mlir.ir.RankedTensorType.get((), mlir.dtype_to_ir_type(np.dtype(np.int64)))
        context = context.replace(
            module_context=context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={}),
            dim_var_values=[stablehlo.convert(wide, size) for size in context.dim_var_values],
        )
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(traced))(context, *operands)


def _batch(operands: Sequence[Array], dims: Sequence[Any], *, traced: Any) -> tuple[Any, list[int]]:
    results = in_64_bits(jax.vmap(functools.partial(_evaluate, traced=traced), tuple(dims)), *operands)
    return results, [0] * len(results)


# Turning the types on while tracing is not enough: JAX's rules for `argmax` and `dot` run later, and narrow.
_wide_call = Primitive("jaxonnx_64_bit_call")
_wide_call.multiple_results = True
_wide_call.def_impl(_evaluate)
_wide_call.def_abstract_eval(lambda *operands, traced: traced.out_avals)
mlir.register_lowering(_wide_call, _lower)
batching.primitive_batchers[_wide_call] = _batch
