"""Python code whose names are still open.

Code is text with marks in it, for variables, weights and literals. A mark lies between two NUL characters,
which nothing else holds: a name from a model only enters through `identifier` or `quoted`.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

MARK = re.compile("\0[^\0]*\0")
VARIABLE, WEIGHT, MODULE, LITERAL, DEFAULT = "vwmld"
_numbers = itertools.count()
_LONGEST_NAME = 32


def identifier(name: str) -> str:
    """Lower-case ASCII words that start with a letter, or "" if the name has none."""
    words = re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return "_".join(words).lstrip("0123456789_")[:_LONGEST_NAME].rstrip("_")


def quoted(text: str) -> str:
    literal = ascii(text)
    return literal if '"' in text or "'" in text else f'"{literal[1:-1]}"'


def mark(kind: str, content: str) -> str:
    """A MODULE stands for the weights whose names it begins. A DEFAULT argument can be left out."""
    return f"\0{kind}{content}\0"


def kind_of(marked: str) -> str:
    return marked[1]


def content_of(marked: str) -> str:
    return marked[2:-1]


def variable(hint: str = "") -> str:
    """A new variable. The hint is an identifier to call it by, if nothing better is known."""
    return mark(VARIABLE, f"{hint}={next(_numbers)}")


def literal(text: str, hint: str = "", kind: str = LITERAL) -> str:
    """A constant. It becomes a parameter called `hint`, if blocks that are otherwise alike differ in it."""
    return mark(kind, f"{identifier(hint)}={text}")


def hint_of(marked: str) -> str:
    is_weight = kind_of(marked) in (WEIGHT, MODULE)
    return (
        identifier(content_of(marked).rpartition(".")[2])
        if is_weight
        else content_of(marked).partition("=")[0]
    )


def variables_in(code: str) -> list[str]:
    return [found for found in MARK.findall(code) if kind_of(found) == VARIABLE]


def as_tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


@dataclass(frozen=True, eq=False)
class Statement:
    """`targets = code`, after the local functions that the code uses.

    Attributes:
        module: The path of the source's module that it is part of.
        hint: What it does, as a name for its result.
        is_inlined: If only one statement reads it, it goes into that one.
    """

    targets: str
    code: str
    module: tuple[str, ...] = ()
    hint: str = ""
    is_inlined: bool = False
    functions: tuple["Function", ...] = ()

    @property
    def reads(self) -> list[str]:
        own = {function.name for function in self.functions}
        captured = (name for function in self.functions for name in function.captures)
        return [name for name in (*variables_in(self.code), *captured) if name not in own]

    def rewritten(self, change: Callable[[str], str]) -> "Statement":
        """With `change` applied to all its code, but not to what it assigns."""
        functions = tuple(
            replace(f, body=[s.rewritten(change) for s in f.body], result=change(f.result))
            for f in self.functions
        )
        return replace(self, code=change(self.code), functions=functions)


@dataclass(eq=False)
class Function:
    """A local function is named by a variable, and one at the top of the file by its text.

    Attributes:
        defaults: The literal for each parameter that has one.
        takes_weights: Its first argument is a dict of weights, which is not among `parameters`.
        keywords: The parameters that are called exactly as their hints say.
    """

    name: str
    parameters: list[str]
    body: list[Statement]
    result: str
    defaults: dict[str, str] = field(default_factory=dict)
    takes_weights: bool = False
    keywords: list[str] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        return [*(name for statement in self.body for name in statement.reads), *variables_in(self.result)]

    @property
    def captures(self) -> list[str]:
        own = {*self.parameters, *(name for s in self.body for name in variables_in(s.targets))}
        return [name for name in self.reads if name not in own]

    def with_local_functions(self) -> Iterator["Function"]:
        yield self
        for statement in self.body:
            for function in statement.functions:
                yield from function.with_local_functions()
