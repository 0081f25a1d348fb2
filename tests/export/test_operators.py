"""A call of `jaxonnx.ops` or `jaxonnx.spatial` becomes ONNX's own node."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxonnx
from jaxonnx import ops, spatial
from tests.export.checking import OPSETS, assert_exports, assert_same, checked, integers, op_types
from tests.ops.cases import all_cases
from tests.support import assert_close, normal

CASES = [c for c in all_cases() if not isinstance(c.function, str) and c.operator.runs == "compiled"]
CASES = [case for case in CASES if "key" not in case.attributes and "key" not in case.operator.keywords]
# Opset 17 has neither these nor the nodes that their definitions need.
LATER = {"bit_cast": 26, "pack": 29, "unpack": 29, "dequantize_packed": 29}
LATER |= {f"bitwise_{name}": 18 for name in ("and", "or", "xor", "not")}
LATER |= {"scatter_elements-max": 18, "scatter_nd-min": 18}
NOT_IN_ONNXRUNTIME = {"global_lp_pool", "roi_align", "roi_align-max", "max_roi_pool"}
BY_DEFINITION = {
    "mod",
    "lrn",
    "pad-reflect",
    "bit_shift",
    "upsample",
    "scatter_elements-mean",
    "layer_normalization_with_statistics",
}


@pytest.mark.sweep_except(25)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_operator(case):
    function, arrays = case.of(case.traced)
    arrays = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
    expected, op_type, since = function(*arrays), case.operator.op_type, LATER.get(str(case), 0)
    if since:
        with pytest.raises(jaxonnx.UnsupportedError, match=f"opset 17 has no such {op_type}"):
            jaxonnx.export(function, *arrays, opset=17)
    for opset in [since] if since else OPSETS:
        model = jaxonnx.export(function, *arrays, opset=opset)
        if opset > 17 and case.operator.since <= opset and str(case) not in BY_DEFINITION:
            assert [
                name for name in op_types(model) if name == op_type or name not in ("Cast", "Reshape")
            ] == [op_type]
        if opset > 22 or str(case) in NOT_IN_ONNXRUNTIME:
            assert_close(jax.tree.leaves(jaxonnx.load(checked(model))(*arrays)), jax.tree.leaves(expected))
        else:
            assert_same(model, arrays, expected, 1e-4)


def test_a_spatial_transformer_is_two_nodes_and_its_batch_size():
    def function(x, theta):
        return ops.grid_sample(
            x, ops.affine_grid(theta, [x.shape[0], 1, 4, 3]), mode="cubic", align_corners=True
        )

    model = assert_exports(function, ("n", 2, 5, 6), ("n", 2, 3))
    # The rest checks that the two inputs have one batch size.
    assert op_types(model)[:5] == ["Shape", "Concat", "AffineGrid", "GridSample", "Unsqueeze"]
    assert op_types(model)[5:] == ["Shape", "Sub", "Abs", "ReduceSum", "Gather"]
    early = op_types(jaxonnx.export(function, ("n", 2, 5, 6), ("n", 2, 3), opset=17))
    assert "GridSample" in early and "AffineGrid" not in early


def test_numbers_indices_and_layouts_around_operators():
    def function(x, i):
        pooled, where = ops.max_pool_with_indices(x, kernel_shape=[2, 2])
        return (
            (
                pooled,
                where + 1,
                ops.gather_nd(x, i % 2),
                ops.arg_max(x, axis=1),
                ops.top_k(x, 2),
                ops.shape(x),
            ),
            (ops.add(x, 1), ops.clip(x, 0, 0.5), ops.where(x > 0, 1.0, x), ops.relu(x.transpose(0, 2, 3, 1))),
            (
                ops.reduce_mean(x, 1),
                ops.cast(x * 9, to=np.int64),
                ops.dropout(x, 0.5),
                ops.swish(ops.mul(2, x)),
            ),
            (ops.reshape(x, [x.shape[0] * 2, -1]), ops.split(x, axis=3, num_outputs=2), ops.mod(x, 0.75)),
        )

    assert_exports(function, ("n", 2, 4, 5), integers(3, 2))


@pytest.mark.sweep
def test_operators_under_vmap():
    w, image = jnp.asarray(normal(3, 2, 2, 2)), jnp.asarray(normal(1, 2, 4, 5))

    def one(x, theta):
        grid = ops.affine_grid(theta[None], [1, 2, 3, 3])
        features = ops.max_pool(ops.relu(ops.conv(x[None], w)), kernel_shape=[2, 2])
        others = ops.softmax(x, axis=0), ops.add(theta[0, 0], w), ops.gemm(theta, theta, trans_b=1)
        return features, ops.grid_sample(image, grid), others, ops.resize(x[None], None, None, [1, 2, 8, 5])

    model = assert_exports(jax.vmap(one), ("n", 2, 4, 5), ("n", 2, 3))
    assert {"AffineGrid", "GridSample", "Conv", "MaxPool", "Softmax", "Resize"} <= set(op_types(model))
    assert "Scan" not in op_types(model)
    twice = jax.vmap(jax.vmap(one, (1, None)), out_axes=1)
    assert_exports(twice, ("n", 2, 3, 4, 5), ("n", 2, 3), opsets=[22])
    # These have no axis to spare, so they run in a loop.
    in_loop = jax.vmap(
        lambda x: (ops.conv(image, x[None, :, :2]), ops.max_pool_with_indices(x[None], kernel_shape=[2, 2]))
    )
    assert op_types(assert_exports(in_loop, ("n", 2, 4, 5))).count("Scan") == 2


def test_operators_in_loops_and_gradients():
    def function(x):
        looped = jax.lax.scan(lambda y, _: (jax.checkpoint(ops.softsign)(y), None), x, length=2)[0]
        return looped, jax.grad(lambda x: ops.softsign(x).sum())(x)

    assert "Softsign" in onnx.printer.to_text(checked(assert_exports(function, ("n", 3))))


def test_tracing_for_export_leaves_jit_s_cache_alone():
    function, x = jax.jit(lambda x: ops.hard_swish(x)), normal(3)
    before = function(x)
    assert op_types(jaxonnx.export(function, x)) == ["HardSwish"]
    assert "recorded" not in str(jax.make_jaxpr(function)(x))
    np.testing.assert_array_equal(function(x), before)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_sampling(mode):
    def function(x, points):
        far, halves = points * 6, jnp.round(points * 12) / 2  # ties, for the nearest pixel
        paddings = itertools.product(
            [far, halves], ["zeros", "border", "reflection", "wrap", ("border", "mirror")]
        )
        filled = spatial.sample(x, far, np.float32([2, np.nan]), mode=mode, padding_mode="constant")
        return filled, [spatial.sample(x, p, mode=mode, padding_mode=padding) for p, padding in paddings]

    model = assert_exports(function, ("n", 2, 5, 6), ("n", 30, 2), tolerance=2e-5)
    assert op_types(model).count("GridSample") >= 8


@pytest.mark.sweep
def test_sampling_in_other_ranks_layouts_and_types():
    def function(x, flow):
        volume, labels = x.reshape(-1, 1, 2, 4, 5), (x * 20).astype(np.uint8)
        return (
            (spatial.warp(x, flow, channels_last=True), spatial.compose(flow, flow)),
            (spatial.sample(x[:, 0], flow[..., :1]), spatial.sample(volume, flow[:1, 0, :3].mT + 1)),
            spatial.warp(labels, jnp.round(flow * 2) / 2, channels_last=True),
            spatial.sample(x, flow * 1e12, channels_last=True),
        )

    assert_exports(function, ("n", 4, 5, 2), ("n", 4, 5, 2))


def test_a_warp_is_little_more_than_grid_sample():
    model = assert_exports(spatial.warp, (3, 2, 4, 5), (3, 4, 5, 2))
    assert op_types(model).count("GridSample") == 1 and len(model.nodes) <= 4
    assert_exports(spatial.warp, ("n", 2, "height", "w"), ("n", "height", "w", 2))


@pytest.mark.parametrize("mean", [lambda x: ops.mean(x, x), ops.global_average_pool, ops.reduce_mean])
def test_means_of_large_integers_do_not_wrap(mean):
    x = np.full((1, 1, 2, 2), 2**31 - 1, np.int32)
    assert (np.asarray(mean(x)) == 2**31 - 1).all()
    assert_same(jaxonnx.export(mean, x), [x], mean(x), 0)


def test_a_random_operator_is_refused_with_a_remedy():
    with pytest.raises(jaxonnx.UnsupportedError, match=r"RandomNormalLike takes no key.*`jax\.random`"):
        jaxonnx.export(lambda x: ops.random_normal_like(x, key=jax.random.key(0)), (2,))
