"""DequantizePacked: the block formats of GGUF files.

Each decoder takes the bytes of one block as int32 and gives its values in order, in any shape.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx import defs, helper

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    UnsupportedError,
    canonical,
    element_type,
    ints,
    one_of,
    require,
)

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def decode_blocks(x: Tensor, format: str, shape: Ints, output_dtype: Any) -> Array:
    one_of(format, "format", _FORMATS)
    layout, sizes, dtype = _FORMATS[format], ints(shape, "shape"), element_type(output_dtype)
    one_of(dtype.name, "output_dtype", ("float32", "float16", "bfloat16", "float64"))
    whole = sizes and min(sizes) >= 0 and sizes[-1] % layout.values == 0
    require(whole, f"shape={list(sizes)}", f"a last size that is a multiple of {layout.values}")
    count = math.prod(sizes) // layout.values
    fits = x.dtype == np.uint8 and x.shape == (count * layout.size,)
    require(fits, f"x of type {x.dtype} and shape {x.shape}", f"{count * layout.size} bytes of uint8")
    tables = [jnp.asarray(_codebook(layout.codebook), np.float32)] if layout.codebook else []
    values = jax.vmap(lambda b: layout.decode(b.astype(np.int32), *tables))(x.reshape(count, layout.size))
    return values.reshape(sizes).astype(canonical(dtype))


def _planes(words: Array, bits: int, run: int = 1, word_bits: int = 8) -> Array:
    """The lowest field of `run` words in a row, then their next field, and so on; then the next run."""
    shifts = np.arange(0, word_bits, bits, dtype=np.int32)[:, None]
    return ((words.reshape(-1, 1, run) >> shifts) & (2**bits - 1)).ravel()


def _words(b: Array, size: int) -> Array:
    """Little-endian words of `size` bytes."""
    return sum((b[i::size] << 8 * i for i in range(1, size)), b[::size])


def _half(b: Array, at: int = 0) -> Array:
    return lax.bitcast_convert_type((b[at] | b[at + 1] << 8).astype(np.uint16), np.float16).astype(np.float32)


def _signed(b: Array) -> Array:
    return (b ^ 128) - 128


def _times(scales: Array, values: Array) -> Array:
    """Multiply equal runs of `values` by one scale each."""
    return scales.reshape(-1, 1).astype(np.float32) * values.reshape(scales.size, -1).astype(np.float32)


def _level(table: Any, index: Array) -> Array:
    return jnp.asarray(table, np.float32).at[index].get(mode="promise_in_bounds")


def _five_bits(b: Array) -> Array:
    return _planes(b[4:], 4, 16) | _planes(b[:4], 1) << 4


def _q2_k(b: Array) -> Array:
    steps, floors = _times(_half(b, 80), b[:16] & 15), _times(_half(b, 82), b[:16] >> 4)
    return _times(steps, _planes(b[16:80], 2, 32)) - floors.T


def _q3_k(b: Array) -> Array:
    steps = (_planes(b[96:104], 4, 8) | _planes(b[104:108], 2, 4) << 4) - 32
    return _times(_times(_half(b, 108), steps), (_planes(b[32:96], 2, 32) | _planes(b[:32], 1, 32) << 2) - 4)


def _six_bit_affine(b: Array, quants: Array) -> Array:
    """Q4_K and Q5_K: eight 6-bit steps and eight 6-bit floors in twelve bytes."""
    steps = jnp.concatenate([b[4:8] & 63, b[12:16] & 15 | b[4:8] >> 6 << 4])
    floors = jnp.concatenate([b[8:12] & 63, b[12:16] >> 4 | b[8:12] >> 6 << 4])
    return _times(_times(_half(b), steps), quants) - _times(_half(b, 2), floors).T


def _q6_k(b: Array) -> Array:
    quants = _planes(b[:128], 4, 64) | _planes(b[128:192], 2, 32) << 4
    return _times(_times(_half(b, 208), _signed(b[192:208])), quants - 32)


def _q8_k(b: Array) -> Array:
    return _times(lax.bitcast_convert_type(_words(b[:4], 4), np.float32), _signed(b[4:260]))


def _iq4_xs(b: Array) -> Array:
    steps = (_planes(b[4:8], 4) | _planes(b[2:4], 2) << 4) - 32
    return _times(_times(_half(b), steps), _level(_NONLINEAR_LEVELS, _planes(b[8:], 4, 16)))


def _tq1_0(b: Array) -> Array:
    """A byte is a fraction of 256, whose digits in base 3 are the quantised values."""
    powers = 3 ** np.arange(5, dtype=np.int32)[:, None]
    shifted = jnp.concatenate([b[:32] * powers, b[32:48] * powers, b[48:52] * powers[:4]], axis=None)
    return _times(_half(b, 52), ((shifted & 255) * 3 >> 8) - 1)


def _mxfp4(b: Array) -> Array:
    return _times(_level(2.0 ** np.arange(-128, 128), b[0]), _level(_DOUBLED_E2M1, _planes(b[1:], 4, 16)))


def _nvfp4(b: Array) -> Array:
    """The steps are E4M3 without its sign. Its NaN is 0, but with the sign bit set it is 480."""
    exponent, mantissa = np.divmod(np.arange(256) % 128, 8)
    halved = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 11)
    halved[127] = 0
    return _times(_level(halved, b[:4]), _level(_DOUBLED_E2M1, _planes(b[4:], 4, 8)))


def _with_parity(seven: Array) -> Array:
    return seven | (lax.population_count(seven) & 1) << 7


def _on_grid(unit: Array, steps: Array, rows: Array, sign_bytes: Array) -> Array:
    return _times(_times(unit, 2 * steps + 1), rows).ravel() * _level((1, -1), _planes(sign_bytes, 1))


def _xxs(unit: Array, rows: Array, words: Array) -> Array:
    """Each 32-bit word holds four sets of seven signs, and a step."""
    return _on_grid(unit, words >> 28 & 15, rows, _with_parity(_planes(words, 7, word_bits=28)))


def _iq2_xxs(b: Array, grid: Array) -> Array:
    groups = b[2:].reshape(8, 8)
    return _xxs(_half(b) / 8, _level(grid, groups[:, :4]), _words(groups[:, 4:].ravel(), 4))


def _iq2_xs(b: Array, grid: Array) -> Array:
    words = _words(b[2:66], 2)
    return _on_grid(_half(b) / 8, _planes(b[66:], 4), _level(grid, words & 511), _with_parity(words >> 9))


def _iq2_s(b: Array, grid: Array) -> Array:
    rows = _level(grid, b[2:34] | _planes(b[66:74], 2) << 8)
    return _on_grid(_half(b) / 8, _planes(b[74:], 4), rows, b[34:66])


def _iq3_xxs(b: Array, grid: Array) -> Array:
    return _xxs(_half(b) / 4, _level(grid, b[2:66]), _words(b[66:], 4))


def _iq3_s(b: Array, grid: Array) -> Array:
    rows = _level(grid, b[2:66] | _planes(b[66:74], 1) << 8)
    return _on_grid(_half(b), _planes(b[106:], 4), rows, b[74:106])


def _iq1(unit: Array, steps: Array, rows: Array, downwards: Array) -> Array:
    nudged = rows.reshape(len(downwards), -1) + _level((0.125, -0.125), downwards)[:, None]
    return _times(_times(unit, 2 * steps + 1), nudged)


def _iq1_s(b: Array, grid: Array) -> Array:
    words = _words(b[34:], 2)
    rows = _level(grid, b[2:34] | _planes(words, 3, word_bits=12) << 8)
    return _iq1(_half(b), words >> 12 & 7, rows, words >> 15)


def _iq1_m(b: Array, grid: Array) -> Array:
    words, nibbles = _words(b[48:], 2), _planes(b[32:48], 4)
    unit = _half(words[::2] >> 12 | words[1::2] >> 12 << 4)
    rows = _level(grid, b[:32] | (nibbles & 7) << 8)
    return _iq1(unit, _planes(words, 3, word_bits=12), rows, nibbles >> 3)


class _Format(NamedTuple):
    values: int
    size: int  # in bytes
    decode: Callable[..., Array]
    codebook: str = ""  # the format whose table it reads


_FORMATS = {
    f"gguf:{name}": layout
    for name, layout in {
        "q1_0": _Format(128, 18, lambda b: _times(_half(b), 2 * _planes(b[2:], 1) - 1)),
        "q2_0": _Format(64, 18, lambda b: _times(_half(b), _planes(b[2:], 2) - 1)),
        "q4_0": _Format(32, 18, lambda b: _times(_half(b), _planes(b[2:], 4, 16) - 8)),
        "q4_1": _Format(32, 20, lambda b: _times(_half(b), _planes(b[4:], 4, 16)) + _half(b, 2)),
        "q5_0": _Format(32, 22, lambda b: _times(_half(b), _five_bits(b[2:]) - 16)),
        "q5_1": _Format(32, 24, lambda b: _times(_half(b), _five_bits(b[4:])) + _half(b, 2)),
        "q8_0": _Format(32, 34, lambda b: _times(_half(b), _signed(b[2:]))),
        "q8_1": _Format(32, 36, lambda b: _times(_half(b), _signed(b[4:]))),
        "q2_k": _Format(256, 84, _q2_k),
        "q3_k": _Format(256, 110, _q3_k),
        "q4_k": _Format(256, 144, lambda b: _six_bit_affine(b, _planes(b[16:], 4, 32))),
        "q5_k": _Format(
            256, 176, lambda b: _six_bit_affine(b, _planes(b[48:], 4, 32) | _planes(b[16:48], 1, 32) << 4)
        ),
        "q6_k": _Format(256, 210, _q6_k),
        "q8_k": _Format(256, 292, _q8_k),
        "iq1_s": _Format(256, 50, _iq1_s, "gguf:iq1_s"),
        "iq1_m": _Format(256, 56, _iq1_m, "gguf:iq1_s"),
        "iq2_xxs": _Format(256, 66, _iq2_xxs, "gguf:iq2_xxs"),
        "iq2_xs": _Format(256, 74, _iq2_xs, "gguf:iq2_xs"),
        "iq2_s": _Format(256, 82, _iq2_s, "gguf:iq2_s"),
        "iq3_xxs": _Format(256, 98, _iq3_xxs, "gguf:iq3_xxs"),
        "iq3_s": _Format(256, 110, _iq3_s, "gguf:iq3_s"),
        "iq4_nl": _Format(32, 18, lambda b: _half(b) * _level(_NONLINEAR_LEVELS, _planes(b[2:], 4, 16))),
        "iq4_xs": _Format(256, 136, _iq4_xs),
        "tq1_0": _Format(256, 54, _tq1_0),
        "tq2_0": _Format(256, 66, lambda b: _times(_half(b, 64), _planes(b[:64], 2, 32) - 1)),
        "mxfp4": _Format(32, 17, _mxfp4),
        "nvfp4": _Format(64, 36, _nvfp4),
    }.items()
}


class _Codebook(NamedTuple):
    """Where a block keeps the number of its first row, and what it does to that row if its scale is 1."""

    rows: int
    width: int
    high_byte: int  # the low byte is always at 2
    factor: float
    offset: float = 0


_CODEBOOKS = {
    "gguf:iq1_s": _Codebook(2048, 8, 34, 1, 0.125),
    "gguf:iq2_xxs": _Codebook(256, 8, 3, 1 / 8),
    "gguf:iq2_xs": _Codebook(512, 8, 3, 1 / 8),
    "gguf:iq2_s": _Codebook(1024, 8, 66, 1 / 8),
    "gguf:iq3_xxs": _Codebook(256, 4, 3, 1 / 4),
    "gguf:iq3_s": _Codebook(512, 4, 66, 1),
}


@functools.lru_cache(maxsize=8)
def _codebook(format: str) -> np.ndarray:
    """A format's table of rows. onnx offers it only through its decoder, which here gets a block for each."""
    if not defs.has("DequantizePacked"):
        raise UnsupportedError(
            "this format needs the GGUF codebooks that onnx 1.24 has. Install that release"
        )
    from onnx.reference import ReferenceEvaluator  # slow to import

    book = _CODEBOOKS[format]
    blocks = np.zeros((book.rows, _FORMATS[format].size), np.uint8)
    blocks[:, :2] = np.ones(1, "<f2").view(np.uint8)
    blocks[:, book.high_byte], blocks[:, 2] = np.divmod(np.arange(book.rows), 256)
    node = helper.make_node("DequantizePacked", ["x"], ["y"], format=format, shape=[book.rows, 256])
    (values,) = cast(list[np.ndarray], ReferenceEvaluator(node).run(None, {"x": blocks.ravel()}))
    return (values[:, : book.width] - book.offset) / book.factor
