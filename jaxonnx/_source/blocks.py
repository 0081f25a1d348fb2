"""Tidying statements, and making one function of each block that repeats."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxonnx._source.code import (
    DEFAULT,
    LITERAL,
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
    mark,
    variable,
    variables_in,
)
from jaxonnx._source.printing import RESERVED, unused_name

_SHORTEST_BLOCK, _LONGEST_BLOCK = 3, 400  # statements. The second only limits the search without modules
_LONG_FUNCTION = 30  # statements, from which on it is searched for repeats that are no modules
_COST_OF_FUNCTION, _COST_OF_TENSOR = 6, 1.5  # in lines: for the definition, and for each argument of a call
_CANDIDATES = 200


def tidied(function: Function) -> None:
    """Drop what nothing reads, put sizes that are read once where they are read, and fill in modules."""
    needed, kept = Counter(variables_in(function.result)), []
    for statement in reversed(function.body):
        if any(needed[name] for name in variables_in(statement.targets)):
            for inner in statement.functions:
                tidied(inner)
            needed.update(statement.reads)
            kept.append(statement)
    inlined: dict[str, str] = {}

    def substituted(code: str) -> str:
        return MARK.sub(lambda m: _in_place(inlined[m[0]], m) if m[0] in inlined else m[0], code)

    function.body = []
    for statement in (s.rewritten(substituted) for s in reversed(kept)):
        if statement.is_inlined and needed[statement.targets] == 1 and statement.code.count("\0") < 16:
            inlined[statement.targets] = statement.code
        else:
            function.body.append(statement)
    function.result = substituted(function.result)
    # A node that an optimiser added has no module, and joins the one around it.
    modules = [statement.module for statement in function.body]
    before, after = _latest(modules), _latest(modules[::-1])[::-1]
    function.body = [replace(s, module=_common(ends)) for s, *ends in zip(function.body, before, after)]


def _latest(modules: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """For each statement its own module, or else the last one before it."""
    found = modules[:1]
    for module in modules[1:]:
        found.append(module or found[-1])
    return found


def _in_place(code: str, place: re.Match[str]) -> str:
    """The code, in brackets if its neighbours could bind more tightly."""
    outline = MARK.sub("x", code)
    while (flat := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", outline)) != outline:
        outline = flat
    before, after = place.string[: place.start()], place.string[place.end() :]
    starts, ends = before.endswith(("(", "[", ", ")) or not before, after[:1] in ("", ",", ")", "]")
    is_product = re.fullmatch(r"[\w.]+( \* [\w.]+)*", outline)
    return (
        code
        if re.fullmatch(r"[\w.]+", outline) or (starts and (ends or (is_product and after[0] == " ")))
        else f"({code})"
    )


def _common(paths: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(parts[0] for parts in itertools.takewhile(lambda parts: len({*parts}) == 1, zip(*paths)))


class _Span(NamedTuple):
    owner: Function
    start: int
    stop: int

    @property
    def statements(self) -> list[Statement]:
        return self.owner.body[self.start : self.stop]

    @property
    def module(self) -> tuple[str, ...]:
        return _common([statement.module for statement in self.statements])

    @property
    def made(self) -> list[str]:
        return [name for statement in self.statements for name in variables_in(statement.targets)]

    @property
    def inputs(self) -> list[str]:
        made = set(self.made)
        return list(dict.fromkeys(x for s in self.statements for x in s.reads if x not in made))

    @property
    def results(self) -> set[int]:
        """The positions in `made` of what later statements read."""
        later = set(replace(self.owner, body=self.owner.body[self.stop :]).reads)
        return {i for i, name in enumerate(self.made) if name in later}

    @property
    def holes(self) -> list[str]:
        """Its weights and literals."""
        return [x for s in self.statements for x in MARK.findall(s.code) if kind_of(x) != VARIABLE]

    @property
    def outline(self) -> str:
        """What is the same in all blocks that one function can stand for."""
        return _outline("\n".join(f"{s.targets} = {s.code}" for s in self.statements))


def _outline(code: str) -> str:
    numbers: dict[str, int] = {}

    def general(found: re.Match[str]) -> str:
        kind = kind_of(found[0]).replace(DEFAULT, LITERAL)
        return f"<{numbers.setdefault(found[0], len(numbers)) if kind == VARIABLE else kind}>"

    return MARK.sub(general, code)


def shared_blocks(main: Function) -> list[Function]:
    """Replace the repeats in `main` by calls, and give the functions that those call."""
    functions: list[Function] = []
    while True:
        owners = [inner for function in (main, *functions) for inner in function.with_local_functions()]
        spans = _repeated_module(owners) or next(filter(None, map(_repeated_run, owners)), None)
        if not spans:
            return functions
        taken = {function.name for function in functions}
        keywords = {hint_of(name) for function in (main, *functions) for name in function.keywords}
        name = _name(spans, taken | keywords)
        functions.append(_extracted(spans, name, taken | {name}))


def _repeated_module(owners: list[Function]) -> list[_Span] | None:
    """The shortest, so that an inner module is a function before the one that holds it."""
    alike: dict[int, set[_Span]] = defaultdict(set)
    for owner in owners:
        for depth in range(1, 1 + max((len(s.module) for s in owner.body), default=0)):
            start = 0
            for path, run in itertools.groupby(s.module[:depth] for s in owner.body):
                span = _Span(owner, start, start := start + len(list(run)))
                is_plain = any(s.hint for s in span.statements) or span.stop - span.start > _SHORTEST_BLOCK
                if len(path) == depth and is_plain and not any(s.functions for s in span.statements):
                    alike[span.stop - span.start].add(span)
    for length in sorted(n for n in alike if n >= _SHORTEST_BLOCK and len(alike[n]) > 1):
        groups = defaultdict(list)
        for span in sorted(alike[length], key=lambda span: (owners.index(span.owner), span.start)):
            groups[span.outline].append(span)
        if found := next((spans for spans in groups.values() if len(spans) > 1), None):
            return found
    return None


def _repeated_run(owner: Function) -> list[_Span] | None:
    """A repeat that saves many lines, recurs often, and that few tensors enter and leave."""
    if len(owner.body) < _LONG_FUNCTION:
        return None
    best, most = None, 0.0
    for bound, length, starts in sorted(_runs(owner.body), key=lambda run: -run[0])[:_CANDIDATES]:
        if bound <= most:
            break
        spans = [_Span(owner, start, start + length) for start in starts]
        spans = [span for span in spans if span.outline == spans[0].outline]
        crossing = len(spans[0].inputs) + len(set().union(*(span.results for span in spans)))
        crossing += (
            sum(len({*column}) > 1 for column in zip(*(s.holes for s in spans)) if not _is_weight(column[0]))
            // 2
        )
        cost = _COST_OF_FUNCTION + len(spans) * _COST_OF_TENSOR * max(crossing - 2, 0)
        if (merit := _merit(len(spans), length, cost)) > most:
            best, most = spans, merit
    return best


def _merit(count: int, length: int, cost: float = 0) -> float:
    """The lines saved. Six blocks are better than three of twice the length, which would save as many."""
    return ((count - 1) * (length - 1) - cost) * math.sqrt(count)


def _runs(body: list[Statement]) -> Iterator[tuple[float, int, list[int]]]:
    """The most merit, the length and the starts of runs that do the same and are joined alike."""
    made = {name: i for i, statement in enumerate(body) for name in variables_in(statement.targets)}
    outlines = [str(i) if s.functions else _outline(f"{s.targets} = {s.code}") for i, s in enumerate(body)]
    distances = [[i - made.get(name, -len(body)) for name in s.reads] for i, s in enumerate(body)]
    groups = [list(range(len(body)))]
    for length in range(1, _LONGEST_BLOCK + 1):
        longer = defaultdict(list)
        for number, starts in enumerate(groups):
            for start in (start for start in starts if start + length <= len(body)):
                last = start + length - 1
                longer[number, outlines[last], *(min(d, length) for d in distances[last])].append(start)
        groups = []
        for starts in longer.values():
            apart = starts[:1]
            for start in starts:
                apart += [start] if start >= apart[-1] + length else []
            if len(apart) > 1:
                groups.append(starts)
                if length >= _SHORTEST_BLOCK:
                    yield _merit(len(apart), length), length, apart


def _name(spans: list[_Span], taken: set[str]) -> str:
    """What the modules are called, if they agree but for their numbers."""
    paths = [[name.rstrip("0123456789_") for name in map(identifier, span.module) if name] for span in spans]
    shared = _common([path[::-1][:2] for path in paths])
    if not shared or len({span.module for span in spans}) < len(spans):
        return unused_name("block", taken)
    is_free = shared[0] not in taken and shared[0] not in RESERVED
    return unused_name(shared[0] if is_free else "_".join(reversed(shared)), taken)


def _is_weight(hole: str) -> bool:
    return kind_of(hole) in (WEIGHT, MODULE)


def _modules_of_weights(spans: list[_Span]) -> list[str]:
    """What the names of each span's weights begin with: its own module, if that leaves them all alike."""
    common = []
    for span in spans:
        paths = ((content_of(x).split("."), kind_of(x)) for x in span.holes if _is_weight(x))
        common.append(_common([path[:-1] if kind == WEIGHT else path for path, kind in paths]))
    own = [span.module for span in spans]
    rests = {
        path[len(module) :] if path[: len(module)] == module else None for path, module in zip(common, own)
    }
    return [
        ".".join(path) for path in (own if all(own) and len(rests) == 1 and None not in rests else common)
    ]


