"""Where in Python an equation came from: the user's line for an error, and the library that called it."""

import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxonnx._export.closures import LIBRARIES


def _frames(equations: Sequence[JaxprEqn]) -> Iterator[Any]:
    """The Python stack behind nested equations, which are given outermost first. Innermost frame first."""
    for equation in reversed(equations):
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            if frame.file_name.startswith(os.path.dirname(__file__)):
                break  # the exporter started this trace, so its callers say nothing about the equation
            yield frame


def _path_in_library(frame: Any) -> str:
    """The frame's file, such as "flax/nnx/module.py". Empty for the user's own code."""
    for module in filter(None, map(sys.modules.get, (*LIBRARIES, "contextlib"))):
        location = module.__file__ or ""
        if frame.file_name.startswith(location.removesuffix("__init__.py")):
            parent = os.path.dirname(os.path.dirname(location))
            return os.path.relpath(frame.file_name, parent).replace(os.sep, "/")
    return ""


def users_line(equations: Sequence[JaxprEqn]) -> str:
    """The innermost line of the user's own code that led to the last of these equations."""
    for frame in _frames(equations):
        if not _path_in_library(frame):
            text = linecache.getline(frame.file_name, frame.line_num).strip()
            return f"{frame.file_name}:{frame.line_num}: {text}".removesuffix(": ")
    return ""


def is_called_from(equations: Sequence[JaxprEqn], pattern: str) -> bool:
    """Whether a library file whose path matches `pattern` lies between the equation and the user's line."""
    for frame in _frames(equations):
        if not (path := _path_in_library(frame)):
            break
        if re.match(pattern, path):
            return True
    return False
