"""com.microsoft's Tokenizer, which exported scikit-learn text pipelines begin with."""

from collections.abc import Iterator

import numpy as np

from jaxonnx._core import ON_HOST, Tensor, compile_re2, flag, padded_rows, register, require, strings


def _matches(pattern: str, text: str, shortest: int) -> Iterator[str]:
    expression, data, position = compile_re2(pattern, longest=True), text.encode(), 0
    while position < len(data) and (match := expression.search(data, position)):
        if len(token := match[0].decode()) >= shortest:
            yield token
            position = match.end()
        else:  # a long enough match may begin inside this one
            position = _after_character(data, match.start())


def _between(separator: str, text: str) -> Iterator[str]:
    expression, data, position = compile_re2(separator, longest=True), text.encode(), 0
    while position < len(data) and (match := expression.search(data, position)):
        yield data[position : match.start()].decode()
        # An empty separator takes a character with it.
        position = max(match.end(), _after_character(data, match.start()))
    yield data[position:].decode()


def _after_character(data: bytes, start: int) -> int:
    """Where the next character begins. In UTF-8, only the bytes that continue one start with the bits 10."""
    return next((i for i in range(start + 1, len(data)) if data[i] >> 6 != 0b10), len(data))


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
