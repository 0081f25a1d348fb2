"""What a function closes over, and the same function with some of those values replaced."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

LIBRARIES = ("jax", "jaxonnx", "flax", "equinox", "keras", "jaxtyping", "optax", "numpy")
_JITTED: Any = type(jax.jit(abs))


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


def replaced(value: Any, change: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """A function with `change(x)` for each x that it holds, also through other functions.

    `done` collects the results by the id of the original. What does not change stays the same object.
    """
    if id(value) in done:
        return done[id(value)]
    inner = functools.partial(replaced, change=change, done=done)
    done[id(value)] = result = value
    if isinstance(value, types.MethodType):
        if (owner := inner(value.__self__)) is not value.__self__:
            result = types.MethodType(value.__func__, owner)
    elif type(value) is functools.partial:
        if any(inner(x) is not x for x in (value.func, *value.args, *value.keywords.values())):
            keywords = {name: inner(x) for name, x in value.keywords.items()}
            result = functools.partial(inner(value.func), *map(inner, value.args), **keywords)
    elif isinstance(value, types.FunctionType):
        if any(inner(x) is not x for x in variables_of(value).values()):
            result = _with_variables(value, inner)
    elif type(value) is _JITTED:
        if (function := inner(value.__wrapped__)) is not value.__wrapped__:
            result = function  # without its `jit`, which changes no result
    else:
        result = change(value)
    done[id(value)] = result
    return result


def _with_variables(function: types.FunctionType, new: Callable[[Any], Any]) -> types.FunctionType:
    cells = {name: new(x) for name, x in _cells(function).items() if new(x) is not x}
    names = {name: new(x) for name, x in _globals(function).items() if new(x) is not x}
    pairs = zip(function.__code__.co_freevars, function.__closure__ or ())
    closure = tuple(types.CellType(cells[name]) if name in cells else cell for name, cell in pairs)
    scope = function.__globals__ | names if names else function.__globals__
    defaults = tuple(map(new, function.__defaults__ or ()))
    result = types.FunctionType(function.__code__, scope, function.__name__, defaults, closure)
    result.__kwdefaults__ = {name: new(x) for name, x in (function.__kwdefaults__ or {}).items()}
    if hasattr(function, "__wrapped__"):
        vars(result)["__wrapped__"] = new(function.__wrapped__)
    return result


def on_copies(function: Any, copies: dict[int, Any]) -> Any:
    """`function` with a copy for each Flax module, by the module's id in `copies`.

    Flax lets a trace change only the modules made within it, and a recurrent layer counts its calls.
    """

    def copied(value: Any) -> Any:
        if not is_a(value, "flax.nnx", "Module"):
            return value
        nnx = sys.modules["flax.nnx"]
        return nnx.merge(*nnx.split(value), copy=True)

    return replaced(function, copied, copies)
