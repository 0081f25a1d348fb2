import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, assert_matches, normal, run_onnxruntime


@pytest.mark.parametrize("opset", [7, 11])
@pytest.mark.parametrize(
    "attributes", [{"auto_pad": "SAME_UPPER"}, {"output_shape": [6, 7]}, {"pads": [1, 0, 0, 2]}]
)
def test_old_revisions(opset, attributes):
    inputs = [normal(1, 2, 3, 4), normal(2, 3, 3, 4)]
    assert_matches(run_onnxruntime, "ConvTranspose", inputs, opset=opset, strides=[2, 2], **attributes)


def test_same_multiplies_the_size_by_a_stride_longer_than_the_kernel():
    y = ops.conv_transpose(np.float32([[[1, 2]]]), np.float32([[[1]]]), strides=[2], auto_pad="SAME_UPPER")
    assert_close(y, [[[1.0, 0, 2, 0]]])


@pytest.mark.parametrize(
    "attributes", [{"group": 3}, {"pads": [4, 4]}, {"kernel_shape": [2]}, {"output_shape": [4, 4]}]
)
def test_bad_attributes(attributes):
    with pytest.raises(jaxonnx.Error, match="expected"):
        ops.conv_transpose(normal(1, 2, 3), normal(2, 1, 3), **attributes)
