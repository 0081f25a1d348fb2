"""ReduceSum(Mul(a, b)) as a matrix product where it is one. PyTorch exports `affine_grid` that way."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxonnx._convert.graph import Graph, knowable
from jaxonnx._convert.passes.rewriting import Rule, Settings, applied, internal
from jaxonnx._core import Ints, Tensor, axes_of, flag, in_float32, is_float, on_host, plain
from jaxonnx.ops import mul, reduce_sum


def contractions(graph: Graph, settings: Settings) -> Graph:
    known = functools.cache(lambda: knowable(graph, settings.constants))
    rule = Rule(
        ("ReduceSum@total", ("Mul@product", "a", "b"), ...),
        lambda match: match.call("jaxonnx::SumOfProducts", "a", "b", continuing="total"),
        lambda match: match["product"] not in known(),  # arithmetic on shapes stays on the host
    )
    return applied([rule], graph, settings)


@internal("SumOfProducts", static=("axes",), folds=True)
def _sum_of_products(a: Tensor, b: Tensor, axes: Ints | None = None, **attributes: Any) -> Tensor:
    product = plain(mul)(a, b)
    summed = () if axes is None else axes_of(axes, product.ndim)
    if on_host(product) or not (summed and is_float(product.dtype)):
        return plain(reduce_sum)(product, axes, **attributes)
    a, b = (lax.broadcast_to_rank(x, product.ndim) for x in (a, b))
    is_outer = product.shape not in (a.shape, b.shape)
    if not is_outer or any(a.shape[axis] != b.shape[axis] for axis in summed):  # that could overflow
        return plain(reduce_sum)(product, axes, **attributes)
    every = tuple(range(product.ndim))
    kept = [axis for axis in every if axis not in summed]

    def contracted(*operands: Tensor) -> Tensor:
        # Without the axes that broadcast, whose sizes `einsum` cannot compare when they are free.
        own = [[axis for axis in every if x.shape[axis] == product.shape[axis]] for x in operands]
        a, b = (x.reshape([x.shape[axis] for axis in axes]) for x, axes in zip(operands, own))
        return jnp.einsum(a, own[0], b, own[1], kept, precision="highest")

    y = in_float32(contracted, a, b)
    return jnp.expand_dims(y, summed) if flag(attributes.get("keepdims", 1), "keepdims") else y
