"""Computing with 64-bit types while JAX is in its 32-bit mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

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
    """`function(*operands)` with 64-bit types on, also when it is transformed or compiled later."""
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


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, traced: Any) -> tuple[Any, Any]:
    """The tangents are a call of their own, which is linear, so that reverse mode can transpose it."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def pushed_forward(operands: Sequence[Array], moving: dict[int, Array]) -> list[Any]:
        function = functools.partial(_evaluate_changed, traced, operands)
        found = jax.jvp(function, ({i: operands[i] for i in moving},), (moving,))[1]
        return [None if tangent.dtype == jax.dtypes.float0 else tangent for tangent in found]

    results, found = (
        _wide_call.bind(*operands, traced=traced),
        in_64_bits(pushed_forward, list(operands), moving),
    )
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    return results, [zero if tangent is None else tangent for tangent, zero in zip(found, zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, traced: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    given = {i: y for i, y in enumerate(cotangents) if not isinstance(y, ad.Zero)}

    def pulled_back(others: list[Any], given: dict[int, Array]) -> Any:
        def function(changed: dict[int, Array]) -> dict[int, Array]:
            results = _evaluate_changed(traced, others, changed)
            return {i: results[i] for i in given}

        return jax.vjp(function, {i: ad.zeros_like_aval(aval) for i, aval in linear.items()})[1](given)[0]

    found = in_64_bits(pulled_back, [None if i in linear else x for i, x in enumerate(operands)], given)
    return [found.get(i) for i in range(len(operands))]


def _evaluate_changed(traced: Any, operands: Sequence[Any], changed: dict[int, Array]) -> list[Array]:
    return _evaluate(*(changed.get(i, x) for i, x in enumerate(operands)), traced=traced)


# Turning the types on while tracing is not enough: JAX's rules for `argmax` and `dot` run later, and narrow.
_wide_call = Primitive("jaxonnx_64_bit_call")
_wide_call.multiple_results = True
# JAX 0.12 would want to expand the composite primitives inside, which `_lower` does with the types on.
vars(_wide_call)["is_high"] = lambda *operands, traced: False
_wide_call.def_impl(_evaluate)
_wide_call.def_abstract_eval(lambda *operands, traced: traced.out_avals)
mlir.register_lowering(_wide_call, _lower)
batching.primitive_batchers[_wide_call] = _batch
ad.primitive_jvps[_wide_call] = _jvp
ad.primitive_transposes[_wide_call] = _transpose
