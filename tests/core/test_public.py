"""The operators as their users meet them: hints, types and docstrings."""

import inspect
import typing

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops, spatial
from jaxonnx._core.registry import declaration

X = np.ones((1, 1, 4, 4), np.float32)
FUNCTIONS = {f"{m.__name__}.{name}": getattr(m, name) for m in (ops, spatial) for name in m.__all__}
# Inputs broadcast, and each element of the result follows from one of each.
ELEMENTWISE_FILES = ("_arithmetic", "_activations", "_elementary", "_logic")


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda: ops.max_pool(X, kernel_size=[2, 2]), "PyTorch's kernel_size is kernel_shape"),
        (lambda: ops.conv(X, X, stride=2), "PyTorch's stride is strides"),
        (lambda: ops.conv(X, X, groups=1), "PyTorch's groups is group"),
        (lambda: ops.softmax(X, dim=1), "PyTorch's dim is axis"),
        (lambda: ops.reduce_sum(X, dim=1), "PyTorch's dim is axes"),
        (lambda: ops.grid_sample(X, X[..., :2], paddingmode="zeros"), "Did you mean 'padding_mode'"),
        (lambda: ops.grid_sample(X, X[..., :2], mode="liner"), "Did you mean 'linear'"),
        (lambda: spatial.sample(X, X[..., :2], mode="bilinear"), "Did you mean 'linear'"),
        (lambda: spatial.sample(X, X[..., :2], padding_mode="circular"), "Did you mean 'wrap'"),
    ],
)
def test_other_names_get_a_hint(call, hint):
    with pytest.raises(jaxonnx.InvalidError, match=hint):
        call()


def test_an_unknown_operator_gets_the_nearest():
    with pytest.raises(AttributeError, match="Did you mean 'max_pool'"):
        ops.max_pool2d  # noqa: B018


def test_the_error_classes_are_also_the_built_in_ones():
    with pytest.raises(jaxonnx.NotKnownError) as caught:
        jax.jit(ops.reshape)(X, np.array([16]))
    assert isinstance(caught.value, jaxonnx.InvalidError) and isinstance(caught.value, ValueError)
    assert issubclass(jaxonnx.UnsupportedError, NotImplementedError)


def choices(annotation):
    """The words of a `Literal`, also inside a union."""
    return [word for a in typing.get_args(annotation) for word in ([a] if isinstance(a, str) else choices(a))]


def test_no_parameter_is_untyped_and_every_mode_is_a_literal():
    loose = []
    for name, function in FUNCTIONS.items():
        for p in inspect.signature(inspect.unwrap(function)).parameters.values():
            is_mode = isinstance(p.default, str) and p.default != ""
            if p.annotation in (typing.Any, p.empty) or (is_mode and p.default not in choices(p.annotation)):
                loose.append(f"{name}: {p.name}")
    assert loose == []


def test_help_shows_short_types():
    assert str(inspect.signature(ops.pad)).startswith(
        "(data: Tensor, pads: Ints, constant_value: ArrayLike | None"
    )


def test_every_docstring_has_a_body_and_unless_elementwise_an_example():
    def is_elementwise(function):
        return (
            function.__module__.endswith(ELEMENTWISE_FILES) and "axis" not in declaration(function).keywords
        )

    assert [name for name, function in FUNCTIONS.items() if "\n" not in inspect.getdoc(function)] == []
    assert [name for name, f in FUNCTIONS.items() if ">>>" not in f.__doc__ and not is_elementwise(f)] == []
