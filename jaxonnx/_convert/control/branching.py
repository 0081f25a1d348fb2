"""If."""

import functools
from typing import Any

from jax import lax

from jaxonnx._convert.control.tracing import all_data, like, outline, truth
from jaxonnx._convert.run import Body
from jaxonnx._core import Error, NotKnownError, Tensor, WindowNotKnownError, on_host, register, varying_like

_WAY_OUT = "so the condition must be known. Call the model outside jit, vmap and scan, or keep it static"


@register("If", runs="graph", best_known=("cond",), outputs=None)
def if_(cond: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    """A known condition picks its branch. A traced one needs branches whose results have one shape."""
    if on_host(cond := truth(cond)):
        return tuple((then_branch if cond else else_branch)())
    first: list[Any] = []
    then_branch.vary_with(cond)
    else_branch.vary_with(cond)

    def trace(branch: Body) -> list[Any]:
        try:
            results = varying_like(
                all_data(branch(traced=True)), cond, then_branch.captured, else_branch.captured
            )
        except WindowNotKnownError:
            raise
        except Error as error:  # it may be the branch that these inputs never take
            raise NotKnownError(f"a branch cannot be traced ({error}), {_WAY_OUT}") from error
        first.append(results)
        try:
            return like(results, first[0], branch.outer.context)
        except NotKnownError:
            raise NotKnownError(
                f"the branches give {outline(first[0])} and {outline(results)}, {_WAY_OUT}"
            ) from None

    return tuple(lax.cond(cond, functools.partial(trace, then_branch), functools.partial(trace, else_branch)))
