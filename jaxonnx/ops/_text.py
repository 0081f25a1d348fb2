"""Operators on strings and encoded images. They run on the host; strings are NumPy object arrays."""

import io
from typing import Any

import numpy as np

from jaxonnx._core import (
    ON_HOST,
    Array,
    Ints,
    InvalidError,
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


@operator("StringConcat", since=20, **ON_HOST)
def string_concat(x: Tensor, y: Tensor) -> np.ndarray:
    """Join the strings of `x` and `y`, with NumPy's broadcasting."""
    return np.asarray(strings(x, "x") + strings(y, "y"), object)


@operator("StringSplit", since=20, outputs=2, **ON_HOST)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int | None = None) -> tuple[np.ndarray, Tensor]:
    """Split each string at `delimiter`, or at runs of white space, at most `maxsplit` times.

    Returns the parts along a new last axis, padded with "", and how many each string has.
    """
    texts = strings(x, "x")
    parts = [text.split(delimiter or None, -1 if maxsplit is None else maxsplit) for text in texts.flat]
    return padded_rows(parts, texts.shape, ""), np.array([len(p) for p in parts], np.int64).reshape(
        texts.shape
    )


@operator("StringNormalizer", since=10, **ON_HOST)
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Any = (),
) -> np.ndarray:
    """Drop the `stopwords` from `x`, (C,) or (1, C), and change the rest to "LOWER" or "UPPER" case.

    If nothing is left, the result holds one empty string. Case follows Unicode, whatever the `locale`.
    """
    texts = strings(x, "x")
    require(texts.ndim and texts.shape[:-1] in ((), (1,)), f"x of shape {texts.shape}", "(C,) or (1, C)")
    changes = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    one_of(case_change_action, "case_change_action", changes)
    fold: Any = str if flag(is_case_sensitive, "is_case_sensitive") else str.lower
    dropped = set(map(fold, stopwords))
    change: Any = changes[case_change_action]
    kept = [change(text) for text in texts.flat if fold(text) not in dropped]
    return np.array(kept or [""], object).reshape(*texts.shape[:-1], -1)


@operator("RegexFullMatch", since=20, **ON_HOST)
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    """Whether the whole of each string matches `pattern`, in RE2's syntax."""
    texts, expression = strings(x, "x"), compile_re2(pattern)
    return np.array([bool(expression.fullmatch(text)) for text in texts.flat], bool).reshape(texts.shape)


@operator("TfIdfVectorizer", since=9, **ON_HOST)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Any = (),
    weights: Any = (),
) -> Tensor:
    """Count the n-grams of a pool in each row of tokens, `x` of shape (C,) or (N, C).

    The pool lists its 1-grams, 2-grams and so on from the positions `ngram_counts`, and
    `ngram_indexes` gives each a column. `mode` "TF" counts, "TFIDF" multiplies the counts by
    `weights`, and "IDF" gives the weight of each n-gram that occurs.
    """
    one_of(mode, "mode", ("TF", "IDF", "TFIDF"))
    require(
        bool(len(pool_int64s)) != bool(len(pool_strings)), "no pool or two", "pool_int64s or pool_strings"
    )
    lengths = range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1)
    found = f"gram lengths {min_gram_length} to {max_gram_length} and max_skip_count={max_skip_count}"
    require(
        1 <= min_gram_length <= max_gram_length and max_skip_count >= 0, found, "1 or more, and 0 or more"
    )
    tokens = strings(x, "x") if len(pool_strings) else known(x, "x")
    require(len(pool_strings) or tokens.dtype.kind in "iu", describe(tokens), "integers, like the pool")
    require(tokens.ndim in (1, 2), f"x of shape {tokens.shape}", "(C,) or (N, C)")
    columns = ints(ngram_indexes, "ngram_indexes")
    grams = _pooled(
        tuple(pool_strings) or ints(pool_int64s, "pool_int64s"), ints(ngram_counts, "ngram_counts")
    )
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
    return counts if tokens.ndim == 2 else counts[0]


@operator("ImageDecoder", since=20, **ON_HOST)
def image_decoder(encoded_stream: Tensor, *, pixel_format: str = "RGB") -> Array | np.ndarray:
    """Decode the bytes of an image file to uint8 (height, width, channels): "RGB", "BGR" or "Grayscale".

    What cannot be decoded gives an image of no pixels. This needs Pillow.
    """
    one_of(pixel_format, "pixel_format", ("RGB", "BGR", "Grayscale"))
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
        return np.zeros((0, 0, 1 if grey else 3), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


def _pooled(pool: tuple[Any, ...], starts: tuple[int, ...]) -> list[tuple[Any, ...]]:
    grams = []
    for n, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool))), 1):
        fits = 0 <= start <= end <= len(pool) and (end - start) % n == 0
        require(fits, f"ngram_counts={list(starts)}", f"the starts of whole n-grams in a pool of {len(pool)}")
        grams += [pool[i : i + n] for i in range(start, end, n)]
    return grams
