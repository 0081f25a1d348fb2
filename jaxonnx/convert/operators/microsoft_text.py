"""com.microsoft's Tokenizer, which exported scikit-learn text pipelines begin with."""

import numpy as np

from jaxonnx.ops._checks import flag, require
from jaxonnx.ops._regex import compile_re2
from jaxonnx.ops._registry import register
from jaxonnx.ops._text import ON_HOST, padded_rows, strings
from jaxonnx.ops._values import Tensor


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
        parts = compile_re2(tokenexp).findall(text) if tokenexp else [text]
        for separator in separators:
            parts = [piece for part in parts for piece in compile_re2(separator).split(part)]
        return [part for part in parts if len(part) >= mincharnum]

    texts = strings(x, "x")
    rows = [tokens(text) for text in texts.flat]
    if flag(mark, "mark") and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return padded_rows(rows, texts.shape, pad_value)
