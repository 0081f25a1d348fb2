"""ReduceSum(Mul(a, b)) as a matrix product where it is one. PyTorch exports `affine_grid` that way."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._core import Ints, Operator, Tensor, axes_of, flag, in_float32, is_float, on_host, plain
from jaxonnx.ops import mul, reduce_sum


def _sum_of_products(a: Tensor, b: Tensor, axes: Ints | None = None, **attributes: Any) -> Tensor:
    product = plain(mul)(a, b)
    summed = () if axes is None else axes_of(axes, product.ndim)
    is_outer = product.size > max(a.size, b.size)
    if on_host(product) or not (is_outer and summed and is_float(product.dtype)):
        return plain(reduce_sum)(product, axes, **attributes)
    a, b = (lax.broadcast_to_rank(x, product.ndim) for x in (a, b))
    if any(a.shape[axis] != b.shape[axis] for axis in summed):  # summing a factor first could overflow
        return plain(reduce_sum)(product, axes, **attributes)
    every = range(product.ndim)
    kept = [axis for axis in every if axis not in summed]
    y = in_float32(lambda a, b: jnp.einsum(a, every, b, every, kept, precision="highest"), a, b)
    return jnp.expand_dims(y, summed) if flag(attributes.get("keepdims", 1), "keepdims") else y


_SUM_OF_PRODUCTS = Operator(_sum_of_products, "ReduceSum", static=("axes",), folds=True)


def with_contractions(graph: Graph) -> Graph:
    products = {node.outputs[0]: node for node in graph.nodes if node.builtin_type == "Mul"}

    def fused(node: Node) -> Node:
        if node.builtin_type != "ReduceSum" or node.inputs[0] not in products:
            return node
        inputs = (*products[node.inputs[0]].inputs, *node.inputs[1:])
        return replace(node, operator=_SUM_OF_PRODUCTS, inputs=inputs, same_type=((0, 1),))

    return replace(graph, nodes=tuple(map(fused, graph.nodes)))
