"""Where ONNX Runtime's kernels are not JAX's: empty axes, sizes that were ruled out, and missing types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonnx
from jaxonnx import ops
from tests.export.checking import assert_exports, assert_same, checked, in_onnxruntime, op_types
from tests.support import assert_close, normal


def test_a_sigmoid_keeps_its_digits_and_its_gradient():
    x = np.float32([-200, -80, -20, -17, -3, 0, 2, 200])
    model, expected = jaxonnx.export(jax.nn.sigmoid, x), 1 / (1 + np.exp(-x.astype(float)))
    assert_close(in_onnxruntime(model, x), [expected], 1e-6, 1e-38)
    assert_close(jax.grad(lambda x: model(x).sum())(x), expected * (1 - expected), 1e-6, 1e-7)
    assert op_types(jaxonnx.export(jax.nn.silu, x)) == ["Sigmoid", "Mul"]


def test_window_sums_are_whole_and_scatters_keep_nan():
    def function(mask, values):
        counts = lax.reduce_window(mask, 0.0, lax.add, (7, 7), (1, 1), "SAME")
        segments = np.array([0, 0, 1, 1, 2])
        return counts, jax.ops.segment_max(values, segments, 4), values.at[segments].min(values[::-1])

    mask, values = (normal(9, 12) > 0).astype(np.float32), np.float32([1, np.nan, np.nan, 2, 3])
    assert_exports(function, mask, values, opsets=[22], tolerance=0)


@pytest.mark.sweep_except("free")
@pytest.mark.parametrize("length", ["free", 1])
def test_reductions_windows_and_scans_of_nothing(length):
    def function(x):
        rest = x[:, 1:]
        whole = rest.astype(np.int8)
        return (
            (rest.sum(1), rest.mean(1), rest.max(1, initial=-np.inf), rest.argmax(0), rest @ rest.T),
            ((rest > 0).any(1), (rest > 0).all(1), whole.max(1, initial=-128), whole.prod(1)),
            lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID"),
            lax.reduce_window(rest[None], -np.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME"),
            lax.reduce_window(rest, 0.0, lax.add, (1, 3), (1, 1), "VALID"),
            lax.scan(lambda total, item: (total + item, total), x[:, 0], rest.T),
        )

    model = jaxonnx.export(function, (2, length))
    for x in [normal(2, 1), normal(2, 5)] if length == "free" else [normal(2, 1)]:
        assert_same(model, [x], jax.jit(function)(x))


@pytest.mark.parametrize(
    ("shapes", "constraints", "right", "wrong"),
    [
        (["n"], ["n <= 5"], [5], [6]),
        (["n"], ["n >= 3"], [3], [2]),
        (["n"], ["mod(n, 3) == 0"], [6], [7]),
        (["2*n"], [], [6], [5]),
        (["n + 2"], [], [3], [2]),
        (["in", "in"], [], [3, 3], [3, 1]),
        (["2*n", "n"], [], [6, 3], [6, 4]),
        (["n", "n + m"], [], [3, 4], [3, 3]),
        (["n", "m"], ["n >= m"], [3, 3], [3, 4]),
    ],
    ids=str,
)
def test_a_file_fails_for_sizes_that_were_ruled_out(shapes, constraints, right, wrong):
    scope = jax.export.SymbolicScope(constraints)
    specs = [jax.export.symbolic_shape(shape, scope=scope) for shape in shapes]
    model = jaxonnx.export(lambda *arrays: [x.mean() for x in arrays], *specs)
    assert_close(in_onnxruntime(model, *map(normal, right)), [normal(size).mean() for size in right])
    with pytest.raises(Exception, match="check of input sizes"):
        in_onnxruntime(model, *map(normal, wrong))
    with pytest.raises(jaxonnx.Error):
        model(*map(normal, wrong))


def test_the_mean_of_nothing_under_a_free_batch():
    assert_exports(lambda x: (x[:, 2:].mean(1), ops.reduce_mean(x[:, 2:], [1])), ("n", 2), sizes=[3])


def test_reflecting_and_wrapping_a_free_axis():
    def function(x):
        return [jnp.pad(x, [(0, 0), (1, 2)], mode) for mode in ("wrap", "reflect", "symmetric")]

    model = jaxonnx.export(function, ("n", "time"))
    for x in normal(1, 3), normal(2, 7):
        assert_same(
            model, [x], [np.pad(x, [(0, 0), (1, 2)], mode) for mode in ("wrap", "reflect", "symmetric")]
        )
    with pytest.raises(Exception, match="time >= 3"):
        in_onnxruntime(model, normal(1, 2))


@pytest.mark.parametrize(("dtype", "since"), [(jnp.float8_e5m2, 19), (jnp.int4, 21)])
def test_a_narrow_table_stays_narrow_in_the_file(dtype, since):
    values = np.arange(-3, 3, dtype=np.float32).reshape(3, 2)
    table, ids = jnp.asarray(values.astype(dtype)), np.int32([2, 0])

    def function(ids):
        return jnp.concatenate([table[ids], table.T[:, :2]]).astype(np.float32)

    model = jaxonnx.export(function, ids)
    assert_same(model, [ids], [np.concatenate([values[ids], values.T[:, :2]])])
    assert [t.dims for t in checked(model).graph.initializer if t.name == "table"] == [[3, 2]]
    with pytest.raises(jaxonnx.UnsupportedError, match=rf"Export with opset={since}\n.*table\[ids\]"):
        jaxonnx.export(function, ids, opset=17)


@pytest.mark.sweep_except("uint16")
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "bfloat16"])
def test_operators_on_types_that_onnx_runtime_lacks(dtype):
    def function(x, grid):
        x = x.astype(dtype)
        results = [
            ops.grid_sample(x, grid, mode="nearest"),
            ops.max_pool(x, kernel_shape=[2, 2]),
            ops.relu(x),
        ]
        results += [ops.depth_to_space(x, blocksize=2), ops.reduce_prod(x, [1]), ops.top_k(x, 2)[0]]
        return [y.astype(np.float32) for y in results]

    x = np.abs(normal(1, 4, 2, 3) * (1000 if dtype == "int32" else 3)).round()
    assert_exports(function, x, normal(1, 2, 2, 2), opsets=[22], tolerance=1e-2 if dtype == "bfloat16" else 0)


def test_operators_that_onnx_runtime_takes_only_in_part():
    def function(x):
        counts = ops.average_pool((x * 9000).astype(np.int16), kernel_shape=[2, 2])  # which divides in int64
        return counts, ops.lrn(x, size=2), ops.pad(x, [0, 0, 5, 0, 0, 0, 0, 1], mode="reflect")

    assert_exports(function, (1, 3, 3, 3), opsets=[22])


def test_the_default_opset_is_one_that_onnx_runtime_runs():
    x = normal(2, 3, 4, 4)
    model = jaxonnx.export(ops.global_lp_pool, x)
    assert_same(model, [x], [np.sqrt((x**2).sum((2, 3), keepdims=True))])
    assert [checked(m).opset_import[0].version for m in (model, jaxonnx.export(ops.relu, x))] == [21, 22]
