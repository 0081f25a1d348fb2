"""Operators on strings and encoded images. They run on the host; strings are NumPy object arrays."""

import io
from collections.abc import Sequence
from typing import Any, Literal, cast, get_args

import numpy as np

from jaxonnx._core import (
    ON_HOST,
    Array,
    Floats,
    Ints,
    InvalidError,
    Strings,
    Tensor,
    UnsupportedError,
    compile_re2,
    describe,
    flag,
    ints,
    known,
    one_of,
    operator,
    padded_rows,
    require,
    strings,
)

CaseChange = Literal["NONE", "LOWER", "UPPER"]
Weighting = Literal["TF", "IDF", "TFIDF"]
PixelFormat = Literal["RGB", "BGR", "Grayscale"]


@operator("StringConcat", since=20, **ON_HOST)
def string_concat(x: Strings, y: Strings) -> np.ndarray:
    """Join the strings of `x` and `y`, with NumPy's broadcasting.

    It runs on the host, so no input may be traced.

    >>> string_concat(["a", "b"], "!").tolist()
    ['a!', 'b!']
    """
    return np.asarray(strings(x, "x") + strings(y, "y"), object)


@operator("StringSplit", since=20, outputs=2, **ON_HOST)
def string_split(x: Strings, *, delimiter: str = "", maxsplit: int | None = None) -> tuple[np.ndarray, Array]:
    """Split each string at `delimiter`, or at runs of white space, at most `maxsplit` times.

    Returns the parts along a new last axis, padded with "", and how many each string has. It runs on the
    host, so no input may be traced.

    >>> [y.tolist() for y in string_split(["a b", "c"])]
    [[['a', 'b'], ['c', '']], [2, 1]]
    """
    texts = strings(x, "x")
    parts = [text.split(delimiter or None, -1 if maxsplit is None else maxsplit) for text in texts.flat]
    counts = np.array([len(p) for p in parts], np.int64).reshape(texts.shape)
    return padded_rows(parts, texts.shape, ""), cast(Array, counts)


@operator("StringNormalizer", since=10, **ON_HOST)
def string_normalizer(
    x: Strings,
    *,
    case_change_action: CaseChange = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] | np.ndarray = (),
) -> np.ndarray:
    """Drop the `stopwords` from `x`, (C,) or (1, C), and change the rest to "LOWER" or "UPPER" case.

    If nothing is left, the result holds one empty string. Case follows Unicode, whatever the `locale`. It
    runs on the host, so no input may be traced.

    >>> string_normalizer(["The", "cat"], stopwords=["the"], case_change_action="UPPER").tolist()
    ['CAT']
    """
    texts = strings(x, "x")
    require(texts.ndim and texts.shape[:-1] in ((), (1,)), f"x of shape {texts.shape}", "(C,) or (1, C)")
    one_of(case_change_action, "case_change_action", get_args(CaseChange))
    fold: Any = str if flag(is_case_sensitive, "is_case_sensitive") else str.lower
    dropped = set(map(fold, stopwords))
    change: Any = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}[case_change_action]
    kept = [change(text) for text in texts.flat if fold(text) not in dropped]
    return np.array(kept or [""], object).reshape(*texts.shape[:-1], -1)


@operator("RegexFullMatch", since=20, **ON_HOST)
def regex_full_match(x: Strings, *, pattern: str) -> Array:
    """Whether the whole of each string matches `pattern`, in RE2's syntax.

    The result is bool, in the shape of `x`. It runs on the host, so no input may be traced. This
    needs the extra `re2`.

    >>> regex_full_match(["ab", "abc"], pattern="a.").tolist()
    [True, False]
    """
    texts, expression = strings(x, "x"), compile_re2(pattern)
    matches = [bool(expression.fullmatch(text.encode())) for text in texts.flat]
    return cast(Array, np.array(matches, bool).reshape(texts.shape))


