"""Operators that cut, repeat, reorder or blank out elements."""

import itertools
from typing import Literal, cast, get_args

import numpy as np

from jaxonnx._core import (
    Array,
    ArrayLike,
    Ints,
    Tensor,
    axis_of,
    check_positions,
    converted,
    flag,
    in_float32,
    namespace,
    one_element,
    one_of,
    operator,
    plain,
    require,
    require_integers,
    require_rank,
    revision_of,
    sizes_of,
)
from jaxonnx.ops._gathering import taken_along
from jaxonnx.ops._padding import blank

BlockOrder = Literal["DCR", "CRD"]


@operator("Split", since=18, static=("split",), outputs=None, folds=True, rearranges=True)
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Array, ...]:
    """Cut `x` along `axis` into parts of the sizes `split`, or into `num_outputs` equal ones.

    If equal parts do not fit, the last is smaller. Give exactly one of the two. `split` is static, and adds
    up to the length of the axis.

    >>> [part.tolist() for part in split(np.arange(5), num_outputs=2)]
    [[0, 1, 2], [3, 4]]
    """
    size = x.shape[axis_of(axis, x.ndim)]
    sizes = () if split is None else sizes_of(split, "split")
    given = f"split={list(sizes)} and num_outputs={num_outputs}"
    require(bool(sizes) == (num_outputs is None), given, "exactly one of them")
    if num_outputs is not None:
        fits = num_outputs >= 1 and (num_outputs <= 2**16 or num_outputs <= size)
        require(fits, f"num_outputs={num_outputs}", f"1 to {size}")
        part = (size + num_outputs - 1) // num_outputs
        sizes = (part,) * (num_outputs - 1) + (size - part * (num_outputs - 1),)
    require(sum(sizes) == size and sizes[-1] >= 0, given, f"parts that add up to {size}")
    return tuple(namespace(x).split(x, list(itertools.accumulate(sizes[:-1])), axis))


_split = plain(split)  # a parameter of the same name hides it below


@revision_of(split, since=2)
def split_by_outputs(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, output_count: int
) -> tuple[Array, ...]:
    """Before opset 18, the node's outputs give the number of parts, which must then be equal."""
    if split is not None and np.size(split):
        require(np.size(split) == output_count, f"{np.size(split)} sizes", f"{output_count}, one an output")
        return _split(x, split, axis=axis)
    parts = _split(x, axis=axis, num_outputs=output_count)
    require(parts[0].shape == parts[-1].shape, f"{x.shape[axis]} elements", f"a multiple of {output_count}")
    return parts


@operator("Tile", since=6, static=("repeats",), folds=True, rearranges=True)
def tile(x: Tensor, repeats: Ints) -> Array:
    """Lay `repeats[i]` copies of `x` along each axis i.

    `repeats` is static, and has one count for every axis.

    >>> tile(np.array([[1, 2]]), [2, 2]).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    counts = sizes_of(repeats, "repeats")
    require(len(counts) == x.ndim, f"repeats={list(counts)}", f"one for each of the {x.ndim} axes")
    return in_float32(lambda x: namespace(x).tile(x, counts), x)


def _block_permutation(x: Tensor, blocksize: int, mode: BlockOrder) -> tuple[int, ...]:
    """Where batch, channel, row, row in the block, column and column in the block lie in the deep layout."""
    require_rank(x, "x", 4)
    require(blocksize >= 1, f"blocksize={blocksize}", "1 or more")
    one_of(mode, "mode", get_args(BlockOrder))
    return (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)


@operator("DepthToSpace", folds=True)
def depth_to_space(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Array:
    """Spread channels over blocks: (N, C * b * b, H, W) -> (N, C, H * b, W * b). "CRD" is pixel shuffle.

    With `b = blocksize`, the channel axis is read as (b, b, C) in the `mode` "DCR", and as (C, b, b) in
    "CRD".

    >>> depth_to_space(np.arange(4).reshape(1, 4, 1, 1), blocksize=2).tolist()
    [[[[0, 1], [2, 3]]]]
    """
    order, b = _block_permutation(x, blocksize, mode), blocksize
    n, depth, h, w = x.shape
    require(depth % b**2 == 0, f"{depth} channels", f"a multiple of {b**2}")
    c = depth // b**2
    deep = x.reshape((n, b, b, c, h, w) if mode == "DCR" else (n, c, b, b, h, w))
    return cast(Array, deep.transpose(order).reshape(n, c, h * b, w * b))


@operator("SpaceToDepth", folds=True)
def space_to_depth(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Array:
    """The inverse of `depth_to_space`: (N, C, H * b, W * b) -> (N, C * b * b, H, W).

    With `b = blocksize`, the new channels are ordered (b, b, C) in the `mode` "DCR", and (C, b, b) in
    "CRD".

    >>> space_to_depth(np.zeros((1, 3, 4, 6)), blocksize=2).shape
    (1, 12, 2, 3)
    """
    order, b = _block_permutation(x, blocksize, mode), blocksize
    n, c, h, w = x.shape
    require(h % b == 0 and w % b == 0, f"an image of {h} by {w}", f"multiples of {b}")
    deep = x.reshape(n, c, h // b, b, w // b, b).transpose(np.argsort(order).tolist())
    return cast(Array, deep.reshape(n, c * b * b, h // b, w // b))


@operator("Trilu", since=14, folds=True)
def trilu(x: Tensor, k: ArrayLike | None = None, *, upper: int = 1) -> Array:
    """Keep the upper or lower triangle of each matrix, from the diagonal `k` above the main one.

    For x: (..., rows, columns), an element stays if `column - row >= k`, or with `upper=0` if
    `column - row <= k`. The others become 0. `k` is one integer, by default 0, and may be traced.

    >>> trilu(np.array([[1, 2], [3, 4]]), 1).tolist()
    [[0, 2], [0, 0]]
    """
    require_rank(x, "x", 2, or_more=True)
    xp = namespace(x, k)
    diagonals = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    edge = 0 if k is None else converted(one_element(k, "k"), np.int64)
    kept = diagonals >= edge if flag(upper, "upper") else diagonals <= edge
    return in_float32(lambda x: xp.where(kept, x, blank(x)), x)


def _check_lengths(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> None:
    one_of((batch_axis, time_axis), "(batch_axis, time_axis)", ((0, 1), (1, 0)))
    shape, found = np.shape(x), np.shape(sequence_lens)
    require(len(shape) >= 2, f"x of shape {shape}", "rank 2 or more")
    require(found == (shape[batch_axis],), f"sequence_lens of shape {found}", f"({shape[batch_axis]},)")
    check_positions(sequence_lens, shape[time_axis] + 1, "length")


@operator("ReverseSequence", since=10, folds=True, check=_check_lengths)
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    """Reverse the first `sequence_lens[i]` steps of each sequence i, and leave the rest in place.

    `x` is (time, batch, ...), or (batch, time, ...) with `batch_axis=0, time_axis=1`. `sequence_lens` is
    (batch,), and may be traced.

    >>> reverse_sequence(np.array([[1, 2, 3]]), np.array([2]), batch_axis=0, time_axis=1).tolist()
    [[2, 1, 3]]
    """
    require_integers(sequence_lens, "sequence_lens")
    xp = namespace(x, sequence_lens)
    lengths = xp.expand_dims(converted(sequence_lens, np.int64), time_axis)
    steps = xp.expand_dims(xp.arange(x.shape[time_axis]), batch_axis)
    sources = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return taken_along(x, sources.reshape(sources.shape + (1,) * (x.ndim - 2)), time_axis)
