"""Mistakes in a call of `sample` or `warp` that only show outside its jit."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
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


def checked_before_jit(function: Callable[P, R]) -> Callable[P, R]:
    """For `function(x, points, fill_value, **keywords)`."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("x", "points", "fill_value"), args)) | kwargs
        if "x" in given and given.get("fill_value") is not None:
            _check_fill(given["x"], given["fill_value"])
        y = function(*args, **kwargs)
        if hint := _hint(given, y):
            warnings.warn(hint, ModelWarning, stacklevel=2)
        return y

    return cast(Callable[P, R], checked)


def _hint(given: dict[str, Any], y: Any) -> str | None:
    """For a call that works, but is seldom meant."""
    x, points = given.get("x"), given.get("points")
    if not isinstance(x, jax.Array | np.ndarray):
        return None
    if "mode" not in given and _has_invented_labels(x, y, given.get("fill_value")):
        return (
            f"x is {x.dtype} with few distinct values, as labels are, and linear sampling has made others "
            'between them. Pass mode="nearest", or mode="linear" if that is meant'
        )
    sizes = x.shape[1:-1] if given.get("channels_last") else x.shape[2:]
    is_bare_grid = len(sizes) > 1 and getattr(points, "shape", None) == (*sizes, len(sizes))
    if is_bare_grid and x.shape[0] == 1 and sizes[0] != 1:
        return (
            f"points of shape {(*sizes, len(sizes))} are taken as a batch of {sizes[0]}. "
            "If they are one grid, give it a batch axis: points[None]"
        )
    return None


def _has_invented_labels(x: Any, y: Any, fill_value: Any) -> bool:
    """Narrower integers are usually pictures, and are not read back from the device."""
    if not is_integer(x.dtype) or x.dtype.itemsize < 4 or not is_readable((x, y, fill_value)):
        return False
    labels = np.unique(known(x, "x"))
    outside = known(0 if fill_value is None else fill_value, "fill_value").ravel()
    return 1 < len(labels) <= x.size // 4 and not np.isin(known(y, "y"), np.r_[labels, outside]).all()


def _check_fill(x: Any, fill_value: Any) -> None:
    """Refuse a fill value that the image's type would turn into something else."""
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
