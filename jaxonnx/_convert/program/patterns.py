"""The user's `trainable`, `frozen`, `stop_gradient` and `remat`: names and glob patterns."""

import fnmatch
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from jaxonnx._convert.graph import Graph
from jaxonnx._convert.program.naming import module_of
from jaxonnx._convert.program.notes import Choice
from jaxonnx._core import InvalidError, did_you_mean, listing

Key = TypeVar("Key")
_EXACT = 2**20  # the score of a name, above that of any pattern


def chosen_by_patterns(
    choices: Mapping[str, Choice],
    names: Mapping[str, Sequence[str]],
    can_train: Collection[str],
    running_means: Collection[str],
    trainable: Sequence[str],
    frozen: Sequence[str],
) -> tuple[dict[str, Choice], dict[str, bool]]:
    """The tensors that the patterns decide, and for each running mean that they do, whether it is frozen.

    Where both lists match, the more specific entry wins. A wildcard never makes a parameter of a buffer.

    Args:
        names: All that each tensor is called: in the file, by its module, and by the names tied to it.
    """
    thawed = best_matches(
        trainable, {n: names[n] for n in can_train}, "trainable", "a float tensor that decides no shape"
    )
    fixed = best_matches(frozen, names, "frozen", "a stored tensor")
    decided: dict[str, Choice] = {}
    statistics: dict[str, bool] = {}
    for name in thawed.keys() | fixed.keys():
        (score, pattern), (frozen_score, frozen_pattern) = (
            found.get(name, (-1, "")) for found in (thawed, fixed)
        )
        is_parameter = choices[name].group in ("param", "frozen")
        if name in running_means:
            statistics[name] = frozen_score >= score
        if score > frozen_score and (is_parameter or score == _EXACT):
            decided[name] = Choice("param", f"trainable={pattern!r}")
        elif frozen_score >= score and is_parameter:
            decided[name] = Choice("frozen", f"frozen={frozen_pattern!r}")
    reachable = [
        n for n in thawed if n in decided or n in running_means or choices[n].group in ("param", "frozen")
    ]
    for pattern in trainable:
        if not matching(pattern, {name: names[name] for name in reachable}):
            raise InvalidError(
                f"trainable: {pattern!r} matches only statistics, scales and tables, which a wildcard "
                f"does not make parameters. To train one, give its exact name: "
                + listing(matching(pattern, names), 3)
            )
    return decided, statistics


def chosen_in_format_2(
    choices: Mapping[str, Choice],
    names: Mapping[str, str],
    can_train: Collection[str],
    ranges: Collection[str],
    trainable: Sequence[str],
    frozen: Sequence[str],
) -> dict[str, Choice]:
    """The split in checkpoints of formats 1 and 2: a tensor has one name, and a pattern reaches buffers."""
    thawed: dict[str, int] = {}
    fixed: dict[str, int] = {}
    for scores, patterns, among in ((thawed, trainable, can_train), (fixed, frozen, names)):
        for pattern in patterns:
            hits = matching(pattern, {name: (names[name],) for name in among})
            for name in [name for name in hits if name not in ranges] or hits:
                scores[name] = max(
                    scores.get(name, 0), len(pattern.replace("*", "")) + (names[name] == pattern)
                )
    reason = "as in the checkpoint"
    decided: dict[str, Choice] = {
        name: Choice("frozen", reason) for name in fixed if choices[name].group == "param"
    }
    reached = (name for name, score in thawed.items() if score or choices[name].group == "param")
    return decided | {name: Choice("param", reason) for name in reached if thawed[name] > fixed.get(name, -1)}


def stopped_values(patterns: Sequence[str], graph: Graph, names: Mapping[str, Sequence[str]]) -> list[str]:
    """The values that `stop_gradient` names, by themselves or by their nodes."""
    known = {name: (name,) for name in graph.inputs} | dict(names)
    known |= {name: (name, node.name) for name, node in graph.producers.items()}
    return sorted(best_matches(patterns, known, "stop_gradient", "a tensor or node"))


def matching_module(module: str, patterns: Sequence[str]) -> str | None:
    """The outermost of a module and its parents that a pattern matches. Slashes count as dots."""
    dotted = [pattern.strip("/").replace("/", ".") for pattern in patterns]
    paths = itertools.accumulate(module.split("."), "{}.{}".format)
    return next((x for x in paths if any(x == p or fnmatch.fnmatchcase(x, p) for p in dotted)), None)


def require_modules(patterns: Sequence[str], graph: Graph, argument: str) -> None:
    modules = list(filter(None, dict.fromkeys(map(module_of, graph.nodes))))
    for pattern in patterns:
        if not any(matching_module(module, [pattern]) for module in modules):
            raise InvalidError(
                f"{argument}: {pattern!r} matches nothing, expected the name or glob pattern of a module: "
                + listing(modules)
                + did_you_mean(pattern.strip("*"), modules)
            )


def matching(pattern: str, names: Mapping[Key, Sequence[str]]) -> list[Key]:
    """What has `pattern` as one of its names, or else as the glob pattern of one."""
    exact = [key for key, called in names.items() if pattern in called]
    return exact or [
        key for key, called in names.items() if any(fnmatch.fnmatchcase(x, pattern) for x in called)
    ]


def best_matches(
    patterns: Sequence[str], names: Mapping[Key, Sequence[str]], argument: str, expected: str
) -> dict[Key, tuple[int, str]]:
    """For each key with a name that matches, how specific its best pattern is, and that pattern."""
    scores: dict[Key, tuple[int, str]] = {}
    for pattern in patterns:
        if not (hits := matching(pattern, names)):
            raise InvalidError(
                f"{argument}: {pattern!r} matches nothing, expected the name or glob pattern of {expected}: "
                + listing([called[0] for called in names.values()])
                + did_you_mean(pattern.strip("*"), (x for called in names.values() for x in called))
            )
        for name in hits:
            score = _EXACT if pattern in names[name] else len(pattern.replace("*", ""))
            scores[name] = max(scores.get(name, (-1, "")), (score, pattern))
    return scores