def _inside(hole: str, module: str) -> str:
    return mark(kind_of(hole), content_of(hole)[len(module) + 1 :]) if _is_weight(hole) else hole


def _extracted(spans: list[_Span], name: str, taken: set[str]) -> Function:
    """The function for these spans, each of which becomes a call. What they differ in is an argument."""
    first, holes = spans[0], [span.holes for span in spans]
    modules = _modules_of_weights(spans)
    results = sorted(set().union(*(span.results for span in spans)))
    parameters: dict[tuple[str, ...], str] = {}  # by what each call passes
    filled, takes_weights = [], False
    for column in zip(*holes):
        is_weight = _is_weight(column[0])
        inner = {_inside(hole, module) for hole, module in zip(column, modules)}
        if len(inner) == 1 and (all(modules) or not is_weight):
            filled.append(inner.pop())
            takes_weights |= is_weight
        else:
            hint = unused_name(
                hint_of(column[0]) or "value", {"x", *taken, *map(hint_of, parameters.values())}
            )
            filled.append(parameters.setdefault(column, variable(hint)))
    # Weights go by position and literals by keyword. An operator's default is the parameter's too.
    defaults = {column: x for column in parameters for x in column if kind_of(x) == DEFAULT}
    columns = sorted(parameters, key=lambda c: (not _is_weight(c[0]), c in defaults))
    inputs = [variable(hint_of(x) if i or hint_of(x) == "size" else "x") for i, x in enumerate(first.inputs)]
    names = dict(zip(first.inputs, inputs)) | {x: variable(hint_of(x)) for x in first.made}
    fillings, depth = iter(filled), len(first.module)

    def inner_code(code: str) -> str:
        return MARK.sub(lambda m: names[m[0]] if kind_of(m[0]) == VARIABLE else next(fillings), code)

    body = [
        replace(s, targets=inner_code(s.targets), code=inner_code(s.code), module=s.module[depth:])
        for s in first.statements
    ]
    function = Function(
        name,
        [*inputs, *(parameters[column] for column in columns)],
        body,
        ", ".join(names[first.made[i]] for i in results),
        {parameters[column]: x for column, x in defaults.items()},
        takes_weights,
        [parameters[column] for column in columns],
    )
    for i, span in sorted(enumerate(spans), key=lambda item: -item[1].start):
        arguments = [*([mark(MODULE, modules[i])] if takes_weights else []), *span.inputs]
        for column in columns:
            arguments.append(
                column[i] if _is_weight(column[i]) else f"{hint_of(parameters[column])}={column[i]}"
            )
        targets = ", ".join(span.made[k] for k in results)
        span.owner.body[span.start : span.stop] = [
            Statement(targets, f"{name}({', '.join(arguments)})", span.module)
        ]
    return function
