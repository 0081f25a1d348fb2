"""The user's `trainable` and `frozen`: names and glob patterns that override what trains."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxonnx._convert.program.roles import Group
from jaxonnx._core import InvalidError, did_you_mean, is_float, listing


class Hints(NamedTuple):
    """What a pattern may have been meant for."""

    module_names: Mapping[str, str]  # what weights would be called with `weight_names="modules"`
    quantised: Sequence[str]  # the weights that `dequantize=True` would make floats
    ranges: Collection[str]  # quantisers' scales, which a pattern for their layer does not mean


def override(
    groups: dict[str, Group],
    arrays: Mapping[str, np.ndarray],
    static: Collection[str],
    trainable: Sequence[str],
    frozen: Sequence[str],
    hints: Hints,
) -> list[str]:
    """Apply the patterns, and give any warnings. Where both lists match, the more specific entry wins."""
    can_train = [n for n, array in arrays.items() if is_float(array.dtype) and n not in static]
    thawed = _matches(trainable, can_train, "trainable", "a float tensor that does not decide a shape", hints)
    fixed = _matches(frozen, list(arrays), "frozen", "a stored tensor", hints)
    # A weight that either list gives by its very name is where the user wants it.
    matrices = [n for n, array in arrays.items() if array.ndim > 1 and n not in (*trainable, *frozen)]
    learned = [name for name in matrices if groups[name] == "param"]
    not_thawed = [name for name in (*learned, *hints.quantised) if name not in thawed]
    warnings = _near_misses("trainable", trainable, not_thawed, hints)
    warnings += _near_misses("frozen", frozen, [name for name in learned if name not in fixed], hints)
    for name in arrays:
        # A wildcard does not reach literals and running statistics unless it says more than "*".
        reaches = thawed.get(name, -1) > (-1 if groups[name] == "param" else 0)
        if reaches and thawed[name] > fixed.get(name, -1):
            groups[name] = "param"
        elif name in fixed and groups[name] == "param":
            groups[name] = "buffer"
    return warnings


def _matches(
    patterns: Sequence[str], names: list[str], argument: str, expected: str, hints: Hints
) -> dict[str, int]:
    """For each name that matches, how specific its best pattern is."""
    scores: dict[str, int] = {}
    exact = set(names)
    for pattern in patterns:
        hits = [pattern] if pattern in exact else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not hits:
            meant = _meant(pattern, [*names, *hints.quantised], hints)
            raise InvalidError(
                f"{argument}: {pattern!r} matches nothing, expected the name or glob pattern of {expected}: "
                + listing(names)
                + (f". {_remedy(meant, hints)}" if meant else did_you_mean(pattern.strip("*"), names))
            )
        for name in [name for name in hits if name not in hints.ranges] or hits:
            scores[name] = max(scores.get(name, 0), len(pattern.replace("*", "")) + (name == pattern))
    return scores


def _near_misses(argument: str, patterns: Sequence[str], missed: list[str], hints: Hints) -> list[str]:
    """A warning for the first pattern that names a layer, but catches at most its bias."""
    for pattern in patterns:
        if meant := _meant(pattern, missed, hints):
            problem = (
                f"{argument}: {pattern!r} misses the weights {listing(meant, 3)} of layers that it names"
            )
            return [f"{problem}. {_remedy(meant, hints)}"]
    return []


def _meant(pattern: str, names: list[str], hints: Hints) -> list[str]:
    """The names that match the pattern in some spelling. TensorFlow parts its modules by slashes."""

    def spellings(name: str) -> tuple[str, ...]:
        other = hints.module_names.get(name)
        return (name, other, other.replace(".", "/")) if other else (name,)

    return [name for name in names if any(fnmatch.fnmatchcase(text, pattern) for text in spellings(name))]


def _remedy(meant: list[str], hints: Hints) -> str:
    options = ["weight_names='modules'"] * any(name in hints.module_names for name in meant)
    options += ["dequantize=True"] * any(name in hints.quantised for name in meant)
    return f"To reach {meant[0]!r} and its like, use load(..., {', '.join(options)})"
