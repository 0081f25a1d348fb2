"""Tree ensembles, from ONNX's two encodings of them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxonnx._core import Array, one_of, register, require, with_attributes_of
from jaxonnx._domains.ml.forest import AGGREGATES, MEMBER, MISSING, RULES, Forest, scorer
from jaxonnx._domains.ml.predictors import (
    PREDICTOR,
    TRANSFORMS,
    FloatList,
    IntList,
    Predictor,
    StringList,
    both_classes,
    classifier,
    regressor,
    table,
    transformed,
)


@register("TreeEnsemble", since=5, differentiable=False, **PREDICTOR)
def tree_ensemble(
    *,
    leaf_targetids: IntList,
    leaf_weights: np.ndarray,
    nodes_falseleafs: IntList,
    nodes_falsenodeids: IntList,
    nodes_featureids: IntList,
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: IntList,
    nodes_truenodeids: IntList,
    tree_roots: IntList,
    aggregate_function: int = 1,
    membership_values: np.ndarray | None = None,
    n_targets: int | None = None,
    nodes_hitrates: Any = None,
    nodes_missing_value_tracks_true: IntList = (),
    post_transform: int = 0,
) -> Predictor:
    one_of(aggregate_function, "aggregate_function", range(len(AGGREGATES)))
    one_of(post_transform, "post_transform", range(len(TRANSFORMS)))
    require(nodes_modes.max(initial=0) < len(RULES), f"the mode {nodes_modes.max(initial=0)}", "0 to 6")
    rules = _with_missing(np.take(list(RULES.values()), nodes_modes), nodes_missing_value_tracks_true)
    count, leaf_count = len(rules), len(leaf_targetids)
    lists = (nodes_featureids, nodes_falsenodeids, nodes_truenodeids, nodes_falseleafs, nodes_trueleafs)
    _require_lengths(count, nodes_splits, *lists)
    ids, is_leaf = np.array(lists[1:3], np.int64).T, np.array(lists[3:], bool).T
    roots = np.array(tree_roots, np.int64)
    fits = ((ids >= 0) & (ids < np.where(is_leaf, leaf_count, count))).all()
    require(fits and ((roots >= 0) & (roots < count)).all(), "a node or leaf that does not exist", "trees")
    members = _member_sets(membership_values, int(np.count_nonzero(rules & MEMBER)))
    features = np.array(nodes_featureids, np.int64)
    forest = Forest(roots, features, nodes_splits, rules, ids + count * is_leaf, leaf_count, members)
    targets = np.array(leaf_targetids, np.int64)
    width = int(targets.max(initial=0)) + 1 if n_targets is None else n_targets
    score = scorer(
        forest, np.arange(leaf_count), targets, leaf_weights, width, AGGREGATES[aggregate_function]
    )
    return jax.jit(lambda x: transformed(score(x), TRANSFORMS[post_transform]).astype(x.dtype))


def _listed_nodes(
    *,
    nodes_falsenodeids: IntList,
    nodes_featureids: IntList,
    nodes_modes: StringList,
    nodes_nodeids: IntList,
    nodes_treeids: IntList,
    nodes_truenodeids: IntList,
    nodes_hitrates: FloatList = (),
    nodes_hitrates_as_tensor: Any = None,
    nodes_missing_value_tracks_true: IntList = (),
    nodes_values: FloatList = (),
    nodes_values_as_tensor: Any = None,
) -> tuple[Forest, Callable[[IntList, IntList], np.ndarray]]:
    """The older encoding, and a function from ids of trees and nodes to leaves (negative for other nodes)."""
    for mode in sorted(set(nodes_modes)):
        one_of(mode, "nodes_modes", (*list(RULES)[:-1], "LEAF"))
    thresholds = table("thresholds", nodes_values=nodes_values, nodes_values_as_tensor=nodes_values_as_tensor)
    rules = np.array([RULES.get(mode, 0) for mode in nodes_modes], np.int64)
    lists = (nodes_treeids, nodes_nodeids, nodes_featureids, nodes_falsenodeids, nodes_truenodeids)
    _require_lengths(len(rules), thresholds, *lists)
    branching, count = rules != 0, int(np.count_nonzero(rules))
    numbers = np.where(branching, np.cumsum(branching), count + np.cumsum(~branching)) - 1
    number_of = dict(zip(zip(nodes_treeids, nodes_nodeids), numbers.tolist()))
    require(len(number_of) == len(rules), "a node id twice in one tree", "each once")

    def find(trees: IntList, nodes: IntList) -> np.ndarray:
        _require_lengths(len(trees), nodes)
        return np.array([number_of.get(pair, -1) for pair in zip(trees, nodes)], np.int64)

    children = np.stack([find(nodes_treeids, ids)[branching] for ids in lists[3:]], 1)
    require(children.min(initial=0) >= 0, "a branch to a node that does not exist", "trees")
    orphans = np.flatnonzero(~np.isin(numbers, children))
    trees, firsts = np.unique(np.take(nodes_treeids, orphans), return_index=True)
    require(len(trees) == len(set(nodes_treeids)), "a cycle among the nodes", "trees")
    rules = _with_missing(rules, nodes_missing_value_tracks_true)
    tests = (np.array(nodes_featureids)[branching], thresholds[branching], rules[branching])
    forest = Forest(numbers[orphans[np.sort(firsts)]], *tests, children, len(rules) - count)
    return forest, lambda trees, nodes: find(trees, nodes) - count


@register("TreeEnsembleRegressor", differentiable=False, **PREDICTOR)
@with_attributes_of(_listed_nodes)
def tree_ensemble_regressor(
    *,
    n_targets: int,
    target_ids: IntList,
    target_nodeids: IntList,
    target_treeids: IntList,
    aggregate_function: str = "SUM",
    base_values: FloatList = (),
    base_values_as_tensor: Any = None,
    post_transform: str = "NONE",
    target_weights: FloatList = (),
    target_weights_as_tensor: Any = None,
    **nodes: Any,
) -> Predictor:
    weights = table(
        "weights", target_weights=target_weights, target_weights_as_tensor=target_weights_as_tensor
    )
    base = _base(base_values, base_values_as_tensor, n_targets)
    votes = (target_treeids, target_nodeids, target_ids, weights)
    return jax.jit(regressor(_listed_scorer(nodes, *votes, base, aggregate_function), post_transform))


@register("TreeEnsembleClassifier", outputs=2, differentiable=False, **PREDICTOR)
@with_attributes_of(_listed_nodes)
def tree_ensemble_classifier(
    *,
    class_ids: IntList,
    class_nodeids: IntList,
    class_treeids: IntList,
    base_values: FloatList = (),
    base_values_as_tensor: Any = None,
    class_weights: FloatList = (),
    class_weights_as_tensor: Any = None,
    classlabels_int64s: IntList = (),
    classlabels_strings: StringList = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> Predictor:
    """With two classes and votes for one only, exporters mean the score of the second class."""
    labels = table("labels", classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    weights = table("weights", class_weights=class_weights, class_weights_as_tensor=class_weights_as_tensor)
    base = _base(base_values, base_values_as_tensor, len(labels))
    score = _listed_scorer(nodes, class_treeids, class_nodeids, class_ids, weights, base, "SUM")
    voted = set(class_ids)
    is_probability = post_transform == "PROBIT" or (post_transform == "NONE" and bool(weights.min() >= 0))

    def decide(x: Array) -> tuple[Array, Array]:
        scores = score(x)
        if len(labels) != 2 or len(voted) != 1:
            return scores.argmax(1), scores
        if voted == {0}:
            scores = both_classes(scores[:, :1], post_transform, is_probability)
        return scores[:, 1] > (0.5 if is_probability else 0), scores

    return classifier(decide, labels, post_transform)


def _listed_scorer(
    nodes: dict[str, Any],
    trees: IntList,
    ids: IntList,
    targets: IntList,
    weights: np.ndarray,
    base: np.ndarray,
    aggregate: str,
) -> Callable[[Array], Array]:
    forest, leaf_of = _listed_nodes(**nodes)
    _require_lengths(len(trees), targets, weights)
    leaves = leaf_of(trees, ids)
    require(leaves.min(initial=0) >= -len(forest.rules), "a weight on a node that does not exist", "a leaf")
    kept = leaves >= 0  # some exporters also give weights to branching nodes, where no sample ends
    score = scorer(
        forest, leaves[kept], np.array(targets, np.int64)[kept], weights[kept], len(base), aggregate
    )
    return lambda x: (y := score(x)) + base.astype(y.dtype)


def _base(values: FloatList, tensor: np.ndarray | None, width: int) -> np.ndarray:
    base = np.ravel(values if tensor is None or not tensor.size else tensor)
    require(
        width > 0 and len(base) in (0, 1, width), f"{len(base)} base_values for {width} scores", "one each"
    )
    return np.broadcast_to(base if len(base) else 0.0, width)


def _with_missing(rules: np.ndarray, tracks_true: IntList) -> np.ndarray:
    if not tracks_true:
        return rules
    _require_lengths(len(rules), tracks_true)
    return rules | MISSING * np.array(tracks_true, bool)


def _member_sets(values: np.ndarray | None, count: int) -> list[np.ndarray]:
    """Each set ends in a NaN, which may stay in it because it equals nothing."""
    sets = (
        []
        if values is None
        else [s for s in np.split(values, np.flatnonzero(np.isnan(values)) + 1) if s.size]
    )
    require(len(sets) == count, f"{len(sets)} sets in membership_values", f"{count}, one for each such node")
    return sets


def _require_lengths(count: int, *lists: Any) -> None:
    lengths = [count, *map(len, lists)]
    require(len(set(lengths)) == 1, f"parallel lists of the lengths {lengths}", "equal lengths")
