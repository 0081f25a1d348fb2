"""Preparing features: scaling, imputing, looking up categories, and going to and from maps."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    ON_HOST,
    Array,
    HostMap,
    Tensor,
    as_data,
    check_bounds,
    converted,
    describe,
    flag,
    is_float,
    is_text,
    known,
    namespace,
    on_host,
    one_of,
    plain,
    register,
    require,
    require_rank,
    working_type,
)
from jaxonnx._domains.ml.predictors import (
    ML,
    PREDICTOR,
    FloatList,
    IntList,
    Predictor,
    StringList,
    samples,
    table,
)
from jaxonnx.ops import cast, gather


@register("Scaler", domain=ML)
def scaler(x: Array, *, offset: FloatList = (0.0,), scale: FloatList = (1.0,)) -> Array:
    x = x.astype(working_type(x.dtype))
    return ((x - _per_feature(offset, x, "offset")) * _per_feature(scale, x, "scale")).astype(np.float32)


@register("Normalizer", domain=ML)
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    one_of(norm, "norm", ("MAX", "L1", "L2"))
    rows = samples(x)
    if norm == "MAX":
        size = rows.max(1, keepdims=True, initial=-np.inf)
    else:
        size = (rows * (jnp.sign(rows) if norm == "L1" else rows)).sum(1, keepdims=True)
    size = jnp.where(size == 0, 1, size)
    return (rows / (jnp.sqrt(size) if norm == "L2" else size)).reshape(x.shape).astype(np.float32)


@register("Binarizer", domain=ML, differentiable=False)
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x.astype(working_type(x.dtype)) > threshold).astype(x.dtype)


@register("Imputer", domain=ML)
def imputer(
    x: Array,
    *,
    imputed_value_floats: FloatList = (),
    imputed_value_int64s: IntList = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    if is_float(x.dtype):
        missing = jnp.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
        return jnp.where(missing, _per_feature(imputed_value_floats, x, "imputed_value_floats"), x)
    return jnp.where(
        x == replaced_value_int64, _per_feature(imputed_value_int64s, x, "imputed_value_int64s"), x
    )


def _check_columns(x: Tensor, indices: Tensor) -> None:
    require_rank(x, "x", 1, or_more=True)
    check_bounds(indices, x.shape[-1])


@register("ArrayFeatureExtractor", domain=ML, folds=True, check=_check_columns)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return plain(gather)(x[None] if x.ndim == 1 else x, indices.ravel(), axis=-1)


@register("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Array, inputdimensions: IntList) -> Array:
    """Each input is cut or padded with zeros to its size."""
    fits = len(inputdimensions) == len(inputs) and min(inputdimensions) >= 0
    require(fits, f"inputdimensions={list(inputdimensions)}", f"{len(inputs)} sizes")
    parts = (
        jax.lax.collapse(jnp.atleast_2d(x), 1)[:, :n].astype(np.float32)
        for x, n in zip(inputs, inputdimensions)
    )
    return jnp.hstack([jnp.pad(x, [(0, 0), (0, n - x.shape[1])]) for x, n in zip(parts, inputdimensions)])


@register("LabelEncoder", **ON_HOST, **PREDICTOR)
def label_encoder_1(
    *, classes_strings: StringList, default_int64: int = -1, default_string: str = "_Unused"
) -> Predictor:
    return _two_way(tuple(range(len(classes_strings))), classes_strings, default_int64, default_string)


@register("CategoryMapper", **ON_HOST, **PREDICTOR)
def category_mapper(
    *,
    cats_int64s: IntList,
    cats_strings: StringList,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Predictor:
    return _two_way(cats_int64s, cats_strings, default_int64, default_string)


@register("LabelEncoder", since=2, **ON_HOST, **PREDICTOR)
def label_encoder(
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: np.ndarray | None = None,
    keys_floats: FloatList = (),
    keys_int64s: IntList = (),
    keys_strings: StringList = (),
    keys_tensor: np.ndarray | None = None,
    values_floats: FloatList = (),
    values_int64s: IntList = (),
    values_strings: StringList = (),
    values_tensor: np.ndarray | None = None,
) -> Predictor:
    keys = table(
        "keys",
        keys_floats=keys_floats,
        keys_int64s=keys_int64s,
        keys_strings=keys_strings,
        keys_tensor=keys_tensor,
    )
    values = table(
        "values",
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    default = (
        default_string if is_text(values) else default_float if is_float(values.dtype) else default_int64
    )
    return _lookup(keys, values, default if default_tensor is None else default_tensor.item())


@register("OneHotEncoder", **ON_HOST, **PREDICTOR)
def one_hot_encoder(
    *, cats_int64s: IntList = (), cats_strings: StringList = (), zeros: int = 1, context: None = None
) -> Callable[..., Tensor]:
    """Without `zeros`, an unknown category is an error, or gives NaN where none can be raised."""
    keys = table("categories", cats_int64s=cats_int64s, cats_strings=cats_strings)
    positions = np.arange(len(keys), dtype=np.int32)
    position_of = _lookup(keys, positions, -1)

    def encode(x: Tensor, context: Any) -> Tensor:
        position = position_of(converted(x, np.int64) if is_float(x.dtype) else x)[..., None]
        hot = (position == positions).astype(np.float32)
        if flag(zeros, "zeros"):
            return hot
        context.defer_error(
            "OneHotEncoder found an unknown category, expected one in its list", (position < 0).any()
        )
        return namespace(hot).where(position < 0, np.float32(np.nan), hot)

    return encode


@register("ZipMap", domain=ML, **ON_HOST)
def zip_map(
    x: Tensor, *, classlabels_int64s: IntList = (), classlabels_strings: StringList = ()
) -> list[HostMap]:
    labels = table(
        "labels", classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings
    ).tolist()
    require(x.ndim in (1, 2) and x.shape[-1] == len(labels), describe(x), f"{len(labels)} columns")
    return [HostMap(zip(labels, row)) for row in np.atleast_2d(known(x, "the input of ZipMap")).tolist()]


@register("DictVectorizer", domain=ML, **ON_HOST)
def dict_vectorizer(
    x: Mapping[Any, Any], *, int64_vocabulary: IntList = (), string_vocabulary: StringList = ()
) -> Tensor:
    """One row, as exporters expect. Keys outside the vocabulary are left out, as in scikit-learn."""
    require(bool(int64_vocabulary) != bool(string_vocabulary), "no vocabulary or two", "one")
    values = _map_values(x, str if string_vocabulary else int | np.integer)
    absent = "" if is_text(values) else 0
    return np.array([[x.get(key, absent) for key in int64_vocabulary or string_vocabulary]], values.dtype)


@register("CastMap", domain=ML, **ON_HOST)
def cast_map(
    x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    types = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}
    one_of(cast_to, "cast_to", types)
    one_of(map_form, "map_form", ("DENSE", "SPARSE"))
    values, keys = (
        plain(cast)(_map_values(x, int | np.integer), to=types[cast_to]),
        np.array(list(x), np.int64),
    )
    if map_form == "DENSE":
        return values[np.argsort(keys)][None]
    require(((keys >= 0) & (keys < max_map)).all(), f"the keys {keys.tolist()!r:.80}", f"0 to {max_map - 1}")
    result = np.full((1, max_map), "0" if is_text(values) else 0, values.dtype)
    result[0, keys] = values
    return result


def _map_values(x: Any, key_type: Any) -> np.ndarray:
    require(isinstance(x, Mapping), describe(x), "a map")
    for key in x:
        require(isinstance(key, key_type), f"the key {key!r}", "strings" if key_type is str else "integers")
    values = np.array(list(x.values()))
    if is_text(values):
        return values.astype(object)
    is_double = any(isinstance(value, np.float64) for value in x.values())
    return values if is_double or not is_float(values.dtype) else values.astype(np.float32)


def _per_feature(values: FloatList | IntList, x: Array, name: str) -> Array:
    count = x.shape[-1] if x.ndim else 1
    require(len(values) in (1, count), f"{len(values)} values in {name}", f"1 or {count}")
    return as_data(np.array(values[0] if len(values) == 1 else values), name).astype(x.dtype)


def _two_way(numbers: IntList, names: StringList, default_number: int, default_name: str) -> Predictor:
    codes, texts = np.array(numbers, np.int64), np.array(names, object)
    encode, decode = _lookup(texts, codes, default_number), _lookup(codes, texts, default_name)
    return lambda x: encode(x) if is_text(x) else decode(x)


def _lookup(keys: np.ndarray, values: np.ndarray, default: Any) -> Predictor:
    """The last of equal keys counts, and NaN matches NaN. From numbers to numbers, this compiles."""
    require(len(keys) == len(values), f"{len(keys)} keys and {len(values)} values", "as many of each")
    choices = np.append(values, np.array([default], values.dtype))
    positions = {key: i for i, key in enumerate(keys.tolist())} if is_text(keys) else {}

    def look_up(x: Any) -> Tensor:
        require(is_text(x) == is_text(keys), describe(x), "strings" if is_text(keys) else "numbers")
        if is_text(x):
            found = np.array([positions.get(text, -1) for text in x.flat], np.int64).reshape(x.shape)
        else:
            found = _search(keys, known(x, "a number that maps to a string") if is_text(values) else x)
        return (
            np.asarray(choices[found], choices.dtype)
            if on_host(found)
            else as_data(choices, "the values")[found]
        )

    return look_up


def _search(keys: np.ndarray, x: Tensor) -> Any:
    """The position of each element of `x` among `keys`, or -1."""
    with np.errstate(all="ignore"):
        held = keys.astype(x.dtype)
    # A 64-bit key that the integer type of x cannot hold must not match what it wraps to.
    order = np.flatnonzero((held == keys) | is_float(x.dtype))
    if not order.size:
        return namespace(x).full(x.shape, -1, np.int32)
    order = order[np.argsort(held[order], kind="stable")].astype(np.int32)
    xp = namespace(x)
    ordered = xp.asarray(held[order])
    place = xp.searchsorted(ordered, x, side="right") - 1
    matches = (ordered[place] == x) | (xp.isnan(ordered[place]) & xp.isnan(x))
    return xp.where(matches, xp.asarray(order)[place], -1)
