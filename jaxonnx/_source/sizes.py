"""Shape arithmetic as plain Python: `x.shape[0] * 2`, where the file has Shape, Gather and Mul."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxonnx._convert.graph import Node
from jaxonnx._source.code import literal
from jaxonnx._source.values import LONGEST_LIST, Item, Value, list_code, number, type_code

_OF_ANY_TYPE = {
    **{"Add": "{} + {}", "Sub": "{} - {}", "Mul": "{} * {}", "Neg": "-{}", "Abs": "abs({})"},
    **{"Equal": "{} == {}", "Less": "{} < {}", "Greater": "{} > {}"},
    **{"LessOrEqual": "{} <= {}", "GreaterOrEqual": "{} >= {}", "Where": "{1} if {0} else {2}"},
    **{"Not": "not {}", "And": "{} and {}", "Or": "{} or {}"},
}
_OF_INTEGERS = {"Div": "int({} / {})", "Mod": "{} % {}", "Max": "max({}, {})", "Min": "min({}, {})"}
_OF_FLOATS = {"Div": "{} / {}", "Floor": "np.floor({})", "Ceil": "np.ceil({})", "Sqrt": "np.sqrt({})"}
_ONE_SIZE = re.compile(r"\*(.*)\[(-?\d*):(-?\d*)\]")
_KEEP_THE_SIGN = ("Add", "Mul", "Div", "Mod", "Max", "Min")


class Sizes:
    """Integers are Python's. Floats are NumPy scalars, so that they round as the file's do.

    Args:
        assign: Adds a statement with this code, and gives its variable.
    """

    def __init__(self, assign: Callable[[str], str]) -> None:
        self._assign = assign
        self._not_negative: set[str] = set()

    def result(self, node: Node, inputs: Sequence[Any], dtype: np.dtype | None) -> Value | None:
        """The node's result as a number or a list, or None if it is neither."""
        op_type, given = node.builtin_type, [x for x in inputs if x is not None]
        if op_type in ("Shape", "Size"):
            return self._shape(node, given[0])
        if dtype is None or dtype not in (np.int64, np.int32, np.bool_, np.float32, np.float64):
            return None
        if op_type == "CastLike":
            op_type, given = "Cast", given[:1]
        if not given or any(x.form not in ("number", "list") for x in given):
            return None
        if op_type == "Cast" and given[0].dtype == dtype:
            return given[0]
        if node.is_elementwise:
            items, is_list = self._each(node, op_type, given, dtype), any(x.form == "list" for x in given)
        else:
            moved = self._moved(node, inputs)
            is_list = isinstance(moved, list)
            items = moved if is_list or moved is None else [moved]
        return None if items is None else Value("list" if is_list else "number", "", dtype, tuple(items))

    def _size(self, code: str, is_size: bool = True) -> str:
        name = self._assign(code)
        self._not_negative.update([name] if is_size else ())
        return name

    def _is_size(self, item: Item) -> bool:
        if isinstance(item, str):
            return item in self._not_negative or item.startswith("*")  # only shapes are starred
        return bool(item >= 0)

    def _shape(self, node: Node, x: Value) -> Value | None:
        int64, start, end = np.dtype(np.int64), node.attributes.get("start", 0), node.attributes.get("end")
        if x.form in ("number", "list"):
            length = (
                self._size(f"len({list_code(x.items)})") if _has_star(x.items) else np.int64(len(x.items))
            )
            if node.builtin_type == "Size":
                return Value("number", "", int64, (length,))
            return Value("list", "", int64, ((length,) if x.form == "list" else ())[start:end])
        if node.builtin_type == "Size":
            return Value("number", "", int64, (self._size(f"{x.code}.size"),))
        if x.rank and end is not None:
            return Value(
                "list", "", int64, tuple(self._size(f"{x.code}.shape[{i}]") for i in range(x.rank)[start:end])
            )
        return Value("list", "", int64, tuple(self._sliced((f"*{x.code}.shape",), start, end)))

    def _sliced(self, items: Sequence[Item], start: int, end: int | None) -> list[Item]:
        end = None if end is None or end >= 2**31 - 1 else end
        if not _has_star(items) or (start, end) == (0, None):
            return list(items[start:end])
        return [f"*{list_code(items)}[{start or ''}:{'' if end is None else end}]"]

    def _item(self, items: Sequence[Item], index: int) -> Item:
        passed = items[: index + 1] if index >= 0 else items[index:]
        if -len(items) <= index < len(items) and not _has_star(passed):
            return items[index]
        return self._size(f"{list_code(items)}[{index}]", all(map(self._is_size, items)))

    def _moved(self, node: Node, inputs: Sequence[Any]) -> list[Item] | Item | None:
        """A list, or one item for a number."""
        op_type, (x, *rest) = node.builtin_type, inputs
        if op_type == "Concat":
            return [item for part in inputs for item in part.items]
        if any(other is not None and other.constant is None for other in rest):
            return None
        settings: list[Any] = [other and other.constant.tolist() for other in rest] + [None] * 4
        if op_type == "Gather" and x.form == "list":
            index = settings[0]
            return (
                [self._item(x.items, i) for i in index]
                if isinstance(index, list)
                else self._item(x.items, index)
            )
        if op_type == "Slice" and x.form == "list" and settings[3] in (None, [1]):
            items = self._sliced(x.items, *np.ravel(settings[:2]).tolist())
            return None if _has_star(items) and not all(map(self._is_size, x.items)) else items
        if op_type == "Unsqueeze" and x.form == "number" and np.size(settings[0]) == 1:
            return list(x.items)
        if op_type == "Reshape" and settings[0] in ([-1], [1]):
            return list(x.items)
        found = _ONE_SIZE.fullmatch(str(x.items[0])) if op_type == "Squeeze" and len(x.items) == 1 else None
        if found and int(found[2] or 0) + 1 == int(found[3] or 0):
            return self._size(f"{found[1]}[{found[2] or 0}]")
        is_one = len(x.items) == 1 and (not _has_star(x.items) or settings[0] is not None)
        if is_one and (op_type == "Squeeze" or (op_type == "Reshape" and settings[0] == [])):
            return self._item(x.items, 0)
        is_whole_product = op_type == "ReduceProd" and not node.attributes.get("noop_with_empty_axes")
        if is_whole_product and x.form == "list" and x.dtype.kind == "i":
            product = self._size(f"math.prod({list_code(x.items)})", all(map(self._is_size, x.items)))
            return [product] if node.attributes.get("keepdims", 1) else product
        return None

    def _each(self, node: Node, op_type: str, given: list[Value], dtype: np.dtype) -> list[Item] | None:
        lengths = {len(x.items) for x in given} - {1}
        if (
            len(lengths) > 1
            or max(lengths, default=1) > LONGEST_LIST
            or any(_has_star(x.items) for x in given)
        ):
            return None
        is_float = given[0].dtype is not None and given[0].dtype.kind == "f"
        form = (_OF_ANY_TYPE | (_OF_FLOATS if is_float else _OF_INTEGERS)).get(op_type, "")
        if op_type == "Cast":
            form = {"i": "int({})", "b": "bool({})"}.get(dtype.kind, type_code(dtype) + "({})")
        if form.count("{") != len(given) or node.attributes.get("fmod"):
            return None
        results = []
        for i in range(max(lengths, default=1)):
            operands = [x.items[i % len(x.items)] for x in given]
            fixed = [None if isinstance(item, str) else item for item in operands]
            are_sizes = not is_float and all(map(self._is_size, operands))
            if op_type == "Where" and fixed[0] is not None:
                results.append(operands[1 if fixed[0] else 2])
            elif op_type == "Equal" and None not in fixed:
                results.append(fixed[0] == fixed[1])
            elif op_type == "Equal" and -1 in fixed and any(map(self._is_size, operands)):
                results.append(np.False_)  # as in PyTorch's `expand`
            elif (
                op_type == "Cast" and given[0].dtype is not None and given[0].dtype.kind == dtype.kind == "i"
            ):
                results.append(operands[0])
            else:
                code = "{} // {}" if op_type == "Div" and are_sizes else form
                results.append(
                    self._size(code.format(*map(_operand, operands)), are_sizes and op_type in _KEEP_THE_SIGN)
                )
        return results


def _has_star(items: Sequence[Item]) -> bool:
    return any(isinstance(item, str) and item.startswith("*") for item in items)


def _operand(item: Item) -> str:
    if isinstance(item, str):
        return item
    text = number(item)
    if item.dtype.kind == "f":
        text = f"{type_code(item.dtype)}({text})"
    elif " " in text:
        text = f"({text})"
    return literal(text, "size")