@operator("TfIdfVectorizer", since=9, **ON_HOST)
def tf_idf_vectorizer(
    x: Strings | Ints,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Weighting,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Sequence[str] | np.ndarray = (),
    weights: Floats = (),
) -> Array:
    """Count the n-grams of a pool in each row of tokens, `x` of shape (C,) or (N, C).

    The pool lists its 1-grams, 2-grams and so on from the positions `ngram_counts`, and `ngram_indexes`
    gives each a column. `mode` "TF" counts, "TFIDF" multiplies the counts by `weights`, and "IDF" gives the
    weight of each n-gram that occurs. The tokens of an n-gram may lie up to `max_skip_count` others apart,
    at even steps. The result is float32, (columns,) or (N, columns). It runs on the host, so no input may
    be traced.

    >>> pool = dict(pool_strings=["a", "b"], ngram_counts=[0], ngram_indexes=[0, 1])
    >>> grams = dict(min_gram_length=1, max_gram_length=1, max_skip_count=0)
    >>> tf_idf_vectorizer(["b", "a", "b"], mode="TF", **pool, **grams).tolist()
    [1.0, 2.0]
    """
    one_of(mode, "mode", get_args(Weighting))
    of_text = len(pool_strings) > 0
    require(of_text != bool(len(pool_int64s)), "no pool or two", "pool_int64s or pool_strings")
    lengths = range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1)
    found = f"gram lengths {min_gram_length} to {max_gram_length} and max_skip_count={max_skip_count}"
    fits = 1 <= min_gram_length <= max_gram_length and max_skip_count >= 0
    require(fits, found, "1 or more, and 0 or more")
    tokens = strings(x, "x") if of_text else known(x, "x")
    require(of_text or tokens.dtype.kind in "iu", describe(tokens), "integers, like the pool")
    require(tokens.ndim in (1, 2), f"x of shape {tokens.shape}", "(C,) or (N, C)")
    columns = ints(ngram_indexes, "ngram_indexes")
    pool = tuple(pool_strings) or ints(pool_int64s, "pool_int64s")
    grams = _ngrams_of(pool, ints(ngram_counts, "ngram_counts"))
    fits = len(columns) == len(grams) and min(columns) >= 0 and len(weights) in (0, len(grams))
    require(fits, f"{len(columns)} indexes and {len(weights)} weights", f"{len(grams)}, none negative")
    column_of, rows = dict(zip(grams, columns)), np.atleast_2d(tokens).tolist()
    counts = np.zeros((len(rows), max(columns) + 1), np.float32)
    for row, counted in zip(rows, counts):
        for n in lengths:
            for stride in range(1, min(max_skip_count, len(row)) + 2 if n > 1 else 2):
                seen = map(column_of.get, zip(*(row[i * stride :] for i in range(n))))
                np.add.at(counted, [column for column in seen if column is not None], 1)
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and len(weights):
        counts[:, columns] *= np.array(weights, np.float32)
    return cast(Array, counts if tokens.ndim == 2 else counts[0])


def _ngrams_of(pool: tuple[Any, ...], starts: tuple[int, ...]) -> list[tuple[Any, ...]]:
    grams = []
    for n, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool))), 1):
        fits = 0 <= start <= end <= len(pool) and (end - start) % n == 0
        require(fits, f"ngram_counts={list(starts)}", f"the starts of whole n-grams in a pool of {len(pool)}")
        grams += [pool[i : i + n] for i in range(start, end, n)]
    return grams


@operator("ImageDecoder", since=20, **ON_HOST)
def image_decoder(encoded_stream: Tensor, *, pixel_format: PixelFormat = "RGB") -> Array:
    """Decode the bytes of an image file to uint8 (height, width, channels): "RGB", "BGR" or "Grayscale".

    What cannot be decoded gives an image of no pixels. This needs Pillow. `encoded_stream` is a uint8
    vector. It runs on the host, so no input may be traced.

    >>> file = b"P6 1 1 255 " + bytes([10, 20, 30])  # one pixel, as PPM
    >>> image_decoder(np.frombuffer(file, np.uint8), pixel_format="BGR").tolist()
    [[[30, 20, 10]]]
    """
    one_of(pixel_format, "pixel_format", get_args(PixelFormat))
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError("decoding images needs Pillow: pip install 'jaxonnx[image]'") from error
    stream = known(encoded_stream, "encoded_stream")
    require(stream.dtype == np.uint8 and stream.ndim == 1, describe(stream), "a list of uint8")
    grey = pixel_format == "Grayscale"
    # Only the formats that ONNX lists: some of Pillow's others start external programs.
    formats = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=formats) as image:
            deep = image.mode.startswith("I")  # 16-bit grey, which Pillow would clip instead of scaling
            shallow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if deep else image
            pixels = np.atleast_3d(np.array(shallow.convert("L" if grey else "RGB")))
    except Image.DecompressionBombError as error:
        raise InvalidError(str(error)) from error
    except (OSError, ValueError, SyntaxError, EOFError):
        return cast(Array, np.zeros((0, 0, 1 if grey else 3), np.uint8))
    return cast(Array, pixels[..., ::-1] if pixel_format == "BGR" else pixels)
