"""Statements as text: names for the variables, lines of a bounded length, and the helpers that they use."""

import ast
import builtins
import functools
import itertools
import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from importlib import resources

from jaxonnx._source.code import (
    DEFAULT,
    MARK,
    MODULE,
    VARIABLE,
    WEIGHT,
    Function,
    Statement,
    content_of,
    hint_of,
    identifier,
    kind_of,
    quoted,
    variables_in,
)

_WIDTH = 110
_TEMPLATE = resources.files(__package__).joinpath("helpers.py").read_text("utf-8")
_PARTS = [part.strip("\n") for part in _TEMPLATE.split("\n\n\n")]
_IMPORTS = [group.splitlines() for group in _PARTS[0].split("\n\n") if group.startswith("import")]
HELPERS: dict[str, str] = {}  # a part without a `def` belongs to the one before
for _part in _PARTS[1:]:
    _name = found[1] if (found := re.search(r"(?m)^def (\w+)", _part)) else [*HELPERS][-1]
    HELPERS[_name] = f"{HELPERS[_name]}\n\n\n{_part}" if _name in HELPERS else _part
RESERVED = frozenset(
    (*keyword.kwlist, *dir(builtins), *HELPERS, *(line.split()[-1] for group in _IMPORTS for line in group))
) | {"apply", "weights", "w", "i", "l", "self"}
_NUMBERED_CALL = re.compile(r'([\w, ]+ = \w+\(under\(\w+, )"([\w.]*?)(0|[1-9]\d*)"(\).*)')


def unused_name(name: str, taken: Collection[str]) -> str:
    name = name + "_" if name in RESERVED else name
    numbered = (f"{name.rstrip('_')}_{n}" for n in itertools.count(2))
    return next(x for x in itertools.chain([name], numbered) if x not in taken)


def file_text(header: str, main: Function, preamble: Sequence[str], functions: Sequence[Function]) -> str:
    """The model from the top down, and then the helpers. `preamble` has the first lines of `main`."""
    taken = {function.name for function in functions}
    parts = ["\n".join(_Printer(main, taken).lines(preamble))]
    parts += ["\n".join(_Printer(function, taken).lines()) for function in reversed(functions)]
    used = {"load_weights"}
    for part in parts:
        used |= {node.id for node in ast.walk(ast.parse(part)) if isinstance(node, ast.Name)}
        parts += [text for name, text in HELPERS.items() if name in used and text not in parts]
    groups = ("\n".join(line for line in group if line.split()[-1] in used) for group in _IMPORTS)
    return "\n\n\n".join(["\n\n".join([header, *filter(None, groups)]), *parts]) + "\n"


