"""RE2's regular expressions, rewritten for Python's `re` where the two differ."""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from typing import TypeAlias

from jaxonnx._core.errors import InvalidError, UnsupportedError

# RE2's named classes hold ASCII only. Each is given as pairs of first and last characters.
_POSIX = {
    **{"alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f"},
    **{"digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  "},
    **{"upper": "AZ", "word": "09AZ__az", "xdigit": "09AFaf"},
}
_PERL = {"d": _POSIX["digit"], "s": "\t\n\f\r  ", "w": _POSIX["word"]}
_ESCAPE = r"\\[pPx]\{[^}]*\}|\\x..|\\[pP].|\\0[0-7]{0,2}|\\[1-3][0-7]{2}|\\."
_MEMBER = rf"\[:\^?[a-z]+:\]|{_ESCAPE}"
_GROUP = r"\(\?[imsU-]+\)|\(\?[imsU-]*:|\(\?<?[=!]|\(\?P?<\w+>"
_REPEAT = re.compile(r"(?:[*+?]|\{(\d+)(,?)(\d*)\})\??")
_TOKEN = re.compile(
    rf"\\Q.*?(?:\\E|\Z)|{_ESCAPE}|\[\^?\]?(?:{_MEMBER}|[^\]\\])*+\]|{_GROUP}|\{{,|(?:[*+?]|\{{\d+,?\d*\}})\??|.",
    re.DOTALL,
)
_RENAMED = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "{,": r"\{,"}

# From a text and the positions where a part of a pattern may start, the positions where it may end.
_Ends: TypeAlias = Callable[[str, set[int]], set[int]]


@functools.lru_cache(maxsize=256)
def compile_re2(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile("".join(_translated(pattern)))
    except re.error as error:
        raise InvalidError(f"found the pattern {pattern!r}, expected RE2's syntax: {error.msg}") from error


def longest_match(pattern: str, text: str, start: int) -> tuple[int, int] | None:
    """The span of the longest of the leftmost matches from `start` on. Python gives the first it tries."""
    if not (match := compile_re2(pattern).search(text, start)):
        return None
    ends = _all_ends(pattern)
    return match.start(), max(ends(text, {match.start()})) if ends else match.end()


@functools.lru_cache(maxsize=256)
def _all_ends(pattern: str) -> _Ends | None:
    """None if the pattern's only choice is one greedy repeat, for which the first match is the longest."""
    pieces = _translated(pattern)
    choices = [piece for piece in pieces if piece == "|" or _REPEAT.fullmatch(piece)]
    if len(choices) <= 1 and not any(piece == "|" or piece[1:].endswith("?") for piece in choices):
        return None
    return _group(filter(None, pieces))


def _group(pieces: Iterator[str]) -> _Ends:
    """Read up to the closing bracket."""
    branches: list[list[_Ends]] = [[]]
    for piece in itertools.takewhile(lambda piece: piece != ")", pieces):
        if piece == "|":
            branches.append([])
        elif repeat := _REPEAT.fullmatch(piece):
            branches[-1].append(_repeated(branches[-1].pop(), repeat))
        else:
            branches[-1].append(_group(pieces) if piece == "(?:" else _single(re.compile(piece)))

    def ends(text: str, starts: set[int]) -> set[int]:
        return set().union(*(functools.reduce(lambda at, part: part(text, at), b, starts) for b in branches))

    return ends


def _single(atom: re.Pattern[str]) -> _Ends:
    return lambda text, starts: {match.end() for start in starts if (match := atom.match(text, start))}


def _repeated(part: _Ends, repeat: re.Match[str]) -> _Ends:
    sign, (low, comma, high) = repeat[0][0], repeat.groups()
    least = int(low) if low else int(sign == "+")
    most = 1 if sign == "?" else int(high) if high else least if low and not comma else sys.maxsize

    def ends(text: str, starts: set[int]) -> set[int]:
        for _ in range(min(least, len(text) + 1)):  # any further ones match nothing
            starts = part(text, starts)
        reached = set(starts)
        for _ in range(most - least):
            if not (starts := part(text, starts) - reached):
                break
            reached |= starts
        return reached

    return ends


def _translated(pattern: str) -> list[str]:
    """Python's pattern in pieces: atoms, repeats, brackets and bars."""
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
        elif token.startswith(r"\Q"):
            result += [_cased(re.escape(c), flags[-1]) for c in token[2:].removesuffix(r"\E")]
        else:
            result.append(_atom(token, flags[-1]))
            if token == ")" and len(flags) > 1:
                flags.pop()
    return result


def _atom(token: str, flags: set[str]) -> str:
    if token in _RENAMED:
        return _RENAMED[token]
    if token in ("^", "$"):
        return f"(?m:{token})" if "m" in flags else {"^": r"\A", "$": r"\Z"}[token]
    if token == ".":
        return "(?s:.)" if "s" in flags else "."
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
