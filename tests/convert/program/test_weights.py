"""A model's weights are its own, and checkpoints of them keep opening."""

import importlib
import io
import pickle

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxonnx
import jaxonnx.equinox
from jaxonnx._convert.program.summary import inspect_file
from tests.support import assert_close, normal, parse

PRODUCT = parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=np.ones((64, 64), np.float32))
EMBEDDING = parse(
    """g (int64[2] ids) => (float[2,3] y) { s = Cast<to=1>(scales)
    e = com.microsoft.GatherBlockQuantized<block_size=16>(codes, ids, s) y = MatMul(e, w) }""",
    codes=np.arange(32, dtype=np.uint8).reshape(4, 8),
    scales=np.float16([[1], [2], [3], [4]]),
    w=normal(16, 3),
)
IDS = np.array([3, 0])


def aligned_ones():
    """JAX shares host memory only if it starts at a multiple of 64 bytes."""
    memory = np.ones(64 * 64 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + 64 * 64].reshape(64, 64)


@pytest.mark.parametrize("group", ["params", "buffers"])
@pytest.mark.parametrize("view", [np.asarray, memoryview, lambda w: np.broadcast_to(w[0], w.shape)])
def test_replace_copies_host_memory(group, view):
    w, model = aligned_ones(), jaxonnx.load(PRODUCT, frozen=["w"] * (group == "buffers"))
    snapshot = jax.block_until_ready(model.replace(**{group: {"w": view(w)}}))
    w[:] = 5
    assert (getattr(snapshot, group)["w"] == 1).all()


@pytest.mark.parametrize("framework", ["flax", "equinox"])
def test_layers_copy_host_memory(framework):
    w, layer = aligned_ones(), importlib.import_module(f"jaxonnx.{framework}").OnnxModule
    module = layer(jax.tree.map(lambda _: w, jaxonnx.load(PRODUCT)))
    w[:] = 5
    assert (module.to_model().params["w"] == 1).all()


def test_load_keeps_nothing_of_its_source():
    data = bytearray(PRODUCT.SerializeToString())
    model = jaxonnx.load(memoryview(data)).cut()
    data[:] = bytes(len(data))
    assert (model.params["w"] == 1).all()


def test_replace_does_not_narrow_a_weight_to_infinity():
    with pytest.raises(jaxonnx.Error, match=r"'w' holds 1e\+300.*enable_x64"):
        jaxonnx.load(PRODUCT).replace(params={"w": np.full((64, 64), 1e300)})


def test_block_scales_are_buffers():
    model = jaxonnx.load(EMBEDDING)
    assert (list(model.params), list(model.buffers)) == (["w"], ["scales"])


def tuned_with_scales_in_params():
    return jax.tree.map(lambda w: 2 * w, jaxonnx.load(EMBEDDING, trainable=["scales"]))


def test_a_checkpoint_with_the_scales_in_params_opens():
    model, old = jaxonnx.load(EMBEDDING), tuned_with_scales_in_params()
    expected = 4 * model(IDS)
    assert_close(model.apply(old.params, IDS), expected)
    assert_close(model.run({"ids": IDS}, params=old.params)["y"], expected)
    assert_close(model.apply_training(old.params, old.buffers, IDS), (expected, {}))
    assert_close(pickle.loads(pickle.dumps(old))(IDS), expected)
    for restored in (
        model.replace(params=old.params, buffers=old.buffers),
        model.replace(params=old.params).replace(buffers=old.buffers),
        model.replace(buffers=old.buffers).replace(params=old.params),
    ):
        assert_close(restored.buffers, {"scales": old.params["scales"]}, 0, 0)
        assert_close(restored.params, {"w": old.params["w"]}, 0, 0)


def test_the_scales_must_be_in_one_of_the_two():
    model = jaxonnx.load(EMBEDDING)
    with pytest.raises(jaxonnx.Error, match="buffers lacks 'scales'"):
        model.replace(params=model.params, buffers={})


def test_replace_takes_any_split_and_apply_does_not():
    frozen, moved = jaxonnx.load(EMBEDDING, frozen=["w"]), {"w": 2 * jaxonnx.load(EMBEDDING).params["w"]}
    assert_close(frozen.replace(params=moved).buffers["w"], moved["w"], 0, 0)
    with pytest.raises(jaxonnx.Error, match=r"found 'w' in params.*`replace` takes"):
        frozen.apply(moved, np.array([0]))


def restored_in_flax(old, like):
    from flax import nnx

    from jaxonnx.flax import OnnxModule

    module = OnnxModule(like)
    nnx.update(module, nnx.state(OnnxModule(old)))
    return module


def restored_in_equinox(old, like):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, jaxonnx.equinox.OnnxModule(old))
    file.seek(0)
    return eqx.tree_deserialise_leaves(file, jaxonnx.equinox.OnnxModule(like))


@pytest.mark.parametrize("restored", [restored_in_flax, restored_in_equinox])
def test_state_trees_with_the_scales_in_params_open(restored):
    old = tuned_with_scales_in_params()
    weights = restored(old, jaxonnx.load(EMBEDDING, trainable=["scales"])).to_model()
    model = jaxonnx.load(EMBEDDING).replace(params=weights.params, buffers=weights.buffers)
    assert_close(model(IDS), old(IDS))


def test_an_operator_name_that_matches_no_node_warns_once():
    proto = parse("g (float[2] x) => (float[2] y) { h = Relu(x) y = com.microsoft.Gelu(h) }")
    with pytest.warns(jaxonnx.ModelWarning, match=r"'ReLU'.*nearest operator is 'Relu'") as caught:
        model = jaxonnx.load(proto, operators={"ReLU": abs, "com.microsoft::Gelu": abs})
    assert [warning.filename for warning in caught] == [__file__]
    # Warnings are errors here.
    assert pickle.loads(pickle.dumps(model.cut(["h"])))([-1, 2]).tolist() == [0, 2]
    assert inspect_file(parse("g (float x) => (float y) { y = local.Odd(x) }"))[1]["unsupported"]


def test_what_leads_to_a_roi_stays_a_constant_unless_it_is_named():
    text = """g (float[1,4] x) => (float[1,2] y) { roi = Mul(half, twice)
        y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , size) }"""
    proto = parse(text, half=np.float32([0, 0.1, 0.5, 0.4]), twice=np.full(4, 2, np.float32), size=[1, 2])
    assert jax.tree.leaves(jaxonnx.load(proto)) == []
    model = jaxonnx.load(proto, trainable=["half"])
    gradient = jax.grad(lambda p: model.apply(p, [[0, 1, 2, 3]]).sum())(model.params)
    assert_close(gradient["half"], np.float32([0, 6, 0, 6]))


def test_editing_a_string_output_leaves_the_model_alone():
    model = jaxonnx.load(parse("g () => (string[1] y) { y = Identity(s) }", s=np.array(["kept"], object)))
    model()[0] = "edited"
    assert model().tolist() == ["kept"]
