"""If, Loop and Scan as local functions for `lax`, and sequences as Python lists."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._source.code import Function, Statement, as_tuple, variable
from jaxonnx._source.values import Refusal, Value, constant_value

if TYPE_CHECKING:
    from jaxonnx._source.translating import Translator

_UNBOUNDED = 2**31 - 1  # exporters write a `while` as a trip count of this or more


def _local(
    writer: "Translator", name: str, graph: Graph, inputs: Sequence[Value], step: tuple[str, ...] = ()
) -> tuple[Function, list[Value]]:
    """A function with the graph's statements, and the graph's outputs. The caller gives it its ends."""
    outer = writer.body, writer.module, writer.steps
    writer.body, writer.steps = [], (*writer.steps, *step)
    writer.values.update(zip(graph.inputs, inputs))
    writer.translate(graph)
    function = Function(variable(name), [], writer.body, "")
    writer.body, writer.module, writer.steps = outer
    return function, [writer.values[name] for name in graph.outputs]


def _carried(like: Sequence[Value], hint: str) -> list[Value]:
    """New variables for values that cross the border of a traced function."""
    return [
        replace(x, code=variable(hint))
        if x.form == "sequence"
        else Value("data", variable(hint), x.dtype, is_wide=x.is_64_bit_integer)
        for x in like
    ]


def _codes(values: Sequence[Value]) -> str:
    return as_tuple([x.code for x in values])


def _if(writer: "Translator", node: Node, inputs: list[Value]) -> Sequence[Value]:
    (condition,), graphs = inputs, [node.subgraphs["then_branch"], node.subgraphs["else_branch"]]
    if condition.constant is not None:
        writer.translate(taken := graphs[0] if condition.constant.item() else graphs[1])
        return [writer.values[name] for name in taken.outputs]
    branches = [_local(writer, name, graph, ()) for name, graph in zip(("if_true", "if_false"), graphs)]
    results, spellings = [], []
    for a, b in zip(branches[0][1], branches[1][1]):
        (result,) = _carried([a], "chosen")
        is_wide = a.is_wide or b.is_wide
        if {condition.form, a.form, b.form}.isdisjoint(("data", "sequence")) and not is_wide:
            is_known = condition.is_known and a.is_known and b.is_known
            result = replace(result, form="array" if is_known else "setting")
        results.append(replace(result, is_wide=is_wide))
        spellings.append(
            writer.as_wide if is_wide else writer.as_data if result.form == "data" else writer.typed
        )
    for function, outputs in branches:
        function.result = ", ".join(spell(y) for spell, y in zip(spellings, outputs))
    functions = tuple(function for function, _ in branches)
    first, second = (function.name for function in functions)
    if condition.form == "data":
        code = f"lax.cond({condition.code}.reshape(()), {first}, {second})"
    elif len(condition.items) == 1:
        code = f"{first}() if {condition.items[0]} else {second}()"
    else:
        code = f"branch({writer.typed(condition)}, {first}, {second})"
    targets = ", ".join(y.code for y in results)
    writer.body.append(Statement(targets, code, writer.module, "chosen", functions=functions))
    return results


def _is_true(x: Value | None) -> bool:
    return x is None or (x.constant is not None and bool(x.constant.all()))


def _loop(writer: "Translator", node: Node, inputs: list[Any]) -> Sequence[Value]:
    padded: list[Any] = [*inputs, None, None]
    (count, going), first, body = padded[:2], inputs[2:], node.subgraphs["body"]
    if count and count.constant is not None and count.constant.item() >= _UNBOUNDED:
        count = None
    index, state, int64 = variable("index"), _carried(first, "state"), np.dtype(np.int64)
    # Shapes that change, or follow from the counter, need a loop in Python.
    changes_shape = not writer.changing.isdisjoint(node.outputs) or any(x.form == "sequence" for x in first)
    is_unrolled = changes_shape or body.inputs[0] in _deciding(body)
    counter = Value("number", "", int64, (index,)) if is_unrolled else Value("data", index, int64)
    true = constant_value(np.array(True))
    step, (again, *outputs) = _local(writer, "step", body, [counter, true, *state], (index,))
    new, rows = outputs[: len(state)], outputs[len(state) :]
    last, stacks = _carried(first, "state"), _carried(rows, "rows")
    start, next_state = (as_tuple([*map(writer.as_wide, values)]) for values in (first, new))
    again = true if count and going is None else again  # without a first condition, the body's is ignored
    trips, needs_count = _trip_count(writer, count), bool(rows) or is_unrolled
    has_count = count and (count.is_known or (needs_count and count.form == "setting"))
    if has_count and _is_true(going) and _is_true(again):
        trips = trips if count.form == "number" else f"np.asarray({trips}).item()"
        step.result = f"{next_state}, {as_tuple([*map(writer.as_wide, rows)])}"
        scan, indices = ("unrolled", "range") if is_unrolled else ("lax.scan", "jnp.arange")
        code = f"{scan}({step.name}, {start}, {indices}({trips}))"
        targets = f"{_codes(last)}, {_codes(stacks)}"
    elif needs_count:
        raise Refusal("has a shape that depends on values")
    else:
        step.result = f"{next_state}, {writer.typed(again)}"
        limit = writer.plan.program.max_loop_iterations
        code = (
            f"while_loop({step.name}, {start}, {writer.typed(going or true)}, count={trips}, limit={limit})"
        )
        targets = _codes(last)
    _add_loop(writer, step, state, index, Statement(targets, code))
    return [*last, *stacks]


def _trip_count(writer: "Translator", count: Value | None) -> str:
    if count is None:
        return "None"
    if count.form == "number":
        return writer.plain(count, "count")
    return writer.as_data(count) if count.is_wide else writer.typed(count)


def _deciding(body: Graph) -> set[str]:
    """The values from which a static input in the body is computed."""
    statics = (name for node in body.all_nodes for name in node.inputs_for(node.operator.static))
    return body.upstream(statics, lambda node: True)


def _add_loop(writer: "Translator", step: Function, state: list[Value], item: str, call: Statement) -> None:
    step.parameters = [carry := variable("carry"), item]
    step.body.insert(0, Statement(_codes(state), carry, hint="state"))
    writer.body.append(replace(call, module=writer.module, hint="state", functions=(step,)))


def _scan(writer: "Translator", node: Node, inputs: list[Value]) -> Sequence[Value]:
    if node.operator.since < 9:
        raise Refusal("is an old revision that no public function gives")
    count, options = len(inputs) - node.attributes["num_scan_inputs"], node.attributes
    state, items = _carried(inputs[:count], "state"), _carried(inputs[count:], "item")
    index = variable("index")
    step, outputs = _local(writer, "step", node.subgraphs["body"], [*state, *items], (index,))
    last, stacks = _carried(state, "state"), _carried(outputs[count:], "rows")

    def layout(side: str, i: int) -> list[int]:
        return [(options.get(f"scan_{side}_{what}") or [0] * (i + 1))[i] for what in ("axes", "directions")]

    xs = []
    for i, x in enumerate(inputs[count:]):
        (axis, is_reversed), code = layout("input", i), writer.as_wide(x)
        xs.append((f"jnp.moveaxis({code}, {axis}, 0)" if axis else code) + "[::-1]" * is_reversed)
    step.result = ", ".join(as_tuple([*map(writer.as_wide, ys)]) for ys in (outputs[:count], outputs[count:]))
    row, scanned = _codes(items), as_tuple(xs)
    if index in step.reads:
        row, scanned = f"{index}, {row}", f"(jnp.arange(len({xs[0]})), {scanned})"
    step.body.insert(0, Statement(row, item := variable("items"), hint="item"))
    if not writer.changing.isdisjoint(node.outputs):
        raise Refusal("changes the shape of its state")
    code = f"lax.scan({step.name}, {as_tuple([*map(writer.as_wide, inputs[:count])])}, {scanned})"
    _add_loop(writer, step, state, item, Statement(f"{_codes(last)}, {_codes(stacks)}", code))
    for i, y in enumerate(stacks):
        axis, is_reversed = layout("output", i)
        code = y.code + "[::-1]" * is_reversed
        code = f"jnp.moveaxis({code}, 0, {axis})" if axis else code
        stacks[i] = y if code == y.code else replace(y, code=writer.assign(code, "rows"))
    return [*last, *stacks]


def _position(writer: "Translator", x: Value) -> str:
    if x.form != "number":
        raise Refusal("has a position that depends on values")
    return writer.plain(x, "position")


def _sequence(writer: "Translator", node: Node, inputs: list[Any]) -> Sequence[Value]:
    op_type, axis, form = node.builtin_type, node.attributes.get("axis", 0), "sequence"
    x, dtype = (inputs[0].code, inputs[0].dtype) if inputs else ("", None)
    if any(item and item.is_wide for item in inputs):
        raise Refusal("holds integers that may need 64 bits")
    if op_type in ("SequenceEmpty", "SequenceConstruct"):
        code = f"[{', '.join(map(writer.as_data, inputs))}]"
    elif op_type == "SequenceInsert":
        item, dtype = writer.as_data(inputs[1]), inputs[1].dtype
        at = _position(writer, inputs[2]) if any(inputs[2:]) else None
        code = f"[*{x}, {item}]" if at is None else f"[*{x}[:{at}], {item}, *{x}[{at}:]]"
    elif op_type == "SequenceAt":
        code, form = f"{x}[{_position(writer, inputs[1])}]", "data"
    elif op_type == "ConcatFromSequence":
        join = "stack" if node.attributes.get("new_axis") else "concatenate"
        code, form = f"jnp.{join}({x}, {axis})", "data"
    elif op_type == "SequenceLength":
        return [Value("number", "", np.dtype(np.int64), (writer.assign(f"len({x})", "size", True),))]
    else:  # SplitToSequence
        x, split = writer.as_data(inputs[0]), inputs[1] if len(inputs) > 1 else None
        if split is None and not node.attributes.get("keepdims", 1):
            code = f"list(jnp.unstack({x}, axis={axis}))"
        elif split is None or split.form == "number":
            size = "1" if split is None else writer.plain(split, "size")
            code = f"jnp.split({x}, list(range({size}, {x}.shape[{axis}], {size})), {axis})"
        elif split.form == "list":
            code = f"list(ops.split({x}, {writer.plain(split, 'sizes')}, axis={axis}))"
        else:
            raise Refusal("has a shape that depends on values")
    name = writer.assign(code, "item" if form == "data" else "items")
    return [Value("data" if form == "data" else "sequence", name, dtype)]


TRANSLATORS: dict[str, Callable[["Translator", Node, list[Any]], Sequence[Value]]] = {
    **{"If": _if, "Loop": _loop, "Scan": _scan},
    **dict.fromkeys(("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceAt"), _sequence),
    **dict.fromkeys(("SequenceLength", "ConcatFromSequence", "SplitToSequence"), _sequence),
}
