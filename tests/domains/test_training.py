import numpy as np
import pytest

from tests.support import assert_matches, normal, run_reference


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(
    ("op_type", "roles", "attributes"),
    [
        ("Adagrad", 3, {"decay_factor": 0.1}),
        ("Adam", 4, {"norm_coefficient_post": 0.01, "beta": 0.9}),
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_two_tensors_match_the_reference(op_type, roles, attributes, count):
    tensors = [abs(normal(n, seed=role)) for role in range(roles) for n in (2, 3)]
    options = {
        "domain": "ai.onnx.preview.training",
        "opset": 1,
        "outputs": 2 * roles - 2,
        "norm_coefficient": 0.1,
    }
    assert_matches(
        run_reference, op_type, [np.float32(0.1), np.int64(count), *tensors], **options, **attributes
    )
