"""What a node gives in place of its results, when it cannot be part of the program that is being traced."""

from dataclasses import dataclass, replace

import jax


@jax.tree_util.register_static
@dataclass(frozen=True)
class GraphBreak:
    """Why tracing stops at a node. It is static, so it can leave `jit` or `scan` as a result.

    A plain call runs what came before, and goes on with concrete values. Inside a user's own `jit` there
    are none, and `reason` becomes an error.

    Attributes:
        window: The result of a Slice that could compile, if its window were known to fit the axis.
        split: The depth of an enclosing loop, and the iterations at which a shape in its body changes.
            The loop could compile in parts between those.
    """

    reason: str
    window: str | None = None
    split: tuple[int, tuple[int, ...]] | None = None

    def at(self, where: str) -> "GraphBreak":
        return replace(self, reason=f"{where}: {self.reason}")


def needing_value(what: str) -> GraphBreak:
    return GraphBreak(
        f"the value of {what} is needed to go on, but it is being traced. Call the model outside jit, vmap "
        "and scan, or keep what decides it static: a list or NumPy array that the traced function closes over"
    )
