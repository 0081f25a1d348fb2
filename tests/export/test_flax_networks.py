"""Whole networks in Flax."""

from collections import Counter

import jax
import jax.numpy as jnp
import onnx
import pytest
from flax import nnx

import jaxonnx
import jaxonnx.flax
from benchmarks.exported import EXAMPLE, DemoNetwork
from tests.export.checking import assert_exports, assert_same, integers, op_types, shaken
from tests.support import assert_close, normal


@pytest.fixture(autouse=True)
def _as_the_frameworks_need():
    with jax.numpy_dtype_promotion("standard"):
        yield


def in_flax(module):
    return lambda *inputs: nnx.jit(lambda module, *inputs: module(*inputs))(module, *inputs)


class ResidualBlock(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(3, 4, (3, 3), strides=2, use_bias=False, rngs=rngs)
        self.second = nnx.Conv(4, 4, (3, 3), rngs=rngs)
        self.shortcut = nnx.Conv(3, 4, (1, 1), strides=2, rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(4, rngs=rngs) for _ in range(2)])
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, image):
        y = self.norms[1](self.second(nnx.relu(self.norms[0](self.first(image)))))
        y = nnx.max_pool(nnx.relu(y + self.shortcut(image)), (3, 3), (2, 2), "SAME")
        return self.head(self.dropout(y.mean((1, 2))))


@pytest.fixture(scope="module")
def block():
    module = shaken(ResidualBlock(nnx.Rngs(0)))
    module.eval()
    return module


def test_a_resnet_block(block):
    model = assert_exports(block, ("batch", 8, 8, 3))
    counts = Counter(op_types(model))
    assert counts["Transpose"] == 4  # the image, and three filters
    assert counts.keys() == {
        "Transpose",
        "Conv",
        "BatchNormalization",
        "Relu",
        "Add",
        "MaxPool",
        "ReduceMean",
        "Reshape",
        "Gemm",
    }
    assert [(x.name, x.shape) for x in (*model.inputs, *model.outputs)] == [
        ("image", ("batch", 8, 8, 3)),
        ("output", ("batch", 2)),
    ]


def test_a_resnet_block_of_any_size(block):
    with pytest.raises(jaxonnx.UnsupportedError, match=r"as a multiple, like '32\*h'"):
        jaxonnx.export(block, ("batch", "height", "width", 3))
    model = jaxonnx.export(block, ("batch", "2*h", "2*w", 3))
    for x in (normal(1, 4, 6, 3), normal(2, 10, 2, 3)):
        assert_same(model, [x], in_flax(block)(x))


def test_the_result_trains_again(block, tmp_path):
    jaxonnx.export(block, ("batch", 8, 8, 3)).save(tmp_path / "block.onnx")
    model, x = jaxonnx.load(tmp_path / "block.onnx"), normal(2, 8, 8, 3)
    expected = nnx.jit(nnx.grad(lambda block: (block(x) ** 2).sum()))(block)
    expected = {".".join(map(str, path)): g[...] for path, g in nnx.to_flat_state(expected)}
    assert_close(
        jax.jit(jax.grad(lambda params: (model.apply(params, x) ** 2).sum()))(model.params),
        expected,
        1e-4,
        1e-4,
    )
    assert model.buffers.keys() == {f"norms.{i}.{name}" for i in range(2) for name in ("mean", "var")}


class TransformerBlock(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(10, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.first, self.second = nnx.LayerNorm(8, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + jnp.sin(jnp.arange(tokens.shape[1])[:, None] * jnp.arange(8.0))
        x += self.attention(self.first(x), mask=nnx.make_causal_mask(tokens))
        x += self.down(nnx.gelu(self.up(self.second(x))))
        heads = jax.nn.gelu(x, approximate=False).reshape(*tokens.shape, 2, 4)
        return self.embed.attend(x), jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)


def test_a_transformer_block():
    module = shaken(TransformerBlock(nnx.Rngs(0)))
    counts = Counter(op_types(assert_exports(module, integers("batch", "time"), tolerance=1e-4)))
    assert (counts["Softmax"], counts["LayerNormalization"], counts["Gelu"]) == (2, 1, 2)


def test_recurrent_layers():
    rngs = nnx.Rngs(0)
    lstm = shaken(nnx.RNN(nnx.LSTMCell(3, 4, rngs=rngs)))
    model = assert_exports(lstm, ("batch", "time", 3), oracle=in_flax(lstm))
    assert op_types(model).count("Scan") == 1 and len(model.params) == 12
    both = nnx.Bidirectional(
        nnx.RNN(nnx.GRUCell(3, 2, rngs=rngs)), nnx.RNN(nnx.OptimizedLSTMCell(3, 2, rngs=rngs))
    )
    assert_exports(lambda x: both(x)[:, -1], ("batch", "time", 3), oracle=lambda x: in_flax(both)(x)[:, -1])


def test_other_flax_layers():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.ConvTranspose(3, 4, (3, 3), 2, rngs=rngs),
        nnx.GroupNorm(4, 2, rngs=rngs),
        nnx.InstanceNorm(4, rngs=rngs),
    )
    layers += (
        nnx.PReLU(),
        nnx.Conv(4, 4, (3, 2), padding="CIRCULAR", feature_group_count=4, rngs=rngs),
        jax.nn.relu6,
    )
    layers += (lambda x: nnx.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False),)
    assert_exports(shaken(nnx.Sequential(*layers)), ("batch", 4, 5, 3), tolerance=1e-4)


@pytest.mark.sweep_except("affine")
@pytest.mark.parametrize(
    "options",
    [
        *({"transform": transform} for transform in ("affine", "perspective", "thin_plate", "bspline")),
        {"output_shape": (4, 3), "mode": "cubic", "padding_mode": "reflection"},
        {"output_shape": (2, 3), "antialias": True},
        {"transform": "similarity", "padding_mode": ("wrap", "mirror")},
        {"transform": "rigid", "rank": 3},
        {"rank": 3, "padding_mode": "border"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_spatial_transformers(options):
    shape = (3, 6, 5, 2)[-1 - options.get("rank", 2) :]
    localisation = nnx.Sequential(lambda x: x.reshape(x.shape[0], -1)[:, :4], jnp.tanh)
    layer = shaken(jaxonnx.flax.SpatialTransformer(localisation, 4, **options), 0.05)
    model = assert_exports(layer, ("batch", *shape), tolerance=1e-4)
    assert "GridSample" in op_types(model) and model.params.keys() == {"weight", "bias"}


@pytest.mark.sweep
def test_a_dense_flow_between_two_images_with_spline_sampling():
    layer = jaxonnx.flax.SpatialTransformer(lambda x: x[:, ::2], 2, transform="flow", mode="spline")
    assert_exports(shaken(layer), ("batch", 6, 5, 1), ("batch", 6, 5, 1), tolerance=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("as_layer", [False, True])
def test_the_demo_s_network_has_at_most_twice_pytorch_s_nodes(as_layer):
    model = assert_exports(shaken(DemoNetwork(as_layer), 0.01), ("batch", 42, 42, 1), tolerance=1e-4)
    assert len(model.nodes) <= 2 * sum(node.op_type != "Constant" for node in onnx.load(EXAMPLE).graph.node)
