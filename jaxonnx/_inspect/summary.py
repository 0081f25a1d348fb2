"""A table of a model's modules, with shapes that come from tracing alone."""

import html
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxonnx._convert.graph import Node, static_inputs
from jaxonnx._convert.passes import Mode
from jaxonnx._convert.program import Program, module_of
from jaxonnx._convert.run import checked_input, evaluate, plan_for
from jaxonnx._core import canonical, describe, printable
from jaxonnx._inspect.gradients import Tensors

_HEADINGS = ("module", "operators", "output", "parameters", "trains", "buffers")
_FIRST_NUMBER = 3  # the columns from here on are aligned to the right


class Row(NamedTuple):
    """A module, with those inside it.

    Attributes:
        operators: The types of the nodes that are the module's own.
        output: The type and shape of its last result; "?" if that depends on values.
        parameters, buffers: The elements that train, and those that do not. A shared weight counts once.
    """

    module: str
    depth: int
    operators: tuple[str, ...]
    output: str
    parameters: int
    buffers: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as text, and shows as a table in a notebook. `to_depth` shortens it."""

    rows: tuple[Row, ...]
    parameters: int
    buffers: int

    def to_depth(self, depth: int) -> "Summary":
        """Only the modules in the first `depth` levels."""
        return Summary(tuple(row for row in self.rows if row.depth < depth), self.parameters, self.buffers)

    def _cells(self) -> list[tuple[int, list[str]]]:
        """Each line's indentation and texts."""
        lines = []
        for row in (*self.rows, Row("total", 0, (), "", self.parameters, self.buffers)):
            operators = ", ".join(row.operators[:3]) + ", ..." * (len(row.operators) > 3)
            trains = "yes" if row.parameters else "no" if row.buffers else ""
            parameters, buffers = (f"{n:,}" if n else "" for n in (row.parameters, row.buffers))
            texts = (row.module, operators, row.output, parameters, trains, buffers)
            lines.append((row.depth, [printable(text) for text in texts]))
        return lines

    def __repr__(self) -> str:
        lines = [list(_HEADINGS), *(["  " * depth + name, *rest] for depth, (name, *rest) in self._cells())]
        widths = [max(map(len, column)) for column in zip(*lines)]
        return "\n".join(
            "  ".join(
                text.ljust(width) if i < _FIRST_NUMBER else text.rjust(width)
                for i, (text, width) in enumerate(zip(line, widths))
            ).rstrip()
            for line in lines
        )

    def _repr_html_(self) -> str:
        def line(tag: str, depth: int, texts: Any) -> str:
            styles = [f"left; padding-left: {0.5 + depth}em", *["left"] * (_FIRST_NUMBER - 1), *["right"] * 3]
            cells = (
                f'<{tag} style="text-align: {s}">{html.escape(x)}</{tag}>' for s, x in zip(styles, texts)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "\n".join(line("td", depth, texts) for depth, texts in self._cells())
        # The classes keep a notebook from reading the dollar signs in a name as mathematics.
        head = f'<table class="tex2jax_ignore mathjax_ignore">\n<thead>{line("th", 0, _HEADINGS)}</thead>'
        return f"{head}\n<tbody>\n{body}\n</tbody>\n</table>"


def summary_of(program: Program, params: Tensors, buffers: Tensors, feeds: Tensors) -> Summary:
    graph, types = program.contents.graph, _result_types(program, params, buffers, feeds)
    data = set(program.input_names)
    for node in graph.nodes:
        data.update(() if data.isdisjoint(node.values_read) else node.outputs)
    ties = {tie.name: tie.source for tie in program.ties}
    nodes = [node for node in graph.nodes if node.name not in ties]
    has_modules = any(map(module_of, nodes))
    own: dict[str, list[Node]] = defaultdict(list)
    within: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        module = module_of(node) if has_modules else ""
        path = module.split(".") if module else []
        for length in range(1, len(path) + 1):
            within[".".join(path[:length])].append(node)
        # Outside any module, a node has its own row unless it only works on shapes.
        if not module and not (data.isdisjoint(node.outputs) and params.keys().isdisjoint(node.reads)):
            within[module := node.label].append(node)
        own[module].append(node)

    def count(weights: Tensors, names: Any) -> int:
        return sum(math.prod(weights[name].shape) for name in names if name in weights)

    rows: list[Row] = []
    for module, inside in _as_tree(within, own):
        results = [node for node in inside if not data.isdisjoint(node.outputs)] or inside
        read = {
            ties.get(x, x) for node in inside for name in node.reads for x in (name, graph.source_of(name))
        }
        shown = [node for node in own[module] if node in results]
        rows.append(
            Row(
                module,
                sum(module.startswith(row.module + ".") for row in rows),
                tuple(dict.fromkeys(node.operator.op_type for node in shown)),
                types.get(next(filter(None, results[-1].outputs)), "?"),
                count(params, read),
                count(buffers, read),
            )
        )
    return Summary(tuple(rows), count(params, params), count(buffers, buffers))


def _as_tree(within: Mapping[str, list[Node]], own: Mapping[str, list[Node]]) -> list[tuple[str, list[Node]]]:
    """Each module before its children. One that only wraps a single child, or is a list, is left out."""
    order = {module: i for i, module in enumerate(within)}

    def place(module: str) -> list[int]:
        path = module.split(".")
        return [order[x] for n in range(len(path)) if (x := ".".join(path[: n + 1])) in order]

    children = defaultdict(list)
    for module in within:
        parent, _, name = module.rpartition(".")
        children[parent].append(name)
    kept = (
        module
        for module, names in ((module, children[module]) for module in within)
        if own.get(module) or (len(names) > 1 and not all(map(str.isdecimal, names)))
    )
    return [(module, within[module]) for module in sorted(kept, key=place)]


def _result_types(program: Program, params: Tensors, buffers: Tensors, feeds: Tensors) -> dict[str, str]:
    """What each node gives, as far as that follows from the inputs' shapes."""
    contents, found = program.contents, dict[str, str]()
    given = dict(feeds)
    for name in program.input_names:
        declared = contents.input_types[name]
        is_fixed = declared.shape is not None and all(isinstance(n, int) for n in declared.shape)
        if (
            name not in given
            and is_fixed
            and declared.dtype not in (None, object)
            and not declared.containers
        ):
            given[name] = jax.ShapeDtypeStruct(declared.shape, canonical(declared.dtype))
    outputs = tuple(name for node in contents.graph.nodes for name in node.outputs if name)
    fed = dict.fromkeys(program.input_names)
    plan = plan_for(program.without_remat, params, buffers, fed, outputs, Mode()).in_type_of(params, buffers)

    deciding = static_inputs(plan.graph, plan.context.constants, {n: contents.input_types[n] for n in fed})[1]

    def trace(weights: Tensors, abstract: Tensors) -> None:
        values = {
            name: checked_input(name, x, contents.input_types[name], plan.mode.compute_type)
            for name, x in {**given, **abstract}.items()
        }
        # Some inputs decide shapes. The others are not computed with.
        hidden = {n: x for n, x in values.items() if _is_numbers(x) and n not in deciding}
        jax.eval_shape(lambda hidden: run(weights, values | hidden), hidden)

    def run(weights: Tensors, values: Tensors) -> None:
        scope = plan.scope(weights, values, jax.random.key(0))
        for node in plan.graph.nodes:
            if all(name in scope or name in plan.context.constants for name in node.reads):
                evaluate(node, scope)
        found.update((name, describe(scope[name])) for name in outputs if name in scope)

    with jax.enable_x64(jax.enable_x64.value or plan.mode.in_float64):
        abstract = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
        jax.eval_shape(trace, plan.weights(params, buffers), abstract)
    return found


def _is_numbers(x: Any) -> bool:
    return hasattr(x, "dtype") and x.dtype.kind not in "OSU"
