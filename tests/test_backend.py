"""The interface of `onnx.backend.base.Backend`, beyond what ONNX's own cases use."""

import inspect

import jax
import numpy as np
from onnx import helper
from onnx.backend.base import Backend

from jaxonnx import backend
from tests.support import parse

DIFFERENCE = parse(
    "g (float[2] a, float[2] b, float[2] c) => (float[2] y) { d = Sub(a, b) y = Add(d, c) }",
    c=np.zeros(2, "f"),
)
A, B = np.float32([5, 7]), np.float32([1, 2])


def test_it_has_every_function_of_the_interface_with_the_same_arguments():
    for name, method in inspect.getmembers(Backend, inspect.ismethod):
        assert name in backend.__all__
        assert [*inspect.signature(getattr(backend, name)).parameters] == [
            *inspect.signature(method).parameters
        ]


def test_it_says_what_it_can_run():
    assert backend.is_compatible(DIFFERENCE)
    assert not backend.is_compatible(DIFFERENCE, "CUDA:99")
    assert not backend.is_compatible(parse("g (float[2] x) => (float[2] y) { y = local.Unheard(x) }"))


def test_inputs_come_by_position_or_by_name():
    prepared = backend.prepare(DIFFERENCE)
    assert prepared.run([A, B]).y.tolist() == prepared.run({"b": B, "a": A})["y"].tolist() == [4, 5]
    assert prepared.run({"a": A, "b": B, "c": B})[0].tolist() == [5, 7]


def test_a_key_decides_the_draws():
    node = helper.make_node("RandomNormalLike", ["x"], ["y"])
    first, again, other = (backend.run_node(node, [A], key=jax.random.key(i))[0].tolist() for i in (1, 1, 2))
    assert first == again != other
