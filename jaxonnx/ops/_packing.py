"""Packing small values into words, lowest bits first.

The index of a group of values may need 63 bits. It is held in 16-bit limbs, so that JAX's 32-bit
mode is enough.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, ElementType, Tensor, axis_of, element_type, ints, one_of, operator, require
from jaxonnx._kernels import bit_fields, merge_last_axes

_LIMB_BITS = 16


@operator("Pack", since=29, differentiable=False)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: ElementType = 2,
) -> Array:
    """Pack the uint8 values along `axis` into words of `output_type`, uint8 or uint32.

    Either each value takes `bits` bits, or each `group_size` values are the digits of one number in base
    `radix`, which takes as few bits as it can. The lowest bits come first, and zeros fill the last word.
    The other axes keep their sizes.

    >>> pack(np.arange(8, dtype=np.uint8), bits=3).tolist()
    [136, 198, 250]
    """
    base, size, width = _group_layout(bits, radix, group_size)
    word = element_type(output_type)
    one_of(word.name, "output_type", ("uint8", "uint32"))
    require(x.dtype == np.uint8, f"x of type {x.dtype}", "uint8")
    digits = _grouped(jnp.moveaxis(x, axis_of(axis, x.ndim), -1), size).astype(np.uint32)
    limbs, carry = [], jnp.zeros(digits.shape[:-1], np.uint32)
    for shift in range(0, width, _LIMB_BITS):
        weights = np.array([(base**j >> shift) % 2**_LIMB_BITS for j in range(size)], np.uint32)
        total = (digits * weights).sum(-1, dtype=np.uint32) + carry
        limbs.append(total)
        carry = total >> _LIMB_BITS
    piece = math.gcd(width, 8)
    stream = merge_last_axes(bit_fields(jnp.stack(limbs, -1), piece, _LIMB_BITS)[..., : width // piece])
    return jnp.moveaxis(_joined(stream, piece, 8 * word.itemsize).astype(word), -1, axis)


@operator("Unpack", since=29, static=("count",), differentiable=False)
def unpack(
    x: Tensor,
    count: Tensor | int | np.integer,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Array:
    """Read `count` uint8 values along `axis` from the words that `pack` made.

    `count` is static, and `x` must have just the words that so many values take. `bits`, or `radix` and
    `group_size`, are those that `pack` got. The other axes keep their sizes.

    >>> unpack(np.array([102], np.uint8), 5, radix=3, group_size=5).tolist()
    [0, 1, 2, 0, 1]
    """
    base, size, width = _group_layout(bits, radix, group_size)
    require(x.dtype in (np.uint8, np.uint32), f"x of type {x.dtype}", "uint8 or uint32")
    given = ints(np.asarray(count), "count")
    require(len(given) == 1 and given[0] >= 0, f"count={list(given)}", "one integer of at least 0")
    words, groups = jnp.moveaxis(x, axis_of(axis, x.ndim), -1), -(-given[0] // size)
    needed = -(-groups * width // (8 * x.dtype.itemsize))
    require(words.shape[-1] == needed, f"{words.shape[-1]} words", f"{needed} for {given[0]} values")
    piece = math.gcd(width, 8)
    stream = bit_fields(words, piece)[..., : groups * width // piece]
    limbs = _joined(_grouped(stream, width // piece), piece, _LIMB_BITS)
    values = merge_last_axes(limbs if size == 1 else _digits(limbs, base, size))[..., : given[0]]
    return jnp.moveaxis(values.astype(np.uint8), -1, axis)


def _joined(fields: Array, bits: int, word_bits: int) -> Array:
    shifts = np.arange(0, word_bits, bits, dtype=np.uint32)
    return (_grouped(fields, len(shifts)).astype(np.uint32) << shifts).sum(-1, dtype=np.uint32)


def _grouped(x: Array, size: int) -> Array:
    """Split the last axis into groups of `size`, padding it with zeros."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // size, size)


def _digits(limbs: Array, base: int, count: int) -> Array:
    def divide(number: list[Array], _: None) -> tuple[list[Array], Array]:
        quotient, rest = [], jnp.zeros_like(number[0])
        for limb in number:
            whole, rest = jnp.divmod((rest << _LIMB_BITS) + limb, base)
            quotient.append(whole)
        return quotient, rest

    highest_first = list(jnp.unstack(limbs, axis=-1))[::-1]
    return jnp.moveaxis(lax.scan(divide, highest_first, length=count, unroll=8)[1], 0, -1)


def _group_layout(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The base, the values in a group, and the bits that a group takes."""
    found = f"bits={bits}, radix={radix} and group_size={group_size}"
    if bits is not None:
        require(radix is None and group_size is None and 1 <= bits <= 8, found, "bits alone, from 1 to 8")
        return 2**bits, 1, bits
    base, size = radix or 0, group_size or 0
    fits = 2 <= base <= 256 and 1 <= size < 63 and base**size < 2**63
    require(fits, found, "bits, or a radix from 2 to 256 whose power group_size is below 2**63")
    return base, size, (base**size - 1).bit_length()
