"""Inputs, outputs, names, weights and errors."""

import functools
import pickle
import types
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.export.checking import assert_exports, assert_same, integers, op_types
from tests.support import assert_close, normal

SHARED = jnp.asarray(normal(3, seed=5))


class Scores(NamedTuple):
    best: jax.Array
    rest: list


def test_pytrees_go_in_and_out_under_their_own_names():
    def function(batch, pair, scale):
        x = batch["image"] * batch["mask"] * scale
        return {"scores": Scores(x.max(1), [pair[0], pair[1] + 1]), "mask": batch["mask"], "nothing": None}

    specs = {"image": ("n", 3), "mask": np.ones(3, np.float32)}, [(2,), integers()], 1.0
    model = jaxonnx.export(function, *specs)
    assert model.input_names == ("image", "mask", "pair_0", "pair_1", "scale")
    assert model.output_names == ("output_mask", "scores_best", "scores_rest_0", "scores_rest_1")
    arrays = {"image": normal(4, 3), "mask": normal(3)}, [normal(2), np.int32(3)], np.float32(2)
    assert_same(model, arrays, function(*arrays))


def test_names_that_are_given_win():
    w = jnp.ones(2)
    model = jaxonnx.export(
        lambda a, b: (a * w, b, w), (2,), (), input_names=["w", "mul"], output_names=["x", "y", "z"]
    )
    assert (model.input_names, model.output_names, list(model.params)) == (
        ("w", "mul"),
        ("x", "y", "z"),
        ["w_1"],
    )
    assert_same(model, [normal(2), np.float32(1)], [normal(2), np.float32(1), w])
    assert jaxonnx.export(jnp.sin, (2,), input_names="angle").input_names == ("angle",)


def test_sizes_may_be_multiples_and_have_constraints():
    def function(x, y):
        return x.reshape(-1, 4).sum(1) + y[1:], SHARED[: y.shape[0] - 1]

    (n,) = jax.export.symbolic_shape("n", constraints=["n <= 3"])
    model = jaxonnx.export(function, ("4*n",), jax.ShapeDtypeStruct((n + 1,), np.float32))
    assert [x.shape for x in model.outputs] == [("n",), ("n",)]
    for size in (1, 3):
        arrays = normal(4 * size), normal(size + 1)
        assert_same(model, arrays, function(*arrays))


def test_weights_are_named_wherever_the_function_holds_them():
    head = {"w": normal(3, 3), "b": normal(1, 3, dtype=np.float64), "unused": jnp.ones(2)}
    gain, order = jnp.float32(2), np.array([2, 0, 1])

    def function(x, extra):
        return ((x @ head["w"] + head["b"]) * gain + extra * SHARED[None])[:, order] * jnp.array(
            [[1.0, 2, 3]]
        )

    model = assert_exports(functools.partial(function, extra=jnp.ones((1, 3))), ("n", 3))
    assert model.params.keys() == {"head.w", "head.b", "gain", "extra", "SHARED"} and not model.buffers
    assert_close(pickle.loads(pickle.dumps(model))(normal(2, 3)), function(normal(2, 3), 1.0))


def test_weights_in_plain_objects_and_tables_in_caches():
    holder, rotary = types.SimpleNamespace(w=jnp.asarray(normal(4, 4))), eqx.nn.RotaryPositionalEmbedding(4)
    with jax.numpy_dtype_promotion("standard"):
        model = assert_exports(lambda x: rotary(x @ holder.w), (3, 4))
    assert list(model.params) == ["w"] and len(model.buffers) == 2


def test_a_linen_module_s_variables():
    from flax import linen

    network = linen.Sequential([linen.Dense(2), linen.BatchNorm(use_running_average=True)])
    variables = network.init(jax.random.key(0), normal(1, 3))
    model = assert_exports(lambda x: network.apply(variables, x), ("n", 3))
    assert "params.layers_0.kernel" in model.params and len(model.params) == 4 and len(model.buffers) == 2


