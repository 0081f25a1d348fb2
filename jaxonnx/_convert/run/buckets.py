"""Padding inputs up to a few fixed sizes, so that a model compiles once for each and not for every length."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.program import ValueInfo
from jaxonnx._convert.run.recompiling import intended_shapes
from jaxonnx._core import (
    InvalidError,
    NotKnownError,
    canonical,
    did_you_mean,
    is_float,
    is_readable,
    listing,
    require,
    sizes_of,
)

Sizes = dict[str, int]
# The largest difference that padding may make, as a share of an output's largest magnitude.
_TOLERANCE = {4: 1e-3, 2: 3e-2}  # by the bytes of the narrowest float in the model


class Bucketed:
    """A model's call, with some free axes padded. `Model.bucketed` makes one."""

    def __init__(
        self,
        call: Callable[..., Any],
        inputs: Sequence[ValueInfo],
        outputs: Sequence[ValueInfo],
        buckets: Mapping[str, Sequence[int]],
        fill: Mapping[str, Any],
        check: bool,
        has_coarse_weights: bool,
    ) -> None:
        self._call, self._inputs, self._outputs = intended_shapes()(call), inputs, outputs
        self._fill = dict(fill)
        self._tolerance = _TOLERANCE[2 if has_coarse_weights else 4]
        require(
            isinstance(buckets, Mapping) and buckets, f"buckets={buckets!r}", "sizes by the name of an axis"
        )
        axes = sorted({n for value in inputs for n in value.shape or () if isinstance(n, str)})
        _require_known(buckets, axes, "free axis")
        _require_known(fill, [value.name for value in inputs], "input")
        self._buckets = {
            axis: sorted(sizes_of(sizes, f"buckets[{axis!r}]")) for axis, sizes in buckets.items()
        }
        require(all(self._buckets.values()), "an empty list of buckets", "at least one size for each axis")
        self._named = {*axes}
        self._traced_shapes = functools.lru_cache(maxsize=4096)(self._trace_shapes)
        self._unchecked = set(buckets) if check else set()

    def __call__(self, *inputs: Any, key: jax.Array | None = None) -> Any:
        names = [value.name for value in self._inputs]
        require(len(inputs) == len(names), f"{len(inputs)} inputs", f"{len(names)}: {listing(names)}")
        exact = self._sizes(inputs)
        padded = {axis: self._bucket(axis, size) for axis, size in exact.items()}
        grown = {axis for axis in exact if padded[axis] != exact[axis]}
        if not grown or (grown & self._unchecked and not is_readable((inputs, key))):
            return self._call(*inputs, key=key)  # traced values cannot be compared, so they are not padded
        longer = (self._padded(x, value, padded) for x, value in zip(inputs, self._inputs))
        results = _several(self._call(*longer, key=key))
        trimmed = tuple(map(_trimmed, results, self._exact_shapes(inputs, exact, results)))
        if grown & self._unchecked:
            for case in zip(self._outputs, trimmed, _several(self._call(*inputs, key=key))):
                self._require_same(*case, f"padding {exact} to {padded}")
            self._unchecked -= grown
        return trimmed[0] if len(trimmed) == 1 else trimmed

    def _sizes(self, inputs: Sequence[Any]) -> Sizes:
        sizes: Sizes = {}
        for x, value in zip(inputs, self._inputs):
            for axis, size in zip(value.shape or (), np.shape(x) if self._has_bucket(value) else ()):
                if isinstance(axis, str) and axis in self._buckets:
                    first = sizes.setdefault(axis, size)
                    require(
                        size == first, f"{axis!r} of size {size} in {value.name!r}", f"{first}, as before"
                    )
        return sizes

    def _has_bucket(self, value: ValueInfo) -> bool:
        return any(axis in self._buckets for axis in value.shape or ())

    def _bucket(self, axis: str, size: int) -> int:
        largest = self._buckets[axis][-1]
        require(size <= largest, f"{axis!r} of size {size}", f"at most the largest bucket, {largest}")
        return next(bucket for bucket in self._buckets[axis] if bucket >= size)

    def _padded(self, x: Any, value: ValueInfo, sizes: Sizes) -> Any:
        if not self._has_bucket(value) or np.ndim(x) != len(value.shape or ()):
            return x  # the model reports a wrong rank
        widths = [(0, sizes.get(str(axis), n) - n) for axis, n in zip(value.shape or (), np.shape(x))]
        # On the host, since JAX would compile a program for each length.
        xp = jnp if isinstance(x, jax.core.Tracer) else np
        return xp.pad(xp.asarray(x), widths, constant_values=self._fill.get(value.name, 0))

    def _exact_shapes(self, inputs: Sequence[Any], exact: Sizes, results: Sequence[Any]) -> list[Any]:
        """By the names of the outputs' axes. Where the file's names do not tell, the model is traced."""
        arrays = [(y, value.shape) for y, value in zip(results, self._outputs) if isinstance(y, jax.Array)]
        if len(arrays) == len(results) and all(
            shape is not None
            and len(shape) == y.ndim
            and all(isinstance(n, int) or n in self._named for n in shape)
            for y, shape in arrays
        ):
            return [[exact.get(str(axis), n) for axis, n in zip(shape or (), y.shape)] for y, shape in arrays]
        types = (canonical(value.dtype or np.result_type(x)) for x, value in zip(inputs, self._inputs))
        return self._traced_shapes(*map(jax.ShapeDtypeStruct, map(np.shape, inputs), types))

    def _trace_shapes(self, *signature: Any) -> list[Any]:
        try:
            results = _several(jax.eval_shape(self._call, *signature))
        except NotKnownError as error:
            raise InvalidError(
                "the outputs cannot be trimmed, since their shapes depend on values and the file does not "
                f"name their axes as it does the inputs'. Name them so, or `cut` the model earlier ({error})"
            ) from error
        return [getattr(y, "shape", None) for y in results]

    def _require_same(self, value: ValueInfo, ours: Any, expected: Any, padding: str) -> None:
        for a, e in zip(
            *(map(np.asarray, jax.tree.leaves(jax.lax.stop_gradient(y))) for y in (ours, expected))
        ):
            if a.shape != e.shape:
                raise InvalidError(
                    f"{padding} gives the output {value.name!r} the shape {a.shape}, not {e.shape}. "
                    f"The file declares it as {value.shape}"
                )
            if not _are_close(a, e, self._tolerance):
                raise InvalidError(
                    f"{padding} changes the output {value.name!r}. Padding is only right for a model that "
                    "masks it: give the mask's value for padding in `fill`. `check=False` accepts this"
                )


def _several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _trimmed(y: Any, shape: Sequence[int] | None) -> Any:
    if shape is None or y.shape == tuple(shape):
        return y
    part = tuple(map(slice, shape))
    return y[part] if isinstance(y, jax.core.Tracer) else jax.device_put(np.asarray(y)[part])


def _are_close(a: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if not is_float(expected.dtype):
        return np.array_equal(a, expected)
    tolerance = max(tolerance, _TOLERANCE.get(expected.itemsize, 0))
    a, expected = a.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(a, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _require_known(given: Mapping[str, Any], names: list[str], what: str) -> None:
    for name in given:
        if name not in names:
            raise InvalidError(
                f"the model has no {what} {name!r}, only {listing(names)}{did_you_mean(name, names)}"
            )
