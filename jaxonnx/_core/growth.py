"""A limit on results whose size comes from an attribute, so that a few bytes cannot ask for endless work."""

import math
from collections.abc import Sequence

from jaxonnx._core.checks import require
from jaxonnx._core.symbolic import is_symbolic

_MOST_ELEMENTS = 2**33
# Data that is itself huge, and spread over many devices, may still grow by this much.
_MOST_GROWTH = 256


def require_feasible(shape: Sequence[int], source_shape: Sequence[int]) -> None:
    """Refuse a result of `shape` that no machine could make from an input of `source_shape`."""
    if is_symbolic(tuple(shape), tuple(source_shape)):
        return
    most = max(_MOST_ELEMENTS, _MOST_GROWTH * math.prod(source_shape))
    require(
        math.prod(shape) <= most,
        f"a result of shape {tuple(shape)} from an input of shape {tuple(source_shape)}",
        f"at most 2**33 elements, or {_MOST_GROWTH} times as many as the input",
    )
