"""The choices with which a file is loaded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxonnx._convert.files import CacheFolder
from jaxonnx._convert.graph import Custom
from jaxonnx._convert.program.notes import Choice
from jaxonnx._core import require


@dataclass(frozen=True)
class Settled:
    """What a part takes over from the model that it is cut from. Names are those in the file."""

    choices: Mapping[str, Choice]
    renamed: Mapping[str, str]
    dequantized: Collection[str]
    tied: Collection[str]


@dataclass(frozen=True)
class Options:
    """What `load` takes."""

    trainable: Sequence[str] = ()
    frozen: Sequence[str] = ()
    operators: Custom = field(default_factory=dict)
    max_loop_iterations: int | None = None
    by_modules: bool = False
    dequantize: bool = False
    stop_gradient: Sequence[str] = ()
    checkpoint_format: int | None = None
    remat: bool | tuple[str, ...] = False
    settled: Settled | None = None
    cache: CacheFolder | None = None

    def __post_init__(self) -> None:
        limit = self.max_loop_iterations
        valid = limit is None or (isinstance(limit, int | np.integer) and 0 < limit < 2**31)
        require(valid, f"max_loop_iterations={limit!r}", "None or a positive 32-bit integer")
        for name, function in self.operators.items():
            valid = isinstance(name, str) and callable(function)
            require(valid, f"operators[{name!r}]", "a name and a function")
