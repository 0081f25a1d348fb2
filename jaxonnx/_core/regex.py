"""Regular expressions from a file run on RE2. ONNX specifies its syntax, and it never backtracks."""

import functools
from typing import Any

from jaxonnx._core.errors import InvalidError, UnsupportedError


@functools.lru_cache(maxsize=256)
def compile_re2(pattern: str, *, longest: bool = False) -> Any:
    """The compiled pattern, for text in UTF-8. With `longest`, a search gives the longest leftmost match."""
    try:
        import re2
    except ImportError as error:
        raise UnsupportedError("regular expressions need RE2: pip install 'jaxonnx[re2]'") from error
    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest, True, False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise InvalidError(
            f"found the pattern {pattern!r:.200}, expected RE2's syntax: {reason!r:.200}"
        ) from error
