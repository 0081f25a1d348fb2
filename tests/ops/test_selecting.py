"""NonMaxSuppression and NonZero, on the host and with a fixed size."""

import functools
import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxonnx
from jaxonnx import ops
from jaxonnx._kernels import suppression
from tests.support import count_compilations, node_model, normal, run_onnxruntime


def detections(kind, items=2, classes=3, count=700, seed=0):
    """Boxes and scores. Scores are coarse, so that many tie, at zeros of both signs too."""
    rng = np.random.default_rng(seed)
    low, size = rng.uniform(0, 300, (items, count, 2)), rng.uniform(5, 60, (items, count, 2))
    if kind == "crowded":
        low, size = low // 100 * 100 + rng.normal(0, 3, low.shape), size / 10 + 50
    if kind == "on a grid":  # many overlaps equal the limit, and some boxes are empty or reversed
        low, size = low // 30, size // 10 - 1
    if kind == "chained":  # each suppresses the next, which then no longer suppresses its own next
        low, size = np.arange(count)[:, None] * [1, 0] + 0 * low, 0 * size + 4
    scores = rng.normal(size=(items, classes, count)).round(1)
    if kind == "chained":
        scores[:, 0] = 1
    scores[:, -1, 5:] -= 9  # one class has few candidates
    return np.concatenate([low, low + size], 2).astype(np.float32), scores.astype(np.float32)


def selected_by_onnxruntime(boxes, scores, most, limit, least, **attributes):
    limits = [np.int64([most]), np.float32([limit]), *([] if least is None else [np.float32([least])])]
    return run_onnxruntime(*node_model("NonMaxSuppression", [boxes, scores, *limits], **attributes))[0]


def padded(rows, size):
    return np.concatenate([rows, np.full((size, rows.shape[1]), -1)])[:size]


KINDS = ["scattered", "crowded", "on a grid", "chained"]
LIMITS = [(2**63 - 1, 0.5, None), (40, 0.5, -0.1), (3, 0.0, 0.3), (300, 1.0, 0.0), (50, 0.25, 1.5)]
LIMITS += [(0, 0.5, 0.0), (-1, 0.5, 0.0), (10, 0.5, 99.0)]


@pytest.mark.parametrize("kind", KINDS)
def test_selections_equal_onnxruntime_s(kind):
    boxes, scores = detections(kind)
    for limits in LIMITS:
        expected = selected_by_onnxruntime(boxes, scores, *limits)
        np.testing.assert_array_equal(ops.non_max_suppression(boxes, scores, *limits), expected)


def test_selections_among_as_many_boxes_as_a_detector_has():
    boxes, scores = detections("scattered", 1, 80, 8400)
    assert (scores > 2.5).sum() < suppression._SORTED_AT_ONCE < (scores > 1).sum()
    for limits in [(20, 0.3, 2.5), (300, 0.45, 1.0), (100, 0.45, -1.0)]:
        expected = selected_by_onnxruntime(boxes, scores, *limits)
        np.testing.assert_array_equal(ops.non_max_suppression(boxes, scores, *limits), expected)


def test_a_class_that_its_best_boxes_do_not_fill_goes_on_to_the_rest():
    boxes, scores = detections("crowded", count=2000)
    scores[0, 1] += 5 * (boxes[0, :, :2] < 50).all(1)  # all its best are on one object
    assert scores.shape[2] > suppression._SURPLUS * (3 * 4 + 24)
    expected = selected_by_onnxruntime(boxes, scores, 4, 0.3, None)
    assert len(expected) == 2 * 3 * 4
    np.testing.assert_array_equal(ops.non_max_suppression(boxes, scores, 4, 0.3), expected)
    scores[1, 0, ::2] = np.nan
    expected = selected_by_onnxruntime(boxes, np.nan_to_num(scores, nan=-99), 4, 0.3, None)
    np.testing.assert_array_equal(ops.non_max_suppression(boxes, scores, 4, 0.3), expected)


