"""Small models, and the independent runtimes that tests compare with."""

import contextlib
import unittest

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import jaxonnx


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def parse(text, opset=22, **initializers):
    """A model from ONNX's text format. Keywords become initializers."""
    imports = f'"" : {opset}, "local" : 1, "com.microsoft" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return model


def node_model(op_type, inputs, *, outputs=1, opset=22, domain="", stored=(), **attributes):
    """A one-node model and its feeds. None omits an input; `stored` positions become initializers."""
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    given = {name: np.asarray(value) for name, value in zip(names, inputs) if name}
    feeds = {name: value for name, value in given.items() if int(name[2:]) not in stored}
    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for n, v in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(value, name) for name, value in given.items() if name not in feeds],
    )
    imports = [helper.make_opsetid(d, v) for d, v in {"": 22, domain: opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def run_onnxruntime(model, feeds):
    import onnxruntime  # here, so that all else works without it

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def run_reference(model, feeds):
    if any(not i.domain and i.version > onnx.defs.onnx_opset_version() for i in model.opset_import):
        raise unittest.SkipTest("needs a later onnx")
    return ReferenceEvaluator(model).run(None, feeds)


def run_ours(model, feeds):
    """The outputs in JAX's default 32-bit mode."""
    return list(jaxonnx.load(model).run(feeds).values())


def assert_close(actual, expected, rtol=1e-5, atol=1e-5):
    """Same structure and shapes; numbers within the tolerances, and everything else equal."""
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected):
            assert_close(a, e, rtol, atol)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_close([actual[k] for k in expected], list(expected.values()), rtol, atol)
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert actual.shape == expected.shape
        if expected.dtype.kind in "biuOSU":
            np.testing.assert_array_equal(actual, expected)
        else:
            wide = np.complex128 if expected.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol=rtol, atol=atol)


def derivatives(function, *inputs):
    """The value, its slope in one direction, and the gradients for one cotangent."""

    def run(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        slope = jax.jvp(function, inputs, tuple(normal(*x.shape, seed=2) for x in inputs))[1]
        return [y, slope, *pull_back(normal(*y.shape, seed=1))]

    return jax.jit(run)(*inputs)


def assert_matches(oracle, op_type, inputs, *, rtol=1e-5, atol=1e-5, **options):
    """Compare one node with `run_onnxruntime` or `run_reference`."""
    model, feeds = node_model(op_type, inputs, **options)
    expected = oracle(model, feeds)
    assert_close(run_ours(model, feeds), expected, rtol, atol)


@contextlib.contextmanager
def count_compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def called_at_free_sizes(function, shapes, calls, constraints=()):
    """Serialise `function` once, for inputs of these symbolic `shapes`, and give each call's result."""
    specs = jax.export.symbolic_args_specs(list(calls[0]), list(shapes), constraints=constraints)
    restored = jax.export.deserialize(jax.export.export(jax.jit(function))(*specs).serialize())
    return [jax.jit(restored.call)(*inputs) for inputs in calls]
