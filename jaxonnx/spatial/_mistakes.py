"""Checks that run before a function's `jit`, where it still shows what the caller passed and left out."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    OPERAND_ERRORS,
    ModelWarning,
    NotKnownError,
    as_data,
    canonical,
    is_float,
    is_integer,
    is_readable,
    known,
    require,
)

P = ParamSpec("P")
R = TypeVar("R")


class _Default(str):
    """A default that `is` can tell from the same word, passed by the caller."""


DEFAULT_MODE = cast(Literal["linear"], _Default("linear"))


def _checking(check: Callable[[dict[str, Any]], None]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator that shows `check` each call's arguments by name."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            check(dict(zip(names, args)) | kwargs)
            return function(*args, **kwargs)

        return checked

    return decorate


@_checking
def refusing_bad_spacing(given: dict[str, Any]) -> None:
    for name in ("spacing", "input_spacing"):
        if given.get(name) is not None and is_readable(given[name]):
            require_spacing(given[name], name)


def require_spacing(spacing: Any, name: str) -> None:
    sizes = known(spacing, name)
    fits = (is_float(sizes.dtype) or is_integer(sizes.dtype)) and (np.isfinite(sizes) & (sizes > 0)).all()
    require(fits, f"{name}={sizes.tolist()!r:.80}", "finite numbers above 0")


@_checking
def refusing_label_maps(given: dict[str, Any]) -> None:
    for name in ("a", "b"):
        x: Any = given.get(name)
        if hasattr(x, "dtype") and is_integer(x.dtype) and is_readable(x):
            largest = known(x, name).max(initial=0)
            expected = "0 or 1, in a channel for each label: jax.nn.one_hot(labels, count, axis=1)"
            require(largest <= 1, f"{name} with integers up to {largest}", expected)


@_checking
def checked_sampling(given: dict[str, Any]) -> None:
    x: Any = given.get("x")
    if isinstance(x, list | tuple):
        with contextlib.suppress(*OPERAND_ERRORS):
            x = as_data(x)
    if not hasattr(x, "dtype"):
        return  # the call itself reports this
    if given.get("fill_value") is not None:
        _check_fill(canonical(x.dtype), given["fill_value"])
    if given.get("mode", DEFAULT_MODE) is DEFAULT_MODE:
        require_no_labels(x.dtype, 'mode="nearest" for labels, or mode="linear" for intensities')
    sizes = x.shape[1:-1] if given.get("channels_last") else x.shape[2:]
    lacks_batch = len(sizes) > 1 and getattr(given.get("points"), "shape", None) == (*sizes, len(sizes))
    if lacks_batch and x.shape[0] == 1 and sizes[0] != 1:
        hint = (
            f"points of shape {(*sizes, len(sizes))} are taken as a batch of {sizes[0]}. If they are one grid"
        )
        warnings.warn(f"{hint}, give it a batch axis: points[None]", ModelWarning, stacklevel=3)


def require_no_labels(dtype: np.dtype, remedy: str) -> None:
    """Wide integers are labels as often as not, and blending two labels makes a third."""
    require(not is_integer(dtype) or dtype.itemsize < 4, f"an image of {dtype} and no mode", remedy)


def _check_fill(dtype: np.dtype, fill_value: Any) -> None:
    """Refuse a fill value that the image's type would turn into something else."""
    try:
        if dtype.kind in "cOSU" or getattr(fill_value, "dtype", None) is dtype:
            return
        fill = known(fill_value, "fill_value")
    except (NotKnownError, TypeError, ValueError):
        return  # traced, or not an array at all, which the call itself reports
    found = f"fill_value={fill.tolist()!r:.80}"
    require(fill.dtype.kind not in "cOSU", found, "real numbers of at most 64 bits")
    if is_float(dtype):
        with np.errstate(over="ignore", invalid="ignore"):
            held = fill.astype(np.float64).astype(dtype)
        fits = all((test(held) == test(fill)).all() for test in (np.isfinite, np.isnan))
        require(fits, found, f"a value that the image's type, {dtype}, can hold")
    else:
        low, high = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_integer(dtype) else (0, 1)
        fits = all(low <= value <= high and value == int(value) for value in fill.ravel().tolist())
        require(fits, found, f"whole numbers from {low} to {high} for an image of {dtype}, or a float image")
