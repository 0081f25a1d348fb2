"""Walking decision trees. All trees descend together, so the program does not grow with their number."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, InvalidError, one_of, require
from jaxonnx._domains.ml.predictors import samples

# A node's rule has one bit for each outcome that takes its true branch, and one for a test of membership.
BELOW, EQUAL, ABOVE, MISSING, MEMBER = 1, 2, 4, 8, 16
RULE_BITS = 5
RULES = {
    "BRANCH_LEQ": BELOW | EQUAL,
    "BRANCH_LT": BELOW,
    "BRANCH_GTE": ABOVE | EQUAL,
    "BRANCH_GT": ABOVE,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": BELOW | ABOVE,
    "BRANCH_MEMBER": MEMBER,
}
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


@dataclass(frozen=True)
class Forest:
    """Trees in flat arrays. The branching nodes are numbered first, and the leaves after them."""

    roots: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    rules: np.ndarray
    children: np.ndarray  # (branching nodes, 2): false, true
    leaf_count: int
    members: list[np.ndarray] = field(default_factory=list)  # for each node that tests membership

    def depth(self) -> int:
        level = np.arange(len(self.rules))  # not only the roots, so that every cycle shows
        for depth in range(len(self.rules) + 1):
            level = level[level < len(self.rules)]
            if not level.size:
                return depth
            level = np.unique(self.children[level])
        raise InvalidError("found a cycle among the nodes, expected trees")

    def leaves(self, x: Array) -> Array:
        """The leaf that each tree gives each row of `x`: (trees, rows)."""
        count = len(self.rules)
        fits = self.features.min(initial=0) >= 0 and self.features.max(initial=0) < x.shape[1]
        require(
            fits,
            f"{x.shape[1]} features",
            f"those up to {self.features.max(initial=0)}, which the trees read",
        )
        tests = (self.features << RULE_BITS | self.rules).astype(np.int32)
        with np.errstate(over="ignore"):
            thresholds = self.thresholds.astype(x.dtype)

        def descend(_: Array, at: Array) -> Array:
            node = jnp.minimum(at, count - 1)
            test, threshold = _read(tests, node), _read(thresholds, node)
            value = jnp.take_along_axis(x.T, test >> RULE_BITS, 0, mode="promise_in_bounds")
            outcome = jnp.where(value < threshold, BELOW, jnp.where(value == threshold, EQUAL, ABOVE))
            if self.members:
                outcome |= jnp.where(self._is_member(node, value), MEMBER, 0)
            is_true = test & jnp.where(jnp.isnan(value), MISSING, outcome) != 0
            child = _read(self.children.astype(np.int32).ravel(), 2 * node + is_true.astype(np.int32))
            return jnp.where(at < count, child, at)

        start = jnp.broadcast_to(self.roots.astype(np.int32)[:, None], (len(self.roots), x.shape[0]))
        return (lax.fori_loop(0, self.depth(), descend, start) if count else start) - count

    def _is_member(self, node: Array, value: Array) -> Array:
        sets = np.full((len(self.members), max(map(len, self.members))), np.nan, value.dtype)
        for row, values in zip(sets, self.members):
            row[: len(values)] = values
        set_of = np.maximum(np.cumsum(self.rules & MEMBER != 0) - 1, 0).astype(np.int32)
        return (_read(sets, _read(set_of, node)) == value[..., None]).any(-1)


def scorer(
    forest: Forest, leaves: np.ndarray, targets: np.ndarray, weights: np.ndarray, width: int, aggregate: str
) -> Callable[[Array], Array]:
    """From rows to `width` scores each. Leaf `leaves[i]` gives `weights[i]` to the score `targets[i]`."""
    one_of(aggregate, "aggregate_function", AGGREGATES)
    require(len(leaves) == len(targets) == len(weights), "lists about the leaves of several lengths", "one")
    require(((targets >= 0) & (targets < width)).all(), "a target or class out of range", f"0 to {width - 1}")
    name, neutral = {"MIN": ("minimum", np.inf), "MAX": ("maximum", -np.inf)}.get(aggregate, ("add", 0.0))
    order = np.argsort(leaves, kind="stable")
    leaves, targets, weights = leaves[order], targets[order], weights[order]
    slots = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
    most = slots.max(initial=0) + 1
    # A boosted tree scores one class of many, and a full row for each leaf would be nearly empty.
    sparse = width > 8 * most
    votes = np.full((forest.leaf_count, most if sparse else width), neutral)
    getattr(np, name).at(votes, (leaves, slots if sparse else targets), weights)
    columns = np.zeros((forest.leaf_count, most), np.int32)
    columns[leaves, slots] = targets

    def add_tree(total: Array, leaf: Array) -> tuple[Array, None]:
        given = _read(votes.astype(total.dtype), leaf)
        if not sparse:
            return getattr(jnp, name)(total, given), None
        places = total.at[jnp.arange(leaf.shape[0], dtype=np.int32)[:, None], _read(columns, leaf)]
        return getattr(places, name[:3])(given), None

    def score(x: Array) -> Array:
        x = lax.stop_gradient(samples(x))
        # One tree after another, as other runtimes add them: classes with equal votes then tie exactly.
        total = lax.scan(add_tree, jnp.full((x.shape[0], width), neutral, x.dtype), forest.leaves(x))[0]
        total = jnp.where(total == neutral, 0, total)
        return total / len(forest.roots) if aggregate == "AVERAGE" else total

    return score


def _read(values: np.ndarray, index: Array) -> Array:
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
