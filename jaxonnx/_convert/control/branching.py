"""If."""

from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jaxonnx._convert.control.tracing import all_data, like, outline, truth
from jaxonnx._convert.graph import GraphBreak
from jaxonnx._convert.run import Body
from jaxonnx._core import Error, Tensor, on_host, register, varying_like

_WAY_OUT = "so the condition must be known. Call the model outside jit, vmap and scan, or keep it static"


@register("If", runs="graph", best_known=("cond",), outputs=None)
def if_(cond: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...] | GraphBreak:
    """A known condition picks its branch. A traced one needs branches whose results have one shape."""
    if on_host(cond := truth(cond)):
        results = (then_branch if cond else else_branch)()
        return results if isinstance(results, GraphBreak) else tuple(results)
    then_branch.vary_with(cond)
    else_branch.vary_with(cond)
    traced: list[Any] = []  # what each branch gave, of which only the types are read

    def results_of(branch: Body) -> list[Any] | GraphBreak:
        try:
            results = all_data(branch(traced=True))
        except Error as error:  # it may be the branch that these inputs never take
            results = GraphBreak(str(error))
        if isinstance(results, GraphBreak):
            return replace(results, reason=f"a branch cannot be traced ({results.reason}), {_WAY_OUT}")
        traced.append(varying_like(results, cond, then_branch.captured, else_branch.captured))
        if isinstance(results := like(traced[-1], traced[0], branch.outer.context), GraphBreak):
            return GraphBreak(f"the branches give {outline(traced[0])} and {outline(traced[-1])}, {_WAY_OUT}")
        return results

    # `jit` keeps each trace, so looking at it first costs no second one.
    branches = [
        jax.jit(lambda body=body: results_of(body), inline=True) for body in (then_branch, else_branch)
    ]
    for branch in branches:
        if isinstance(found := branch.eval_shape(), GraphBreak):
            return found
    return tuple(lax.cond(cond, *branches))
