"""RE2's regular expressions, rewritten for Python's `re` where the two differ."""

import functools
import itertools
import re
import sys
import unicodedata

from jaxonnx.errors import InvalidError, UnsupportedError

# RE2's named classes hold ASCII only. Each is given as pairs of first and last characters.
_POSIX = {
    **{"alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f"},
    **{"digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  "},
    **{"upper": "AZ", "word": "09AZ__az", "xdigit": "09AFaf"},
}
_PERL = {"d": _POSIX["digit"], "s": "\t\n\f\r  ", "w": _POSIX["word"]}
_ESCAPE = r"\\[pPx]\{[^}]*\}|\\x..|\\[pP].|\\."
_MEMBER = rf"\[:\^?[a-z]+:\]|{_ESCAPE}"
_GROUP = r"\(\?[imsU-]+\)|\(\?[imsU-]*:|\(\?<?[=!]|\(\?P?<\w+>"
_TOKEN = re.compile(
    rf"\\Q.*?(?:\\E|\Z)|{_ESCAPE}|\[\^?\]?(?:{_MEMBER}|[^\]\\])*+\]|{_GROUP}|\{{,|.", re.DOTALL
)
_RENAMED = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "{,": r"\{,"}


@functools.lru_cache(maxsize=256)
def compile_re2(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(_translated(pattern))
    except re.error as error:
        raise InvalidError(f"found the pattern {pattern!r}, expected RE2's syntax: {error.msg}") from error


def _translated(pattern: str) -> str:
    # RE2's flags may change in the middle of a group, so each atom gets its own.
    flags: list[set[str]] = [set()]
    result = []
    for token in _TOKEN.findall(pattern):
        if token in ("(?=", "(?!", "(?<=", "(?<!"):
            raise re.error("it has no look-around")
        if change := re.fullmatch(r"\(\?([imsU]*)-?([imsU]*)([:)])", token):
            changed = (flags[-1] | set(change[1])) - set(change[2])
            if "U" in changed:
                raise UnsupportedError(f"found the flag U in {pattern!r}; write lazy repeats with ? instead")
            flags = [*flags, changed] if change[3] == ":" else [*flags[:-1], changed]
            result.append("(?:" * (change[3] == ":"))
        elif token.startswith("("):
            flags.append(flags[-1])
            result.append("(?:")
        else:
            result.append(_atom(token, flags[-1]))
            if token == ")" and len(flags) > 1:
                flags.pop()
    return "".join(result)


def _atom(token: str, flags: set[str]) -> str:
    if token in _RENAMED:
        return _RENAMED[token]
    if token in ("^", "$"):
        return f"(?m:{token})" if "m" in flags else {"^": r"\A", "$": r"\Z"}[token]
    if token == ".":
        return "(?s:.)" if "s" in flags else "."
    if token.startswith(r"\Q"):
        return "".join(_cased(re.escape(c), flags) for c in token[2:].removesuffix(r"\E"))
    if token.startswith("[") and len(token) > 1:
        return _cased("[" + re.sub(rf"{_MEMBER}|[\[&~|]", lambda m: _members(m[0]), token[1:]), flags)
    if re.fullmatch(r"\\[pPxdDsSwW].*", token):
        return _cased(f"[{_members(token)}]", flags)
    return _cased(token, flags) if token.isalpha() else token


def _cased(atom: str, flags: set[str]) -> str:
    return f"(?i:{atom})" if "i" in flags else atom


def _members(token: str) -> str:
    """What stands for `token` between square brackets."""
    if len(token) == 1:
        return "\\" + token
    kind, name = token[1], token[2:].strip("{}:]")
    if kind == "x" and name:
        return f"\\U{name:0>8}"
    if kind == ":" and name.lstrip("^") not in _POSIX:
        raise re.error(f"it has no class {token}")
    if kind in "pP":
        bounds = _category(name.lstrip("^"))
    elif text := _POSIX[name.lstrip("^")] if kind == ":" else _PERL.get(kind.lower()):
        bounds = [ord(c) + i % 2 for i, c in enumerate(text)]
    else:
        return token
    if kind.isupper() != name.startswith("^"):
        bounds = [0, *bounds, sys.maxunicode + 1]
    return "".join(f"\\U{a:08x}-\\U{b - 1:08x}" for a, b in zip(bounds[::2], bounds[1::2]) if a < b)


@functools.lru_cache(maxsize=64)
def _category(name: str) -> list[int]:
    """The starts and stops of the runs of characters in a Unicode general category."""
    if name == "Any":
        return [0, sys.maxunicode + 1]
    inside = (unicodedata.category(chr(c)).startswith(name) for c in range(sys.maxunicode + 1))
    edges = itertools.pairwise(itertools.chain([False], inside, [False]))
    if not name or not (bounds := [c for c, (before, now) in enumerate(edges) if before != now]):
        raise UnsupportedError(
            f"found the Unicode class {name!r}, expected a general category such as L or Nd"
        )
    return bounds
