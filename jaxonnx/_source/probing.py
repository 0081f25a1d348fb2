"""Finding out whether a model's loops and branches keep their shapes, which its file does not say."""

import functools
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.passes import Mode
from jaxonnx._convert.run import Plan, plan_for
from jaxonnx._core import Error, NotKnownError, UnsupportedError

Weights = Mapping[str, Any]
_TRIED_SIZES = (2, 1, 64)  # for every free axis


def loops_that_change_shape(plan: Plan, params: Weights, buffers: Weights, settings: Set[str]) -> set[str]:
    """The results of such loops, which `lax.scan` cannot run. It traces the model at a few sizes to see.

    Raises:
        UnsupportedError: At no size do the loops and branches compile.
    """
    program, graph = plan.program, plan.program.contents.graph
    types = {name: program.contents.input_types[name] for name in program.input_names}
    pairs = [
        pair
        for node in graph.nodes
        if node.builtin_type in ("Loop", "Scan")
        for pair in zip(
            node.inputs[2:]
            if node.builtin_type == "Loop"
            else node.inputs[: -node.attributes["num_scan_inputs"]],
            node.outputs,
        )
    ]
    are_declared = all(
        t.shape is not None and t.dtype is not None and not t.containers for t in types.values()
    )
    if not (are_declared and any(node.subgraphs for node in graph.nodes)):
        return set()
    names, failure = (*graph.outputs, *(name for pair in pairs for name in pair)), None

    def trace(feeds: Weights, data: Weights) -> dict[str, Any]:
        found = plan_for(program, params, buffers, feeds, names, Mode())
        return dict(zip(names, found.run(params, buffers, {**feeds, **data}, jax.random.key(0))))

    for size in _TRIED_SIZES:
        shapes = {
            name: [n if isinstance(n, int) else size for n in t.shape or ()] for name, t in types.items()
        }
        feeds = {name: np.broadcast_to(np.array(2, t.dtype), shapes[name]) for name, t in types.items()}
        data = {name: x for name, x in feeds.items() if name not in settings}
        try:
            found = jax.eval_shape(functools.partial(trace, feeds), data)
        except NotKnownError as error:
            failure = failure or error
        except Error:  # the model does not take this size
            continue
        else:
            return {
                last
                for first, last in pairs
                if jax.tree.map(np.shape, found[first]) != jax.tree.map(np.shape, found[last])
            }
    if failure:
        raise UnsupportedError(
            f"the model cannot be written as source. {str(failure).partition('. Call the')[0]}"
        )
    return set()