def test_the_end_of_a_crowd_does_not_fill_memory():
    """Windows widen over the first heap of boxes. All of the second survive it, and overlap each other."""
    places = np.repeat([0, 10, 20, 30], [700, 3000, 1, 1])
    boxes, scores = np.float32([places[:, None] + [0, 0, 1, 1]]), -np.float32([[np.arange(3702)]])
    tracemalloc.start()
    rows = ops.non_max_suppression(boxes, scores, 9999, 0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows[:, 2].tolist() == [0, 700, 3700, 3701]
    assert peak < 60e6


def test_doubles_are_ranked_as_doubles_and_nan_comes_last():
    apart = np.arange(4.0)[None, :, None] * 2 + [0, 0, 1, 1]
    for scores in (np.array([np.nan, 1, 1 + 1e-12, -np.inf]), np.float32([-np.nan, 1, np.inf, -np.inf])):
        assert ops.non_max_suppression(apart, scores[None, None], 9)[:, 2].tolist() == [2, 1, 3, 0]


@pytest.mark.tuned
def test_a_fixed_size_gives_the_same_selections_with_traced_limits():
    select = jax.jit(functools.partial(ops.non_max_suppression_with_count, size=1500))
    for kind in KINDS:
        boxes, scores = detections(kind)
        for most, limit, least in LIMITS:
            expected = selected_by_onnxruntime(boxes, scores, most, limit, least)
            rows, count = select(boxes, scores, min(most, 999), limit, -99.0 if least is None else least)
            assert count == len(expected)
            np.testing.assert_array_equal(rows, padded(expected, 1500))


def test_a_fixed_size_under_vmap_and_shard_map_counts_past_the_size():
    boxes, scores = detections("crowded", count=300)
    scores[0, 0, 7] = -np.inf

    def select(boxes, scores):
        limits = np.int64([2**63 - 1]), np.float32([0.8])
        return ops.non_max_suppression_with_count(
            boxes[None], scores[None], *limits, size=9, center_point_box=1
        )

    mesh, spec = Mesh(np.array(jax.devices()[:2]), ("items",)), PartitionSpec("items")
    sharded = jax.shard_map(jax.vmap(select), mesh=mesh, in_specs=spec, out_specs=spec)
    for b, s, rows, count in zip(boxes, scores, *map(np.asarray, jax.jit(sharded)(boxes, scores))):
        expected = selected_by_onnxruntime(b[None], s[None], 999, 0.8, None, center_point_box=1)
        assert count == len(expected) > 9
        np.testing.assert_array_equal(rows, expected[:9])


def test_nothing_to_select_from():
    boxes, scores = np.zeros((1, 0, 4), np.float32), np.zeros((1, 2, 0), np.float32)
    assert ops.non_max_suppression(boxes, scores, 5).shape == (0, 3)
    assert [y.tolist() for y in ops.non_max_suppression_with_count(boxes, scores, 5, size=1)] == [
        [[-1] * 3],
        0,
    ]


def test_gradients_pass_through_what_the_rows_pick():
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]])

    def total(scores):
        rows, count = ops.non_max_suppression_with_count(boxes, scores, 5, 0.5, size=3)
        return scores[tuple(rows.T)].sum(where=np.arange(3) < count)

    assert jax.jit(jax.grad(total))(np.float32([[[0.8, 0.9, 0.7]]])).tolist() == [[[0, 1, 1]]]


@pytest.mark.parametrize(
    ("x", "size"),
    [
        (normal(3, 4, 2) > 0, 30),
        (np.int8([[0, -3, 1], [2, 0, 0]]), 2),
        (np.float32([-0.0, np.nan, 1e-42, 0, -1]), 4),
        (np.float16(3), 2),
        (np.zeros((2, 0), np.float32), 2),
        (np.ones(2, np.float32), 0),
    ],
)
def test_non_zero_with_count_matches_numpy(x, size):
    both = np.stack([x, np.zeros_like(x)])
    found = jax.jit(jax.vmap(functools.partial(ops.non_zero_with_count, size=size)))(both)
    for item, indices, count in zip(both, *map(np.asarray, found)):
        assert count == np.count_nonzero(item)
        np.testing.assert_array_equal(indices, padded(np.argwhere(item), size).T)


def test_both_lower_for_cuda_and_tpu_with_a_free_batch():
    def both(boxes, scores):
        rows = ops.non_max_suppression_with_count(boxes, scores, 5, 0.5, size=4)
        return rows[0], ops.non_zero_with_count(scores, size=4)[0]

    specs = jax.export.symbolic_args_specs(detections("scattered", count=9), "n, ...")
    exported = jax.export.export(jax.jit(both), platforms=("cuda", "tpu"))(*specs)
    assert [y.shape for y in exported.out_avals] == [(4, 3), (3, 4)]


@pytest.mark.parametrize(
    ("limits", "size", "message"),
    [
        ((5, 1.5), 3, "iou_threshold=1.5"),
        ((5, 0.5, np.ones(2)), 3, "score_threshold of shape"),
        ((5, 0.5), -1, "size=-1"),
        ((5, 0.5), 2.5, "size=2.5"),
    ],
)
def test_bad_limits_are_refused(limits, size, message):
    with pytest.raises(jaxonnx.InvalidError, match=message):
        ops.non_max_suppression_with_count(*detections("scattered", count=9), *limits, size=size)


def test_a_new_count_compiles_nothing():
    boxes, scores = detections("scattered", count=50)
    masks = [scores[0, 0] > least for least in (0, 0.5, 1)]
    boxes, scores, row = jax.device_put((boxes, scores, scores[0, 0]))
    with count_compilations() as compilations:
        for least, mask in enumerate(masks):
            ops.non_max_suppression(boxes, scores, 50, 0.5, least)
            ops.unique(ops.compress(row, mask))
            assert ops.non_zero(mask).shape == (1, mask.sum())
    assert compilations == []
