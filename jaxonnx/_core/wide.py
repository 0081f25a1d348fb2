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
from jaxonnx._core.values import Array


def in_64_bits(function: Callable[..., Any], *operands: Array) -> Any:
    """`function(*operands)` with 64-bit types on, also when it is batched or compiled later."""
    with jax.enable_x64(True):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*operands)
    return jax.tree.unflatten(jax.tree.structure(results), _wide_call.bind(*operands, traced=traced))


def _evaluate(*operands: Array, traced: Any) -> list[Array]:
    with jax.enable_x64(True):
        return jaxpr_as_fun(traced)(*operands)


def _lower(context: Any, *operands: Any, traced: Any) -> Any:
    if context.dim_var_values and canonical(np.int64) != np.int64:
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
