import pickle

import jax
import numpy as np
import pytest

import jaxonnx
from tests.inspect.networks import residual_network
from tests.support import assert_close, normal, parse


def gradient(model):
    return jax.grad(lambda params, x: (model.apply(params, x) ** 2).sum())


def checkpoints(model, x):
    text = str(jax.make_jaxpr(lambda x: model(x))(x))
    return text.count("prevent_cse=")


@pytest.mark.parametrize(
    ("remat", "named", "count"),
    [(True, False, 3), (["blocks.*"], True, 4), ("/blocks.1", True, 1), (["*.up", "head"], True, 5)],
)
def test_each_match_is_one_checkpoint_with_the_same_gradients(remat, named, count):
    proto, x = residual_network(4, named=named), normal(3, 4)
    plain, model = jaxonnx.load(proto), jaxonnx.load(proto, remat=remat)
    assert checkpoints(model, x) == count
    assert checkpoints(pickle.loads(pickle.dumps(model)), x) == count
    assert_close(gradient(model)(model.params, x), gradient(plain)(plain.params, x))


def test_a_cut_keeps_it():
    model = jaxonnx.load(residual_network(4), remat=["blocks.*", "head"])
    assert checkpoints(model.cut(["x2"]), normal(3, 4)) == 2


@pytest.mark.tuned
def test_the_compiled_step_needs_less_memory():
    def temporaries(remat):
        model = jaxonnx.load(residual_network(16, 32), remat=remat)
        step = jax.jit(gradient(model)).lower(model.params, np.zeros((4096, 32), np.float32))
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(True) < 0.6 * temporaries(False)


def test_a_shape_that_depends_on_values_still_runs():
    text = "net (float[3] x) => (y) { a = Mul(x, w) keep = Greater(a, x) b = Compress(a, keep) y = Exp(b) }"
    model = jaxonnx.load(parse(text, w=np.float32([2, 0, 3])), remat=True)
    found = jax.grad(lambda params: model.apply(params, np.ones(3, np.float32)).sum())(model.params)
    assert_close(found["w"], np.float32([np.e**2, 0, np.e**3]))


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(jaxonnx.InvalidError, match=r"remat: 'block\.\*' matches nothing"):
        jaxonnx.load(residual_network(), remat=["block.*"])


def test_under_vmap_and_with_free_sizes():
    proto, x = residual_network(4), normal(2, 3, 4)
    plain, model = jaxonnx.load(proto), jaxonnx.load(proto, remat=True)
    assert_close(*(jax.vmap(gradient(m), (None, 0))(m.params, x) for m in (model, plain)))
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    assert_close(jax.export.export(jax.jit(lambda x: model(x)))(free).call(x[0]), plain(x[0]))
