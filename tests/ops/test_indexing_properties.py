"""Pad, Slice, the gathers and the scatters against independent runtimes, over random attributes."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_close, node_model, normal, run_onnxruntime, run_ours, run_reference

SIZES = st.sampled_from([3, 2, 4, 1, 3, 0])
SHAPES = st.lists(SIZES, min_size=1, max_size=3).map(tuple)
REDUCTIONS = st.sampled_from(["mul", "none", "add", "max", "min", "mean"])


def check(oracle, op_type, inputs, **options):
    """Compare twice: compiled from fed inputs, and folded from stored ones."""
    expected = oracle(*node_model(op_type, inputs, **options))
    assert_close(run_ours(*node_model(op_type, inputs, **options)), expected)
    floats = [i for i, x in enumerate(inputs) if x is not None and x.dtype.kind == "f"]
    if options.get("reduction") != "mean":
        # Stored floats would be parameters, which never fold.
        inputs = [(x * 4).astype(np.int64) if i in floats else x for i, x in enumerate(inputs)]
        stored = node_model(op_type, inputs, stored=range(len(inputs)), **options)
        assert_close(run_ours(*stored), oracle(*node_model(op_type, inputs, **options)))


def axis_in(data, shape):
    return data.draw(st.integers(-len(shape), len(shape) - 1))


def some_axes(data, shape):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    return np.array([axis - len(shape) * data.draw(st.booleans()) for axis in axes])


def generator(data):
    return np.random.default_rng(data.draw(st.integers(0, 2**16)))


def indices_into(data, size, shape):
    return generator(data).integers(-size, max(size, 1), shape)


@given(st.data(), SHAPES, st.sampled_from(["reflect", "constant", "edge", "wrap"]))
def test_pad(data, shape, mode):
    axes, widths = some_axes(data, shape), []
    mode = mode if all(shape) else "constant"
    for size in (shape[axis] for axis in axes):
        # ONNX Runtime mirrors only once, and only what is left after cropping.
        crop = data.draw(st.integers(0, max(size - 1, 0)))
        added = st.integers(0, size - crop - 1 if mode == "reflect" else 5)
        widths.append(data.draw(st.permutations([-crop or data.draw(added), data.draw(added)])))
    value = np.array(1.5, np.float32) if mode == "constant" else None
    check(run_onnxruntime, "Pad", [normal(*shape), np.array(widths).T.ravel(), value, axes], mode=mode)


def test_pad_reflects_more_than_once():
    (y,) = run_ours(*node_model("Pad", [np.float32([1, 2, 3]), [4, 3]], mode="reflect"))
    assert y.tolist() == [1, 2, 3, 2, 1, 2, 3, 2, 1, 2]


@given(st.data(), SHAPES)
def test_slice(data, shape):
    axes = some_axes(data, shape)
    bounds = st.integers(-6, 6) | st.sampled_from([-(2**63), 2**40])
    starts, ends, steps = (
        np.array([data.draw(values) for _ in axes])
        for values in (bounds, bounds, st.sampled_from([1, -1, 2, -3, 9]))
    )
    check(run_onnxruntime, "Slice", [normal(*shape), starts, ends, axes, steps])


@given(st.data(), SHAPES, st.lists(SIZES, max_size=2))
def test_gather(data, shape, outer):
    axis = axis_in(data, shape)
    indices = indices_into(data, shape[axis], outer if shape[axis] else [*outer, 0])
    check(run_onnxruntime, "Gather", [normal(*shape), indices], axis=axis)


def elementwise_indices(data, shape, axis, distinct=False):
    outer = [data.draw(st.sampled_from([n, n, n // 2])) for n in shape]
    if distinct:
        order = generator(data).random(
            [shape[axis] if i == axis % len(shape) else n for i, n in enumerate(outer)]
        )
        return order.argsort(axis).take(range(outer[axis]), axis) - shape[axis] // 2
    outer[axis] = data.draw(SIZES) if shape[axis] else 0
    return indices_into(data, shape[axis], outer)


@pytest.mark.sweep
@given(st.data(), SHAPES)
def test_gather_elements(data, shape):
    axis = axis_in(data, shape)
    check(
        run_onnxruntime, "GatherElements", [normal(*shape), elementwise_indices(data, shape, axis)], axis=axis
    )


def tuples_into(data, sizes, outer):
    outer = outer if all(sizes) else (*outer, 0)
    return np.stack([indices_into(data, size, outer) for size in sizes], -1)


@pytest.mark.sweep
@given(st.data(), SHAPES, st.lists(SIZES, max_size=2))
def test_gather_nd(data, shape, outer):
    batch = data.draw(st.integers(0, len(shape) - 1))
    end = data.draw(st.integers(batch + 1, len(shape)))
    indices = tuples_into(data, shape[batch:end], (*shape[:batch], *outer))
    check(run_reference, "GatherND", [normal(*shape), indices], batch_dims=batch, opset=29)


@pytest.mark.sweep
@given(st.data(), SHAPES, REDUCTIONS)
def test_scatter_elements(data, shape, reduction):
    axis = axis_in(data, shape)
    indices = elementwise_indices(data, shape, axis, distinct=reduction == "none")
    inputs = [normal(*shape), indices, normal(*indices.shape, seed=1)]
    check(run_reference, "ScatterElements", inputs, axis=axis, reduction=reduction, opset=29)


@given(st.data(), SHAPES, st.lists(SIZES, max_size=2), REDUCTIONS)
def test_scatter_nd(data, shape, outer, reduction):
    depth = data.draw(st.integers(1, len(shape)))
    indices = tuples_into(data, shape[:depth], outer)
    if reduction == "none":
        indices = np.unique(indices.reshape(math.prod(indices.shape[:-1]), depth) % shape[:depth], axis=0)
    inputs = [normal(*shape), indices, normal(*indices.shape[:-1], *shape[depth:], seed=1)]
    check(run_reference, "ScatterND", inputs, reduction=reduction, opset=29)
