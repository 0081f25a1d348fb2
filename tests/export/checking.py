"""Export a function, check the file, and compare ONNX Runtime with JAX."""

import jax
import numpy as np
import onnx

import jaxonnx
from tests.support import assert_close, normal, run_onnxruntime

OPSETS = (17, 22)


def integers(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def shaken(module, scale=0.2):
    """With no weight at its initial 0 or 1, so that a missing one shows."""

    def shake(x):
        return (
            x + scale * np.abs(normal(*x.shape, seed=x.size)) * (-1) ** (x.ndim - 1)
            if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, np.floating)
            else x
        )

    return jax.tree.map(shake, module)


def checked(model):
    proto = model.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def op_types(model):
    return [node.op_type for node in model.nodes]


def in_onnxruntime(model, *arrays):
    return run_onnxruntime(checked(model), dict(zip(model.input_names, map(np.asarray, arrays))))


def assert_same(model, arrays, expected, tolerance=1e-5):
    actual, expected = in_onnxruntime(model, *jax.tree.leaves(arrays)), jax.tree.leaves(expected)
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    for position, pair in enumerate(zip(actual, expected)):
        try:
            assert_close(*pair, tolerance, tolerance)
        except AssertionError as error:
            raise AssertionError(f"output {position}: {error}") from None


def example(spec, size, seed):
    """An array for a shape or a ShapeDtypeStruct. Free axes differ in size; integers run from -9 to 9."""
    if isinstance(spec, np.ndarray):
        return spec
    shape = [size + len(n) % 3 if isinstance(n, str) else n for n in getattr(spec, "shape", spec)]
    if isinstance(spec, tuple):
        return normal(*shape, seed=seed)
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(spec.dtype)


def assert_exports(function, *specs, opsets=OPSETS, sizes=(2, 5), tolerance=1e-5, oracle=None):
    """At each opset and each size of the free axes. Gives the last model."""
    is_free = any(isinstance(n, str) for spec in specs for n in getattr(spec, "shape", spec))
    inputs = [[example(spec, size, i) for i, spec in enumerate(specs)] for size in sizes[: 1 + is_free]]
    expected = [(oracle or jax.jit(lambda *arrays: function(*arrays)))(*arrays) for arrays in inputs]
    for opset in opsets:
        model = jaxonnx.export(function, *specs, opset=opset)
        for arrays, results in zip(inputs, expected):
            assert_same(model, arrays, results, tolerance)
    return model
