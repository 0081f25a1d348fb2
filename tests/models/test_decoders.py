"""The decoding example on decoders that PyTorch exported."""

import numpy as np
import onnxruntime
import pytest

import jaxonnx
from examples.decode import generate
from tests.models.decoders import DECODERS, decoder_path
from tests.test_decoding import generate_with_a_growing_cache


@pytest.mark.parametrize("name", DECODERS)
def test_the_tokens_equal_onnxruntime_s(name):
    path, prompt = decoder_path(name), [464, 300, 286, 257]
    expected = generate_with_a_growing_cache(onnxruntime.InferenceSession(path), prompt, 32)
    assert generate(jaxonnx.load(path), np.int32([prompt]), 32).tolist() == [expected]
    assert len(set(expected[len(prompt) :])) > 3  # one repeated token would hide a wrong cache
