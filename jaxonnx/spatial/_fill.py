"""Refusing a fill value that the image's type would turn into something else."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import NotKnownError, as_data, canonical, is_float, is_integer, known, require

P = ParamSpec("P")
R = TypeVar("R")


def checking_fill(function: Callable[P, R]) -> Callable[P, R]:
    """Check the `fill_value` of `function(x, positions, fill_value)` before jit hides it."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("x", "positions", "fill_value"), args)) | kwargs
        if "x" in given and given.get("fill_value") is not None:
            _check(given["x"], given["fill_value"])
        return function(*args, **kwargs)

    return cast(Callable[P, R], checked)


def _check(x: Any, fill_value: Any) -> None:
    try:
        dtype = canonical((x if hasattr(x, "dtype") else as_data(x, "x")).dtype)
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
