"""What the written code knows about each tensor, and how constants are spelled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx import defs

from jaxonnx._convert.graph import Node
from jaxonnx._core import element_type, is_float
from jaxonnx._source.code import quoted

Item = Any  # of a list: a NumPy scalar, code for a number, or "*" and code for several
LONGEST_LIST = 16  # a longer constant goes in a file


class Refusal(Exception):
    """Why a node cannot be written."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph.

    Attributes:
        form: "data" is a JAX array. A "setting" is too, but follows from inputs that decide a shape or a
            branch. The others are known while tracing: a Python "number" or "list", or a NumPy "array".
        dtype: Its type in the file, where that is known.
        items: The one item of a number, or those of a list.
        is_wide: It is a 64-bit integer that may not fit 32 bits, so the code holds it in 64.
        name: What the file calls a constant.
        rank: That of an input of the model; else 0.
    """

    form: Literal["data", "setting", "number", "list", "array", "sequence"]
    code: str = ""
    dtype: np.dtype | None = None
    items: tuple[Item, ...] = ()
    constant: np.ndarray | None = None
    is_wide: bool = False
    name: str = ""
    rank: int = 0

    @property
    def is_known(self) -> bool:
        return self.form in ("number", "list", "array")

    @property
    def is_64_bit_integer(self) -> bool:
        return self.dtype is not None and self.dtype in (np.int64, np.uint64)


def constant_value(array: np.ndarray) -> Value:
    is_wide = (
        array.dtype.kind in "iu" and array.itemsize == 8 and bool((abs(array.astype(float)) >= 2**30).any())
    )
    is_plain = array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1
    if is_plain and array.ndim <= 1 and array.size <= LONGEST_LIST:
        return Value("list" if array.ndim else "number", "", array.dtype, tuple(array.flat), array, is_wide)
    return Value("array", "", array.dtype, (), array, is_wide)


def number(x: Any, exactly: bool = False) -> str:
    """A NumPy or Python scalar. Unless `exactly`, a float has the fewest digits that its type needs."""
    if isinstance(x, bool | np.bool_):
        return str(bool(x))
    if isinstance(x, int | np.integer):
        return {2**63 - 1: "2**63 - 1", -(2**63): "-(2**63)"}.get(int(x), str(int(x)))
    if not np.isfinite(x):
        return "np.nan" if np.isnan(x) else "np.inf" if x > 0 else "-np.inf"
    short = float(str(x))
    is_same = not exactly and isinstance(x, np.floating) and abs(short) <= np.finfo(x.dtype).max.item()
    return repr(short if is_same and type(x)(short) == x else float(x))


def type_code(dtype: np.dtype) -> str:
    return (
        "bool" if dtype.kind == "b" else f"np.{dtype.name}" if dtype.isbuiltin == 1 else f"jnp.{dtype.name}"
    )


def list_code(items: Sequence[Item], spell: Callable[[Any], str] = number) -> str:
    codes = [item if isinstance(item, str) else spell(item) for item in items]
    return codes[0][1:] if len(codes) == 1 and codes[0][0] == "*" else f"[{', '.join(codes)}]"


def plain_code(value: Any, shortens: bool = False) -> str:
    """An attribute, or nested lists. Files hold float attributes in float32, so `shortens` loses nothing."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(plain_code(item, shortens) for item in value)}]"
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float) and shortens and abs(value) < 1e38 and float(np.float32(value)) == value:
        return number(np.float32(value))
    if not isinstance(value, int | float | np.generic | None):
        raise Refusal(f"has an attribute of the type {type(value).__name__}")
    return "None" if value is None else number(value)


def result_type(node: Node, position: int, inputs: Sequence[Value | None]) -> np.dtype | None:
    """The element type of a node's result, as its schema gives it. None if that does not tell."""
    op_type, attributes, types = (
        node.operator.op_type,
        node.attributes,
        [x.dtype if x else None for x in inputs],
    )
    if op_type in ("StopGradient", "WithGradientOf", "ClampGradient", "FirstExtremeGradient"):
        return types[0]
    if op_type == "ConstantOfShape":
        return getattr(attributes.get("value"), "dtype", np.dtype(np.float32))
    if code := attributes.get("to") or attributes.get("dtype"):
        return element_type(code)
    if not defs.has(op_type, node.operator.domain):
        return None
    schema = defs.get_schema(op_type, domain=node.operator.domain)
    output = schema.outputs[min(position, len(schema.outputs) - 1)]
    if len(output.types) == 1:
        only = {"tensor(int64)": np.int64, "tensor(bool)": np.bool_}.get(next(iter(output.types)))
        return np.dtype(only) if only else None
    same = (dtype for formal, dtype in zip(schema.inputs, types) if formal.type_str == output.type_str)
    return next((dtype for dtype in same if dtype is not None), None)


def holds_floats(value: Value) -> bool:
    """A tensor of unknown type counts as one."""
    return value.dtype is None or is_float(value.dtype)
