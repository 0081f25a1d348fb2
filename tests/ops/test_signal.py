import numpy as np
import pytest
from scipy import signal

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, assert_matches, normal, run_onnxruntime


@pytest.mark.parametrize(
    ("parts", "options"), [(1, {}), (1, {"onesided": 1}), (2, {"inverse": 1}), (2, {"axis": -2})]
)
@pytest.mark.parametrize("length", [3, 8])
def test_dft_17(parts, options, length):
    assert_matches(
        run_onnxruntime, "DFT", [normal(2, 5, 4, parts), np.int64(length)], opset=17, atol=1e-4, **options
    )


@pytest.mark.parametrize("parts", [1, 2])
def test_stft(parts):
    x, window = normal(2, 20, parts), normal(6)
    frames = np.lib.stride_tricks.sliding_window_view(x @ np.array([1, 1j][:parts]), 6, 1)[:, ::4]
    expected = np.fft.fft(frames * window)
    assert_close(ops.stft(x, 4, window, onesided=0), np.stack([expected.real, expected.imag], -1))


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman"])
@pytest.mark.parametrize(("size", "periodic"), [(7, 0), (8, 1), (1, 0)])
def test_windows(name, size, periodic):
    assert_close(
        getattr(ops, f"{name}_window")(size, periodic=periodic), signal.get_window(name, size, bool(periodic))
    )


def test_hamming_17():
    assert_matches(run_onnxruntime, "HammingWindow", [np.int64(9)], opset=17)


@pytest.mark.parametrize("sizes", [(80, 400, 16000), (10, 33, 22050)])
def test_mel_weight_matrix(sizes):
    assert_matches(run_onnxruntime, "MelWeightMatrix", [*np.int64(sizes), *np.float32([20, 7600])], opset=17)


@pytest.mark.parametrize("options", [{"axis": -1}, {"onesided": 1}, {"dft_length": 0}])
def test_bad_arguments(options):
    with pytest.raises(jaxonnx.Error, match="expected"):
        ops.dft(normal(2, 4, 2), **options)