class _Printer:
    """Prints one function. A name is free again once nothing reads its variable."""

    def __init__(self, function: Function, taken: Collection[str], outer: "_Printer | None" = None) -> None:
        self.function, self.taken = function, taken
        self.names: dict[str, str] = dict(outer.names) if outer else {}
        self.weights: str = outer.weights if outer else "weights" if function.name == "apply" else "w"
        self.indent: str = outer.indent + "    " if outer else ""

    def lines(self, preamble: Sequence[str] = ()) -> Iterator[str]:
        function, inner = self.function, self.indent + "    "
        self.names |= {name: hint_of(name) for name in function.keywords}
        parameters = [self.weights] if function.takes_weights else []
        for name in function.parameters:
            default = f"={self.text(function.defaults[name])}" if name in function.defaults else ""
            parameters.append(
                (self.names.get(name) or self.named(name, hint_of(name) or self.letter())) + default
            )
        yield from _wrapped("def ", f"{self.text(function.name)}({', '.join(parameters)})", ":", self.indent)
        yield from (inner + line if line else "" for line in preamble)
        last_read = {name: i for i, statement in enumerate(function.body) for name in statement.reads}
        last_read |= dict.fromkeys((*variables_in(function.result), *function.captures), len(function.body))
        lines: list[str] = []
        for i, statement in enumerate(function.body):
            for local in statement.functions:
                self.named(local.name, hint_of(local.name))
                yield from _looped(lines, inner)
                yield from [""] * bool(lines or (preamble and not i))
                yield from (*_Printer(local, self.taken, self).lines(), "")
                lines = []
            code = self.text(statement.code)
            read = {name: self.names[name] for name in statement.reads}
            self.names = {name: text for name, text in self.names.items() if last_read.get(name, -1) > i}
            targets = variables_in(statement.targets)
            names = {
                x: self.named(x, self.hint(statement, x, read)) if x in last_read else "_" for x in targets
            }
            lines.append(f"{_filled(statement.targets, names)} = {code}")
        result = self.text(function.result)
        if lines and lines[-1].startswith(result + " = ") and not function.body[-1].functions:
            result = (
                lines.pop().removeprefix(result + " = ")
                if not _NUMBERED_CALL.fullmatch(lines[-1])
                else result
            )
        yield from _looped(lines, inner)
        yield from _wrapped("return ", result, "", inner)

    def named(self, variable: str, hint: str) -> str:
        self.names[variable] = unused_name(hint, {*self.taken, *self.names.values()})
        return self.names[variable]

    def letter(self) -> str:
        return next((name for name in "xyz" if name not in self.names.values()), "x")

    def hint(self, statement: Statement, target: str, read: dict[str, str]) -> str:
        """Its module, if it has weights; else the tensor that it carries on; else what it does."""
        is_one_of_several = len(variables_in(statement.targets)) > 1
        if (
            statement.functions
            or statement.is_inlined
            or MARK.fullmatch(statement.code)
            or (is_one_of_several and hint_of(target))
        ):
            return hint_of(target) or self.letter()
        module = next(filter(None, map(identifier, reversed(statement.module))), "")
        module = "" if module in self.taken or module in RESERVED else module
        if "x" not in self.names.values() and (not statement.hint or target in self._flow_into_blocks):
            return "x"
        if not statement.hint or is_one_of_several:  # a call of a block
            return self.letter()
        if module and f"\0{WEIGHT}" in statement.code:
            return module
        operands = variables_in(re.sub("\0[^\0]*\0\\.shape", "", statement.code))
        tensors = [
            x for x in dict.fromkeys(operands) if hint_of(x) != "size" and x not in self.function.keywords
        ]
        ending = [read[x] for x in tensors if x in read and x not in self.names]
        if ending and (len(tensors) == 1 or (statement.hint == "total" and not module)):
            return ending[0]
        return self.letter() if statement.hint in RESERVED or statement.hint in self.taken else statement.hint

    @functools.cached_property
    def _flow_into_blocks(self) -> set[str]:
        return {x for statement in self.function.body if not statement.hint for x in statement.reads[:1]}

    def text(self, code: str) -> str:
        def spelled(found: re.Match[str]) -> str:
            kind, content = kind_of(found[0]), content_of(found[0])
            if kind == WEIGHT:
                return f"{self.weights}[{quoted(content)}]"
            if kind == MODULE:
                return f"under({self.weights}, {quoted(content)})" if content else self.weights
            return self.names[found[0]] if kind == VARIABLE else content.partition("=")[2]

        return MARK.sub(spelled, re.sub(f", \\w+=\0{DEFAULT}[^\0]*\0", "", code))


def _filled(targets: str, names: dict[str, str]) -> str:
    text = MARK.sub(lambda found: names[found[0]], targets).replace("()", "_")
    return f"({text})" if text.endswith(",") else text


def _looped(lines: list[str], indent: str) -> Iterator[str]:
    """Assignments. Calls that differ only in their module's number are one `for` loop."""

    def pattern(item: tuple[int, str]) -> object:
        found = _NUMBERED_CALL.fullmatch(item[1])
        return (found[1], found[2], found[4], int(found[3]) - item[0]) if found else item

    for _, group in itertools.groupby(enumerate(lines), pattern):
        line, *others = (line for _, line in group)
        if others and (found := _NUMBERED_CALL.fullmatch(line)):
            start = int(found[3])
            yield f"{indent}for i in range({f'{start}, ' * bool(start)}{start + 1 + len(others)}):"
            line = f'{found[1]}f"{found[2]}{{i}}"{found[4]}'
        targets, _, code = line.partition(" = ")
        yield from _wrapped(targets + " = ", code, "", indent + "    " * bool(others))


def _wrapped(head: str, code: str, tail: str, indent: str) -> list[str]:
    """An expression between two texts. If it is too long, it opens at its last pair of brackets."""
    if len(line := indent + head + code + tail) <= _WIDTH:
        return [line]
    items, depth, start, opening = list[str](), 0, 0, 0
    for token in re.finditer(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[][(),]""", code):
        if token[0] == "," and not depth:  # a bare tuple
            return _wrapped(head, f"({code})", tail, indent)
        depth += (token[0] in "([") - (token[0] in ")]")
        if token[0] in "([" and depth == 1:
            items, start, opening = [], token.end(), token.end()
        elif (token[0] == "," and depth == 1) or (token[0] in ")]" and not depth):
            items.append(code[start : token.start()].strip())
            start = token.end()
    if not any(items) or start != len(code):
        return [line]
    inner = indent + "    "
    middle = [inner + code[opening:-1]]
    if len(middle[0]) > _WIDTH:
        comma = "," * ("," in code[opening:] and (len(items) > 1))
        middle = [x for item in filter(None, items) for x in _wrapped("", item, comma, inner)]
    return [indent + head + code[:opening], *middle, indent + code[-1] + tail]
