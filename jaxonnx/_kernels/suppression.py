"""Greedy suppression of overlapping boxes.

The definition: go through a class's boxes from the best score down, the earlier first among equals, and keep
each that overlaps no kept one by more than a limit. A step for each box is too slow in NumPy and in XLA, so
both formulations take a window of the best remaining boxes from every class at once.

`corners` are (4, ...): the low corner's two coordinates, then the high corner's.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, namespace, varying_like

_PAIRS_A_ROUND = 2**17  # on the host, testing so many pairs takes as long as a round's overhead
_MOST_PAIRS = 2**22  # in one round's table
_MOST_OVER_AIM = 2  # a round tests at most this many times as many boxes as it aimed for
_SORTED_AT_ONCE = 2**14  # scores; larger temporaries leave the cache, and cost page faults
_SURPLUS = 3  # with this many times more candidates than needed, only the best are sorted at first
_SAMPLE_STEP = 101
_COMPILED_WINDOW = 256


def _overlap(a: Any, b: Any) -> Any:
    """Intersection over union. Two empty boxes give NaN, which is past no limit."""
    xp = namespace(a, b)

    def area(width: Any, height: Any) -> Any:
        # The outer maximum keeps XLA from fusing the product into a sum, which would round differently.
        return xp.maximum(xp.maximum(width, 0) * height, 0)

    shared = area(*(xp.minimum(a[i + 2], b[i + 2]) - xp.maximum(a[i], b[i]) for i in (0, 1)))
    return shared / (area(a[2] - a[0], a[3] - a[1]) + area(b[2] - b[0], b[3] - b[1]) - shared)


# On the host, where the result may have any length.


def select_boxes(
    corners: np.ndarray, scores: np.ndarray, most: int, limit: float, least: float | None
) -> np.ndarray:
    """The rows (item, class, box) that are kept, for `corners` (4, N, M) and `scores` (N, C, M)."""
    if most <= 0 or scores.size == 0:
        return np.zeros((0, 3), np.int64)
    passes = np.ones(scores.shape, bool) if least is None else scores > least
    items, classes, boxes = scores.shape
    groups = 3 * most + 24
    # The shortcut below reads every score again, which costs as much as sorting a sixteenth of them.
    if boxes < groups or _rough_count(passes) < max(_SURPLUS * groups * items * classes, scores.size // 16):
        return _select_among(corners, scores, passes, most, limit)
    # Sorting would take most of the time, so first try the boxes that beat the best of half the groups.
    best = scores[..., : boxes - boxes % groups].reshape(items, classes, groups, -1).max(3)
    are_good = scores >= np.partition(best, groups // 2)[..., groups // 2, None]
    rows = _select_among(corners, scores, passes & are_good, most, limit)
    lanes = rows[:, 0] * classes + rows[:, 1]
    is_short = np.bincount(lanes, minlength=items * classes) < most
    if not is_short.any():
        return rows
    again = _select_among(corners, scores, passes & is_short.reshape(items, classes, 1), most, limit)
    rows = np.concatenate([rows[~is_short[lanes]], again])
    return rows[np.argsort(rows[:, 0] * classes + rows[:, 1], stable=True)]


def _rough_count(passes: np.ndarray) -> int:
    """From a sample, which is enough to choose between ways that give one result."""
    step = 1 if passes.size <= _SORTED_AT_ONCE else _SAMPLE_STEP
    return int(np.count_nonzero(passes.ravel()[::step])) * step


def _select_among(
    corners: np.ndarray, scores: np.ndarray, passes: np.ndarray, most: int, limit: float
) -> np.ndarray:
    """`select_boxes` among those that `passes` marks.

    A lane is one class of one item. In each round, every lane takes its next best boxes, drops those that
    overlap a kept one, and tests the survivors against each other.
    """
    items, classes, boxes = scores.shape
    ranked, passed = _ranked(scores.reshape(-1, boxes), passes.reshape(-1, boxes))
    # The last box pads the tables below, and overlaps nothing.
    table = np.concatenate([corners.reshape(4, -1), np.full((4, 1), np.nan, corners.dtype)], 1)
    padding, ends = items * boxes, passed.cumsum()
    taken, most = ends - passed, min(most, int(passed.max()))
    kept, counts = np.full((items * classes, most), padding), np.zeros(items * classes, np.int64)
    survival, seen = 1.0, 6
    while (lanes := np.flatnonzero((taken < ends) & (counts < most))).size:
        earlier = kept[lanes, : counts[lanes].max()]
        # Survivors are tested in pairs, so aim for few of them. Where boxes crowd, that is a wide window.
        aim = min(math.sqrt(_PAIRS_A_ROUND / lanes.size) + 16, 1.1 * (most - counts[lanes].min()) + 4)
        width = min(
            aim / survival, 8 * seen, _MOST_PAIRS / (earlier.size + 1) + 1, (ends - taken)[lanes].max()
        )
        slots = taken[lanes, None] + np.arange(int(width))
        is_alive = slots < ends[lanes, None]
        window = np.where(
            is_alive, ranked.take(slots, mode="clip") + lanes[:, None] // classes * boxes, padding
        )
        used = slots.shape[1]
        if earlier.size:
            is_alive.flat[_overlapping(table, earlier, window, limit)[1]] = False
            if not is_alive.any():
                taken[lanes] += used
                survival, seen = 1 / (used + 1), seen + used
                continue
            # After a cluster, far more survive than expected. Some wait, or their pairs would fill memory.
            if is_alive.sum(1).max() > _MOST_OVER_AIM * aim:
                used = int((is_alive.cumsum(1).max(0) <= _MOST_OVER_AIM * aim).sum())
            window = _packed(window[:, :used], is_alive[:, :used], padding)
        winners = (window != padding) & _winners(table, window, limit)
        places = counts[lanes, None] + winners.cumsum(1) - 1
        winners &= places < most
        kept[lanes[winners.nonzero()[0]], places[winners]] = window[winners]
        gained = winners.sum(1)
        counts[lanes] += gained
        taken[lanes] += used
        survival, seen = (gained.max() + 1) / (used + 1), seen + used
    lanes = np.repeat(np.arange(items * classes), counts)
    return np.stack([*np.divmod(lanes, classes), kept[kept != padding] % boxes], 1)


def _ranked(scores: np.ndarray, passes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's columns that pass, best first and NaN last, and how many each row has."""
    step = max(1, len(scores) // (1 + _rough_count(passes) // _SORTED_AT_ONCE))
    parts = [_ranked_rows(scores[i : i + step], passes[i : i + step]) for i in range(0, len(scores), step)]
    columns, counts = map(np.concatenate, zip(*parts))
    return columns, counts


def _ranked_rows(scores: np.ndarray, passes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (rows, columns), passed = scores.shape, np.flatnonzero(passes)
    bounds = passed.searchsorted(np.arange(rows + 1) * columns)
    counts, values = bounds[1:] - bounds[:-1], 0 - scores.take(passed)  # which makes -0 equal to 0
    shift, index_type = (columns - 1).bit_length(), np.min_scalar_type(-columns)
    if scores.dtype != np.float32 or rows << shift > 2**31:
        return (passed[np.lexsort([values, passed // columns])] % columns).astype(index_type), counts
    # NumPy sorts integers that hold the row, the score and the column many times as fast.
    bits = values.view(np.int32)
    bits[np.isnan(values)] = 2**31 - 1
    keys = (bits ^ (bits >> 31 & 2**31 - 1)).astype(np.int64) << shift
    keys += passed
    keys += np.repeat(np.arange(rows) * (2 ** (32 + shift) - columns), counts)
    keys.sort()
    keys &= 2**shift - 1
    return keys.astype(index_type), counts


def _overlapping(table: np.ndarray, a: np.ndarray, b: np.ndarray, limit: float) -> tuple[Any, Any]:
    """The pairs from one row of `a` and of `b` whose boxes overlap too much, as flat positions in each."""
    if a.shape[1] > b.shape[1]:  # NumPy is fast along a long last axis
        return _overlapping(table, b, a, limit)[::-1]
    first, second = table.take(a, 1), table.take(b, 1)
    pairs = _near(first[..., None], second[:, :, None], limit)
    i = pairs // b.shape[1]
    j = pairs - (i - i // a.shape[1]) * b.shape[1]
    is_hit = _overlap(first.reshape(4, -1).take(i, 1), second.reshape(4, -1).take(j, 1)) > limit
    return i[is_hit], j[is_hit]


def _winners(table: np.ndarray, window: np.ndarray, limit: float) -> np.ndarray:
    """Which boxes of `window` no earlier winner in their row overlaps too much.

    Each box is compared with the next half of its row, wrapping round at the end, which tests each pair once.
    The rows are interleaved, so that NumPy compares the whole window in one long loop.
    """
    (rows, width), size = window.shape, window.size
    boxes = table.take(window.T.ravel(), 1)
    ring = np.concatenate([boxes, boxes], 1)
    strides = (ring.strides[0], rows * ring.itemsize, ring.itemsize)
    later = np.ndarray((4, width // 2, size), ring.dtype, ring, rows * ring.itemsize, strides)
    pairs = _near(boxes[:, None], later, limit)
    steps = pairs // size
    i = pairs - steps * size
    j = i + (steps + 1) * rows
    j -= (j >= size) * size
    is_hit = _overlap(boxes.take(i, 1), boxes.take(j, 1)) > limit
    return ~_beaten(np.minimum(i, j)[is_hit], np.maximum(i, j)[is_hit], (width, rows)).T


def _near(first: np.ndarray, second: np.ndarray, limit: float) -> np.ndarray:
    """The flat positions of the pairs that may overlap too much, for corners that broadcast.

    Such a pair shares more than `limit` of either's width and height. That rules out most by comparisons.
    """
    margins = (first[2:] - first[:2]) * (0.99 * limit)
    low, high = first[:2] + margins, first[2:] - margins
    is_near = low[0] <= second[2]
    is_near &= low[1] <= second[3]
    is_near &= high[0] >= second[0]
    is_near &= high[1] >= second[1]
    return is_near.ravel().nonzero()[0]


def _packed(window: np.ndarray, is_alive: np.ndarray, padding: int) -> np.ndarray:
    """Each row's live entries, moved to its front."""
    counts = is_alive.sum(1, keepdims=True)
    packed = np.full((len(window), max(counts.max(), 1)), padding)
    packed[np.arange(packed.shape[1]) < counts] = window[is_alive]
    return packed


def _beaten(better: np.ndarray, worse: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Which boxes lose to a better one that is itself kept, given all the pairs that overlap too much."""
    is_beaten = np.zeros(math.prod(shape), bool)
    while better.size:
        is_doubtful = np.zeros_like(is_beaten)
        is_doubtful[worse] = True
        is_beaten[worse[~is_doubtful[better]]] = True
        is_open = ~(is_beaten[better] | is_beaten[worse])
        better, worse = better[is_open], worse[is_open]
    return is_beaten.reshape(shape)


# In XLA, where the result has a fixed length.


def select_boxes_padded(
    corners: Array, scores: Array, most: Array | int, limit: Array | float, least: Array | None, size: int
) -> tuple[Array, Array]:
    """The first `size` rows of `select_boxes`, padded with -1, and how many there are in all."""
    if scores.size == 0:
        return jnp.full((size, 3), -1), jnp.array(0)
    # XLA ranks by bit pattern, which tells apart the signs of zero. -inf stands for a box that is out.
    keys = jnp.where(scores == 0, 0, jnp.fmax(scores, jnp.finfo(scores.dtype).min))
    keys = keys if least is None else jnp.where(scores > least, keys, -jnp.inf)
    select = jax.vmap(lambda c, k: _select_in_item(c, k, most, limit, max(size, 1)), (1, 0))
    kept, counts = (jax.lax.collapse(y, 0, 2) for y in select(corners, keys))
    ends, rows = counts.cumsum(), jnp.arange(size)
    lanes = jnp.zeros(size + 1, int).at[ends].add(1, mode="drop").cumsum()[:-1]  # how many end before a row
    boxes = kept[lanes, rows - (ends - counts)[lanes]].astype(int)
    found = jnp.stack([lanes // scores.shape[1], lanes % scores.shape[1], boxes], 1)
    return jnp.where(rows[:, None] < ends[-1], found, -1), ends[-1]


def _select_in_item(corners: Array, keys: Array, most: Any, limit: Any, size: int) -> tuple[Array, Array]:
    """For each class of `keys` (C, M), the first `size` boxes that are kept, and how many are in all."""
    classes = jnp.arange(len(keys))

    def is_open(keys: Array, counts: Array) -> Array:
        return (keys > -jnp.inf) & (counts < most)[:, None]

    def take_window(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        keys, kept, before = state
        best, window = lax.top_k(keys, jax.core.min_dim(_COMPILED_WINDOW, keys.shape[1]))
        boxes = corners[:, window]

        def keep_first(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            is_alive, winners, counts = state
            first, is_found = is_alive.argmax(1), is_alive.any(1)
            winners = winners.at[classes, counts - before].set(window[classes, first], mode="drop")
            counts += is_found.astype(int)
            is_alive &= ~(_overlap(boxes[:, classes, first, None], boxes) > limit) & (counts < most)[:, None]
            return is_alive & (jnp.arange(window.shape[1]) > first[:, None]), winners, counts

        start = varying_like((is_open(best, before), window, before), keys, corners, most, limit)
        _, winners, counts = lax.while_loop(lambda state: state[0].any(), keep_first, start)
        # A class's places past its count get other boxes, which its next window overwrites.
        places = before[:, None] + jnp.arange(window.shape[1])
        kept = kept.at[classes[:, None], places].set(winners, mode="drop")
        keys = keys.at[classes[:, None], window].set(-jnp.inf)

        def suppress_rest(step: Array, keys: Array) -> Array:
            is_hit = _overlap(corners[:, winners[:, step], None], corners[:, None]) > limit
            return jnp.where(is_hit & (step < counts - before)[:, None], -jnp.inf, keys)

        steps = jnp.where(is_open(keys, counts).any(1), counts - before, 0).max()
        return lax.fori_loop(0, steps, suppress_rest, keys), kept, counts

    start = keys, jnp.zeros((len(keys), size), np.int32), jnp.zeros(len(keys), int)
    start = varying_like(start, keys, corners, most, limit)
    return lax.while_loop(lambda state: is_open(state[0], state[2]).any(), take_window, start)[1:]
