"""Padding inputs up to a few fixed sizes, so that a model compiles once for each and not for every length."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.files import ValueType
from jaxonnx._convert.program import ValueInfo
from jaxonnx._convert.run.inputs import checked_input
from jaxonnx._convert.run.padding_check import Conditions, reach_of, variations
from jaxonnx._convert.run.recompiling import MOST_SHAPES_IN_A_ROW, intended_shapes
from jaxonnx._core import (
    InvalidError,
    ModelWarning,
    NotKnownError,
    as_data,
    canonical,
    describe,
    did_you_mean,
    is_float,
    is_readable,
    known,
    listing,
    require,
    sizes_of,
)

Sizes = dict[str, int]
# The largest difference that padding may make, as a share of an output's largest magnitude.
_TOLERANCE = {4: 1e-3, 2: 3e-2}  # by the bytes of the narrowest float in the model
_STILL_COMPILING = (
    "bucketed compiles for every length, since padding would change the outputs for other values than "
    "those so far. Mask the padding, choose another `fill`, or pass check=False if such values never come"
)


class Bucketed:
    """A model's call, with some free axes padded. `Model.bucketed` makes one."""

    def __init__(
        self,
        model: Any,
        inputs: Sequence[ValueInfo],
        outputs: Sequence[ValueInfo],
        buckets: Mapping[str, Sequence[int]],
        fill: Mapping[str, Any] | None,
        check: bool,
        has_coarse_weights: bool,
    ) -> None:
        fill = {} if fill is None else fill
        is_dict = isinstance(buckets, Mapping) and buckets
        require(is_dict, f"buckets={buckets!r:.80}", "a dict of sizes by the name of an axis")
        require(isinstance(fill, Mapping), f"fill={fill!r:.80}", "a dict of values by the name of an input")
        require(isinstance(check, bool), f"check={check!r:.80}", "True or False")
        self._model, self._inputs, self._outputs = model, inputs, outputs
        self._named = sorted({n for value in inputs for n in value.shape or () if isinstance(n, str)})
        _require_known(buckets, self._named, "free axis")
        _require_known(fill, [value.name for value in inputs], "input")
        self._buckets = {
            axis: sorted(sizes_of(sizes, f"buckets[{axis!r}]")) for axis, sizes in buckets.items()
        }
        require(all(self._buckets.values()), "an empty list of buckets", "at least one size for each axis")
        self._given_fill, self._check = dict(fill), check
        self._fills = [_fill_for(value, fill) if self._has_bucket(value) else None for value in inputs]
        self._tolerance = _TOLERANCE[2 if has_coarse_weights else 4]
        self._traced_shapes = functools.lru_cache(maxsize=4096)(self._trace_shapes)
        self._agreed: dict[str, Conditions] = {}  # for each axis, where padding it has made no difference
        self._undecided: set[tuple[int, ...]] = set()  # sizes at which only a variation has differed

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles as the public call that made it."""
        make = functools.partial(type(self._model).bucketed, fill=self._given_fill, check=self._check)
        return make, (self._model, self._buckets)

    def __call__(self, *given: Any, key: jax.Array | None = None) -> Any:
        names = [value.name for value in self._inputs]
        require(len(given) == len(names), f"{len(given)} inputs", f"{len(names)}: {listing(names)}")
        inputs = [
            _as_declared(x, value) if self._has_bucket(value) else x for x, value in zip(given, self._inputs)
        ]
        exact = self._sizes(inputs)
        padded = {axis: self._bucket(axis, size) for axis, size in exact.items()}
        if padded == exact:
            with intended_shapes():
                return self._model(*given, key=key)
        if not self._check:
            return self._run_padded(inputs, key, exact, padded)
        # Traced values cannot be compared, and the caller's `jit` compiles for each shape anyway.
        if not is_readable((inputs, key)):
            return self._model(*given, key=key)
        values = [known(x, "an input") if isinstance(x, jax.Array) else x for x in inputs]
        reach = reach_of(values)
        conditions = {
            axis: Conditions(size, 0, 1 - size / padded[axis], reach)
            for axis, size in exact.items()
            if size != padded[axis]
        }
        if all(axis in self._agreed and self._agreed[axis].cover(new) for axis, new in conditions.items()):
            return self._run_padded(inputs, key, exact, padded)
        result = self._model(*inputs, key=key)
        if not is_readable(result):
            return result
        if self._padding_is_harmless(values, result, key, exact, padded):
            self._agreed |= {axis: self._agreed.get(axis, new) | new for axis, new in conditions.items()}
        elif (sizes := tuple(exact.values())) not in self._undecided:
            self._undecided.add(sizes)
            if len(self._undecided) == MOST_SHAPES_IN_A_ROW + 1:
                warnings.warn(_STILL_COMPILING, ModelWarning, stacklevel=2)
        return result

    def _run_padded(self, inputs: Sequence[Any], key: jax.Array | None, exact: Sizes, padded: Sizes) -> Any:
        longer = (_padded(*case, padded) for case in zip(inputs, self._inputs, self._fills))
        with intended_shapes():
            results = _several(self._model(*longer, key=key))
            trimmed = tuple(map(_trimmed, results, self._exact_shapes(inputs, exact, results)))
        return trimmed[0] if len(trimmed) == 1 else trimmed

    def _padding_is_harmless(
        self, inputs: list[Any], result: Any, key: jax.Array | None, exact: Sizes, padded: Sizes
    ) -> bool:
        """A difference in the caller's own call is an error. One in a variation only leaves the matter open.

        The caller may know that such values never come, so it is for a later call to show the difference.
        """
        if difference := self._difference(self._run_padded(inputs, key, exact, padded), result):
            raise InvalidError(f"padding {exact} to {padded} {difference}")
        is_telling = not _has_nan(result)
        for varied in variations(inputs, self._fills):
            try:
                expected = self._model(*varied, key=key)
                if self._difference(self._run_padded(varied, key, exact, padded), expected):
                    return False
            except InvalidError:  # the model does not take such values
                continue
            is_telling = is_telling or not _has_nan(expected)
        return is_telling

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

    def _exact_shapes(self, inputs: Sequence[Any], exact: Sizes, results: Sequence[Any]) -> list[Any]:
        """By the names of the outputs' axes. Where the file's names do not tell, the model is traced."""
        arrays = [(y, value.shape) for y, value in zip(results, self._outputs) if hasattr(y, "shape")]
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
            results = _several(jax.eval_shape(self._model, *signature, key=jax.eval_shape(jax.random.key, 0)))
        except NotKnownError as error:
            raise InvalidError(
                "the outputs cannot be trimmed, since their shapes depend on values and the file does not "
                f"name their axes as it does the inputs'. Name them so, or `cut` the model earlier ({error})"
            ) from error
        return [getattr(y, "shape", None) for y in results]

    def _difference(self, ours: Any, expected: Any) -> str:
        """The end of an error's message, or nothing if they agree."""
        for value, *pair in zip(self._outputs, _several(ours), _several(expected)):
            for a, e in zip(*map(_arrays, pair)):
                if a.shape != e.shape:
                    return (
                        f"gives the output {value.name!r} the shape {a.shape}, not {e.shape}. "
                        f"The file declares it as {value.shape}"
                    )
                if not _are_close(a, e, self._tolerance):
                    return (
                        f"changes the output {value.name!r}. Padding is only right for a model that "
                        "masks it: give the mask's value for padding in `fill`. `check=False` accepts this"
                    )
        return ""


