"""What a function closes over, and the same function on copies of its Flax modules."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

LIBRARIES = ("jax", "jaxonnx", "flax", "equinox", "jaxtyping", "optax", "numpy")


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class of a framework that need not be installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


def _cells(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _globals(function: types.FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    is_library = str(scope.get("__name__")).partition(".")[0] in LIBRARIES
    return {} if is_library else {name: scope[name] for name in _names(function.__code__) if name in scope}


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    """What a function reads from outside, by name."""
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1]))
    return _globals(function) | _cells(function) | defaults | (function.__kwdefaults__ or {})


def on_copies(value: Any, copies: dict[int, Any]) -> Any:
    """`value` with a copy for each Flax module, by the module's id in `copies`.

    Flax lets a trace change only the modules made within it, and a recurrent layer counts its calls.
    """
    if id(value) in copies:
        return copies[id(value)]
    copied = functools.partial(on_copies, copies=copies)
    copies[id(value)] = result = value
    if is_a(value, "flax.nnx", "Module"):
        nnx = sys.modules["flax.nnx"]
        result = nnx.merge(*nnx.split(value), copy=True)
    elif isinstance(value, types.MethodType):
        result = types.MethodType(value.__func__, copied(value.__self__))
    elif type(value) is functools.partial:
        keywords = {name: copied(x) for name, x in value.keywords.items()}
        result = functools.partial(copied(value.func), *map(copied, value.args), **keywords)
    elif isinstance(value, types.FunctionType):
        cells, names = (
            {n: copied(x) for n, x in group.items() if copied(x) is not x}
            for group in (_cells(value), _globals(value))
        )
        if cells or names:
            pairs = zip(value.__code__.co_freevars, value.__closure__ or ())
            closure = tuple(types.CellType(cells[name]) if name in cells else cell for name, cell in pairs)
            scope = value.__globals__ | names if names else value.__globals__
            result = types.FunctionType(value.__code__, scope, value.__name__, value.__defaults__, closure)
            result.__kwdefaults__ = value.__kwdefaults__
    copies[id(value)] = result
    return result
