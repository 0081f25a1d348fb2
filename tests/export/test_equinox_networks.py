"""Whole networks in Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jaxonnx
import jaxonnx.equinox
from tests.export.checking import assert_exports, integers, op_types, shaken
from tests.support import normal


@pytest.fixture(autouse=True)
def _as_the_frameworks_need():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.sweep
def test_an_equinox_cnn_under_vmap():
    keys, nn = jax.random.split(jax.random.key(0), 4), eqx.nn
    layers = [
        nn.Conv2d(1, 3, 3, padding=1, key=keys[0]),
        nn.BatchNorm(3, "batch", mode="batch"),
        nn.Lambda(jax.nn.relu),
    ]
    layers += [
        nn.MaxPool2d(2, 2),
        nn.ConvTranspose2d(3, 4, 2, 2, key=keys[1]),
        nn.GroupNorm(2, 4),
        nn.AvgPool2d(2, 2),
    ]
    layers += [
        nn.AdaptiveAvgPool2d(2),
        nn.Dropout(),
        nn.Lambda(jnp.ravel),
        nn.Linear(16, 5, key=keys[2]),
        nn.LayerNorm(5),
    ]
    network, state = nn.make_with_state(nn.Sequential)(layers)
    network = shaken(network)
    _, state = jax.vmap(lambda x: network(x, state, key=keys[3]), out_axes=(0, None), axis_name="batch")(
        normal(4, 1, 8, 8)
    )
    with pytest.raises(jaxonnx.UnsupportedError, match=r"training mode.*inference_mode"):
        jaxonnx.export(
            jax.vmap(lambda x: network(x, state, key=keys[3])[0], axis_name="batch"), ("batch", 1, 8, 8)
        )
    network = nn.inference_mode(network)
    model = assert_exports(jax.vmap(lambda x: network(x, state)[0]), ("batch", 1, 8, 8), tolerance=1e-4)
    assert "layers.0.weight" in model.params and len(model.params) == 12 and len(model.buffers) == 2
    assert {"MaxPool", "AveragePool", "ConvTranspose", "Gemm", "LayerNormalization"} <= set(op_types(model))


def test_equinox_attention_and_cells():
    key, nn = jax.random.key(0), eqx.nn
    attention, cell, table = (
        nn.MultiheadAttention(2, 4, key=key),
        nn.GRUCell(4, 3, key=key),
        nn.Embedding(10, 4, key=key),
    )

    def one(tokens):
        x = jax.vmap(table)(tokens)
        return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(3), attention(x, x, x))[0]

    assert "attention.query_proj.weight" in assert_exports(jax.vmap(one), integers("batch", "time")).params
    mlp = eqx.filter_jit(eqx.filter_vmap(nn.MLP(3, 2, 4, 1, key=key)))
    model = assert_exports(mlp, ("batch", 3))
    assert op_types(model) == ["Gemm", "Relu", "Gemm"] and "layers.1.bias" in model.params


@pytest.mark.sweep_except("affine")
@pytest.mark.parametrize("transform", ["affine", "thin_plate"])
def test_a_spatial_transformer_under_vmap(transform):
    layer = shaken(
        jaxonnx.equinox.SpatialTransformer(lambda x: jnp.tanh(x[0, 0]), 5, transform=transform), 0.05
    )
    found = op_types(assert_exports(jax.vmap(layer), ("batch", 2, 6, 5), tolerance=1e-4))
    assert found.count("GridSample") == 1 and "Scan" not in found