def _as_declared(x: Any, value: ValueInfo) -> Any:
    """An optional input may be None."""
    return x if x is None else checked_input(value.name, x, ValueType((), value.dtype, value.shape), None)


def _fill_for(value: ValueInfo, fill: Mapping[str, Any]) -> Any:
    given = fill.get(value.name, "" if value.dtype == object else 0)
    try:
        return known(checked_input(value.name, given, ValueType((), value.dtype, ()), None), "fill")
    except InvalidError as error:
        found = f"{given!r:.40}" if np.isscalar(given) else describe(given)
        raise InvalidError(
            f"found {found} as the fill of {value.name!r}, expected one value that {value.dtype} holds"
        ) from error


def _padded(x: Any, value: ValueInfo, fill: Any, sizes: Sizes) -> Any:
    if x is None or fill is None:
        return x
    widths = [(0, sizes.get(str(axis), n) - n) for axis, n in zip(value.shape or (), x.shape)]
    if isinstance(x, jax.core.Tracer):
        return jnp.pad(x, widths, constant_values=as_data(fill, "fill").astype(x.dtype))
    # On the host, since JAX would compile a program for each length.
    return np.pad(np.asarray(x, value.dtype), widths, constant_values=fill)


def _several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _trimmed(y: Any, shape: Sequence[int] | None) -> Any:
    if shape is None or y.shape == tuple(shape):
        return y
    part = tuple(map(slice, shape))
    is_on_device = isinstance(y, jax.Array) and not isinstance(y, jax.core.Tracer)
    return jax.device_put(np.asarray(y)[part]) if is_on_device else y[part]


def _arrays(results: Any) -> list[np.ndarray]:
    return [known(y, "an output") for y in jax.tree.leaves(results)]


def _has_nan(results: Any) -> bool:
    return any(is_float(y.dtype) and np.isnan(y).any() for y in _arrays(results))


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