def test_one_error_lists_everything_with_its_line():
    @jax.jit
    def inner(x):
        return jax.lax.linalg.schur(x)[0]

    def function(x):
        jax.lax.linalg.hessenberg(x)  # no output needs it
        y = jnp.linalg.eigvals(x).real[None] + x
        z = jax.lax.cond(x[0, 0] > 0, inner, jnp.sin, y)
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(z.shape, z.dtype), z), jnp.arcsin(
            jnp.fft.fft(x)
        )

    with pytest.raises(jaxonnx.UnsupportedError):  # JAX keeps this trace, with the line that made it
        jaxonnx.export(lambda x: jnp.linalg.eigvals(x), (3, 3))
    with pytest.raises(jaxonnx.UnsupportedError) as caught:
        jaxonnx.export(function, (3, 3))
    text, first = str(caught.value), function.__code__.co_firstlineno
    assert f"pass the result in\n    {__file__}:{first - 2}: return jax.lax.linalg.schur(x)[0]" in text
    assert f"{__file__}:{first + 2}: y = jnp.linalg.eigvals(x)" in text
    assert "'pure_callback'" in text and "'asin' has no ONNX form for complex64" in text
    assert "hessenberg" not in text


def assert_training_mode_is_refused(*functions):
    for function in functions:
        with pytest.raises(jaxonnx.UnsupportedError, match=r"training mode.*module.eval\(\).*inference_mode"):
            jaxonnx.export(function, ("n", 3))


def test_training_mode_is_refused_with_the_remedy():
    dropout, key = eqx.nn.Dropout(), jax.random.key(0)
    assert_training_mode_is_refused(
        dropout, lambda x: dropout(x, key=key), lambda x: ops.dropout(x, 0.5, True)
    )


def test_flax_s_training_mode_is_refused_unless_the_call_overrides_it():
    from flax import nnx

    rngs = nnx.Rngs(0)
    norm, dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    assert_training_mode_is_refused(norm, dropout, nnx.Dropout(0.5), lambda x: norm(x))
    assert (norm.mean[...] == 0).all()
    overridden = assert_exports(
        lambda x: dropout(norm(x, use_running_average=True), deterministic=True), ("n", 3)
    )
    assert op_types(overridden) == ["BatchNormalization"]


@pytest.mark.parametrize(
    ("function", "inputs", "options", "message"),
    [
        ("net.onnx", [(2,)], {}, "a function or a module"),
        (jnp.sin, [(2,)], {"opset": 11}, "expected 17 to"),
        (jnp.sin, ["batch"], {}, "or a shape such as"),
        (jnp.sin, [(None, 2)], {}, "a name such as 'batch'"),
        (jnp.sin, [(-1, 2)], {}, "not negative"),
        (jnp.sin, [("batch size", 2)], {}, "a name such as"),
        (jnp.sin, [np.array(["text"])], {}, "numbers, booleans or a Threefry key"),
        (jnp.sin, [(2,)], {"input_names": ["a", "b"]}, "expected 1"),
        (jnp.sin, [(2,)], {"input_names": ["a"], "output_names": ["a"]}, "a name of its own"),
        (lambda x: None, [(2,)], {}, "at least one output"),
        (jnp.add, [("n",), ("m",)], {}, "incompatible shapes"),
        (lambda x: x.reshape(len(x), -1), [("n", 2)], {}, r"x.shape\[0\]"),
        (lambda x: x if x[0] > 0 else -x, [(2,)], {}, "boolean conversion"),
        (ops.non_zero, [(2,)], {}, "being traced"),
        (lambda x: x + jax.random.normal(jax.random.key(0, impl="rbg"), (2,)), [(2,)], {}, "threefry2x32"),
        (lambda x: x.at[x.argmax()].max(1.0), [(2,)], {"opset": 17}, "Export with opset=18"),
    ],
)
def test_bad_arguments(function, inputs, options, message):
    with pytest.raises(jaxonnx.Error, match=message):
        jaxonnx.export(function, *inputs, **options)
