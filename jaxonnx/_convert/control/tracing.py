"""What the control flow operators share in handing subgraphs to `lax.cond`, `scan` and `while_loop`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._convert.files import ValueType
from jaxonnx._convert.graph import GraphBreak
from jaxonnx._convert.run import Body, Context, saturating_cast, to_data
from jaxonnx._core import (
    describe,
    is_float,
    is_text,
    namespace,
    on_host,
    require,
    varying_like,
)


def starting_state(state: Any, body: Body, *others: Any) -> Any:
    """The state with which a traced loop starts. Inside `shard_map` it varies as all that the loop reads."""
    return varying_like(all_data(state), body.captured, others)


def scanned(step: Callable[[Any, Any], Any], state: Any, items: Any, body: Body) -> Any:
    """`lax.scan` of a step that runs `body`, or the graph break that the step gives."""
    state, items = starting_state(state, body, items), all_data(items)
    if found := first_break(state, items):
        return found

    def checked(state: Any, item: Any) -> tuple[Any, Any]:
        if isinstance(results := step(state, item), GraphBreak):
            return state, results  # being static, it leaves the scan as its output
        new, rows = like(results[0], state, body.outer.context), all_data(results[1])
        return (state, found) if (found := first_break(new, rows)) else (new, rows)

    last, rows = lax.scan(checked, state, items)
    return first_break(rows) or (last, rows)


def first_break(*results: Any) -> GraphBreak | None:
    return next((found for found in results if isinstance(found, GraphBreak)), None)


def known_state(names: Sequence[str], values: Sequence[Any], following: Sequence[str]) -> dict[str, Any]:
    """For `Iterations.carried`: the parts of a loop's state that start from a known value."""
    return {
        name: (value, output)
        for name, value, output in zip(names, values, following)
        if on_host(value) and not is_text(value)
    }


def all_data(values: Any) -> Any:
    """What crosses the border of a traced body as JAX arrays, or a graph break. One that is given stays."""
    leaves = jax.tree.leaves(values)
    if not all(isinstance(leaf, jax.Array) or (on_host(leaf) and not is_text(leaf)) for leaf in leaves):
        return GraphBreak("strings and maps cannot pass through a traced branch or loop")
    return jax.tree.map(to_data, values)


def outline(values: Any) -> str:
    """Structure, shapes and types as text, to compare and to show."""
    return str(jax.tree.map(describe, values)).replace("'", "")


def _structure(values: Any) -> Any:
    return jax.tree.structure(values)


def like(new: Any, old: Any, context: Context) -> Any:
    """The next state of a loop, which a traced body must give the shapes of the last."""
    if isinstance(new := all_data(new), GraphBreak):
        return new
    if context.compute_type is not None and _structure(new) == _structure(old):
        new = jax.tree.map(lambda a, b: saturating_cast(a, b.dtype) if is_float(a.dtype) else a, new, old)
    if outline(new) != outline(old):
        return GraphBreak(
            f"the loop's state changes from {outline(old)} to {outline(new)}, so it cannot be compiled "
            "as a loop. Call the model outside jit, vmap and scan"
        )
    return varying_like(new, old)


def truth(condition: Any) -> Any:
    require(getattr(condition, "size", 0) == 1, f"the condition {describe(condition)}", "one boolean")
    return condition.reshape(()).astype(bool)


def stacked(rows: Sequence[Any], declared: ValueType) -> Any:
    """Stack one output of every iteration. With no iteration, only the declared type tells the shape."""
    if not rows:
        shape = [n if isinstance(n, int) else 0 for n in declared.shape or ()]
        return np.zeros((0, *shape), declared.dtype or np.float32)
    if namespace(*rows) is np:
        return np.stack(rows)
    if any(isinstance(row, jax.core.Tracer) for row in rows):
        return jnp.stack([to_data(row) for row in rows])
    return to_data(np.stack(rows))  # XLA is slow to compile a concatenation of thousands
