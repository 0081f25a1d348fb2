"""ONNX's own node cases and simple models, at the suite's tolerances."""

import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import jaxonnx
from tests.conformance_exceptions import FAULTY_CASES, NEEDS_64_BITS

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the generators overflow on purpose
    NODE_CASES = {case.name: case for case in sorted(load_model_tests(kind="node"), key=lambda c: c.name)}
SIMPLE_MODELS = {case.name: case for case in sorted(load_model_tests(kind="simple"), key=lambda c: c.name)}


def marked(names, reasons):
    marks = {name: pytest.mark.xfail(raises=error, reason=why) for name, (error, why) in reasons.items()}
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def widened_like(actual, expected):
    """Give a 32-bit result the expected width; any other difference of type stays, and fails."""
    if isinstance(expected, list):
        return [widened_like(a, e) for a, e in zip(actual, expected, strict=True)]
    if isinstance(actual, jax.Array):
        narrow = actual.dtype == jax.dtypes.canonicalize_dtype(expected.dtype)
        return np.asarray(actual).astype(expected.dtype if narrow else actual.dtype)
    return actual


@pytest.mark.parametrize("name", marked(NODE_CASES, FAULTY_CASES))
def test_node_case(name):
    case = NODE_CASES[name]
    for inputs, expected in case.data_sets:
        actual = jaxonnx.backend.run_model(case.model, arrays(inputs))
        Runner.assert_similar_outputs(arrays(expected), actual, case.rtol, case.atol)


@pytest.mark.filterwarnings("ignore:the model computes in float64:jaxonnx.ModelWarning")
@pytest.mark.parametrize("name", marked([n for n in NODE_CASES if n not in FAULTY_CASES], NEEDS_64_BITS))
def test_node_case_in_32_bit_mode(name):
    case = NODE_CASES[name]
    model = jaxonnx.load(case.model)
    for inputs, expected in case.data_sets:
        results = model.run(dict(zip(model.input_names, arrays(inputs))))
        actual = widened_like([results[output] for output in model.output_names], arrays(expected))
        Runner.assert_similar_outputs(arrays(expected), actual, case.rtol, case.atol)


@pytest.mark.parametrize("name", marked(SIMPLE_MODELS, FAULTY_CASES))
def test_simple_model(name):
    case = SIMPLE_MODELS[name]
    folder = Path(case.model_dir)
    inputs, expected = (
        arrays(onnx.load_tensor(str(path)) for path in sorted(folder.glob(f"test_data_set_0/{kind}_*.pb")))
        for kind in ("input", "output")
    )
    actual = jaxonnx.backend.run_model(onnx.load(folder / "model.onnx"), inputs)
    Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
