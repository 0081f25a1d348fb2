"""com.microsoft's Tokenizer, which exported scikit-learn text pipelines begin with."""

from collections.abc import Iterator

import numpy as np

from jaxonnx._core import ON_HOST, Tensor, flag, longest_match, padded_rows, register, require, strings


def _matches(pattern: str, text: str, shortest: int) -> Iterator[str]:
    position = 0
    while position < len(text) and (span := longest_match(pattern, text, position)):
        start, position = span
        if position - start >= shortest:
            yield text[start:position]
        else:  # a long enough match may begin inside this one
            position = start + 1


def _between(separator: str, text: str) -> Iterator[str]:
    position = 0
    while position < len(text) and (span := longest_match(separator, text, position)):
        yield text[position : span[0]]
        position = max(span[1], span[0] + 1)  # an empty separator takes a character with it
    yield text[position:]


@register("Tokenizer", domain="com.microsoft", **ON_HOST)
def tokenizer(
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> np.ndarray:
    """The matches of `tokenexp`, or what lies between `separators`, along a new last axis."""
    require(bool(separators) != bool(tokenexp), "both or neither of separators and tokenexp", "one")
    require(mincharnum > 0, f"mincharnum={mincharnum}", "1 or more")

    def tokens(text: str) -> list[str]:
        if separators == ("",) or tokenexp == ".":
            return list(text)
        parts = list(_matches(tokenexp, text, mincharnum)) if tokenexp else [text]
        for separator in separators:
            parts = [piece for part in parts for piece in _between(separator, part)]
        return [part for part in parts if len(part) >= mincharnum]

    texts = strings(x, "x")
    rows = [tokens(text) for text in texts.flat]
    if flag(mark, "mark") and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return padded_rows(rows, texts.shape, pad_value)
