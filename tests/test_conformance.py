"""ONNX's own node cases and simple models, at the suite's tolerances."""

import warnings
from collections import defaultdict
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


def first_cases(count):
    """So many cases of each operator. The expanded ones, which hold a function's body, come last."""
    by_operator = defaultdict(list)
    for name in sorted(NODE_CASES, key=lambda name: "expanded" in name):
        for node in NODE_CASES[name].model.graph.node:
            by_operator[node.op_type].append(name)
    return {name for names in by_operator.values() for name in names[:count]}


def marked(names, reasons, quick):
    """Those with `reasons` must fail, and all but the `quick` ones are sweeps."""
    marks = {name: [] if name in quick else [pytest.mark.sweep] for name in names}
    for name in (name for name in names if "FNUZ" in name):
        marks[name].append(pytest.mark.tuned)  # XLA's older code generator rounds -1e-7 to NaN in these types
    for name in marks.keys() & reasons.keys():
        marks[name].append(pytest.mark.xfail(raises=reasons[name][0], reason=reasons[name][1]))
    return [pytest.param(name, marks=marks[name]) for name in names]


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def assert_as_expected(case, expected, actual):
    expected = arrays(expected)
    if case.name.startswith("test_dft_inverse"):
        # Where the true result is 0, these store NumPy's rounding error, which is past their own tolerance.
        expected = [np.where((a == 0) & (abs(e) < 2e-7), 0, e) for a, e in zip(actual, expected)]
    Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)


def widened_like(actual, expected):
    """Give a 32-bit result the expected width; any other difference of type stays, and fails."""
    if isinstance(expected, list):
        return [widened_like(a, e) for a, e in zip(actual, expected, strict=True)]
    if isinstance(actual, jax.Array):
        narrow = actual.dtype == jax.dtypes.canonicalize_dtype(expected.dtype)
        return np.asarray(actual).astype(expected.dtype if narrow else actual.dtype)
    return actual


@pytest.mark.parametrize("name", marked(NODE_CASES, FAULTY_CASES, {*first_cases(1), *NEEDS_64_BITS}))
def test_node_case(name):
    case = NODE_CASES[name]
    for inputs, expected in case.data_sets:
        actual = jaxonnx.backend.run_model(case.model, arrays(inputs))
        assert_as_expected(case, expected, actual)


@pytest.mark.parametrize(
    "name", marked([n for n in NODE_CASES if n not in FAULTY_CASES], NEEDS_64_BITS, first_cases(4))
)
def test_node_case_in_32_bit_mode(name):
    case = NODE_CASES[name]
    model = jaxonnx.load(case.model)
    for inputs, expected in case.data_sets:
        results = model.run(dict(zip(model.input_names, arrays(inputs))))
        actual = widened_like([results[output] for output in model.output_names], arrays(expected))
        assert_as_expected(case, expected, actual)


@pytest.mark.parametrize("name", marked(SIMPLE_MODELS, FAULTY_CASES, SIMPLE_MODELS))
def test_simple_model(name):
    case = SIMPLE_MODELS[name]
    folder = Path(case.model_dir)
    inputs, expected = (
        arrays(onnx.load_tensor(str(path)) for path in sorted(folder.glob(f"test_data_set_0/{kind}_*.pb")))
        for kind in ("input", "output")
    )
    actual = jaxonnx.backend.run_model(onnx.load(folder / "model.onnx"), inputs)
    Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
