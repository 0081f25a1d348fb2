"""The file's inputs and outputs: their types, free axes and names."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxonnx._core import (
    InvalidError,
    canonical,
    describe,
    is_float,
    is_integer,
    is_symbolic,
    listing,
    require,
)
from jaxonnx._export.graph import part_type
from jaxonnx._export.sizes import constraints_of

_EXPECTED = "an array, a jax.ShapeDtypeStruct, or a shape such as ('batch', 3)"


def _is_shape(x: Any) -> bool:
    sizes = (int, np.integer, str, type(None))
    return type(x) in (tuple, list) and all(isinstance(n, sizes) or jax.export.is_symbolic_dim(n) for n in x)


def input_types(inputs: tuple[Any, ...]) -> Any:
    """The same pytrees, of `ShapeDtypeStruct`s whose named axes are symbolic sizes. int64 is not narrowed."""
    leaves, structure = jax.tree.flatten(dict(enumerate(inputs)), is_leaf=_is_shape)
    given = list(map(_shape_and_type, leaves))
    scopes = [size.scope for shape, _ in given for size in shape if is_symbolic(size)]
    scope = scopes[0] if scopes else jax.export.SymbolicScope()
    types = [jax.ShapeDtypeStruct([_size(n, shape, scope) for n in shape], dtype) for shape, dtype in given]
    return tuple(jax.tree.unflatten(structure, types).values())


def constrained(types: Any, constraints: Sequence[str]) -> Any:
    """The same types, whose symbolic sizes have these constraints too."""
    scopes = [size.scope for type_ in jax.tree.leaves(types) for size in type_.shape if is_symbolic(size)]
    scope = jax.export.SymbolicScope([*constraints_of(scopes[0]), *constraints])
    return jax.tree.map(
        lambda t: jax.ShapeDtypeStruct([_size(str(n), t.shape, scope) for n in t.shape], t.dtype), types
    )


def narrowed(dtype: Any) -> Any:
    """The type in which JAX's current mode holds an input."""
    return canonical(dtype) if isinstance(dtype, np.dtype) else dtype


def _shape_and_type(x: Any) -> tuple[Sequence[Any], np.dtype]:
    if _is_shape(x):
        return x, np.dtype(np.float32)
    x = np.asarray(x, canonical(type(x))) if type(x) in (bool, int, float, complex) else x
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise InvalidError(f"found {describe(x)} among the inputs, expected {_EXPECTED}")
    is_real = is_float(x.dtype) or is_integer(x.dtype) or x.dtype == bool
    expected = "numbers, booleans or a Threefry key"
    require(is_real or part_type(x.dtype) is not None, f"an input of type {x.dtype}", expected)
    return x.shape, x.dtype if is_integer(x.dtype) else narrowed(x.dtype)


def _size(size: Any, shape: Sequence[Any], scope: Any) -> Any:
    found = f"the size {size!r} in the shape {tuple(shape)}"
    expected = "a number that is not negative, or a name such as 'batch' for a free axis"
    if not isinstance(size, str):
        require(is_symbolic(size) or (size is not None and size >= 0), found, expected)
        return size if is_symbolic(size) else int(size)
    try:
        (parsed,) = jax.export.symbolic_shape(size, scope=scope)
    except (ValueError, TypeError) as error:
        raise InvalidError(f"found {found}, expected {expected}") from error
    return _size(parsed, shape, scope)


def input_names_for(function: Callable[..., Any], types: tuple[Any, ...], given: Any) -> list[str]:
    """By default the function's own parameters, or the keys of a dict."""
    try:
        parameters = inspect.signature(function).parameters.values()
        own = list(
            getattr(function, "input_names", [p.name for p in parameters if p.kind < p.VAR_POSITIONAL])
        )
    except (TypeError, ValueError):  # it has no signature
        own = []
    stems = own + ["input" if len(types) == 1 else f"input_{i}" for i in range(len(own), len(types))]
    return _chosen(
        given, [pair for stem, tree in zip(stems, types) for pair in _by_path(stem, tree)], "input", []
    )


def output_names_for(function: Callable[..., Any], results: Any, given: Any, inputs: list[str]) -> list[str]:
    own = (
        [] if isinstance(results, dict) else [(name, name) for name in getattr(function, "output_names", ())]
    )
    return _chosen(given, own or _by_path("output", results), "output", inputs)


def _by_path(stem: str, tree: Any) -> list[tuple[str, str]]:
    """For each leaf a short name, and a long one in case that is taken."""
    names = []
    for path, _ in jax.tree.leaves_with_path(tree):
        keys = jax.tree_util.keystr(path, simple=True, separator="_")
        long = f"{stem}_{keys}" if path else stem
        names.append((long if not keys or keys[0].isdigit() else keys, long))
    return names


def _chosen(given: Any, defaults: list[tuple[str, str]], kind: str, taken: list[str]) -> list[str]:
    if given is None:
        shorts, names = [short for short, _ in defaults] + taken, list(taken)
        for short, long in defaults:
            name = short if shorts.count(short) == 1 else long
            while name in names:
                name += "_"
            names.append(name)
        return names[len(taken) :]
    names = list(given) if isinstance(given, list | tuple) else [given]
    found = f"{kind}_names={given!r}"
    require(all(isinstance(name, str) and name for name in names), found, "names that are not empty")
    require(len(names) == len(defaults), found, f"{len(defaults)}, for {listing([n for _, n in defaults])}")
    require(
        len({*names, *taken}) == len(names) + len(taken), found, "a name of its own for each input and output"
    )
    return names
