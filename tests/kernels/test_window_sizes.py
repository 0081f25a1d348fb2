"""Large kernels and pads give short programs with the right values, and impossible ones a quick error."""

import functools
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from jaxonnx._kernels.pooling import maxima as _window_maxima
from jaxonnx.ops import _resize, _unpooling
from tests.support import assert_close, assert_matches, normal, run_onnxruntime

CROP = "tf_crop_and_resize"
# From a number of taps to a function and the shapes of its inputs.
OF_TAPS = {
    "a wide blur": lambda k: (ops.conv, (1, 1, 3, 4000), (1, 1, 2, k)),
    "depthwise in 3-D": lambda k: (functools.partial(ops.conv, group=2), (1, 2, 2, 900, 2), (2, 1, 2, k, 2)),
    "dense in 3-D": lambda k: (ops.conv, (1, 5, 1800, 2, 2), (5, 5, k, 2, 2)),
    "transposed": lambda k: (
        functools.partial(ops.conv_transpose, strides=[1, 2]),
        (1, 1, 2, 9),
        (1, 1, 2, k),
    ),
    "AveragePool": lambda k: (
        functools.partial(ops.average_pool, kernel_shape=[k], dilations=[2]),
        (1, 1, 4000),
    ),
    "MaxPool": lambda k: (functools.partial(ops.max_pool, kernel_shape=[k], dilations=[2]), (1, 1, 4000)),
    "Col2Im": lambda k: (lambda x: ops.col2im(x, [2 * k - 1], [k]), (1, k, k)),
    "antialiasing": lambda k: (
        functools.partial(ops.resize, sizes=[2], mode="linear", antialias=1),
        (2 * k,),
    ),
    **{
        mode: lambda k, mode=mode: (functools.partial(ops.pad, pads=[k, k], mode=mode), (4,))
        for mode in ("reflect", "wrap", "edge")
    },
}


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("name", OF_TAPS)
def test_programs_do_not_grow_with_the_taps(name):
    def length(taps):
        function, *shapes = OF_TAPS[name](taps)
        everything = jax.jit(lambda *inputs: jax.vjp(function, *inputs)[1](function(*inputs)))
        text = everything.lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).as_text()
        # Each operation and its operands. Later JAX passes large constants down as further arguments.
        operations = re.findall(r"%\S+ = (?!stablehlo\.constant).*", text)
        return sum(1 if "call @" in line else line.count("%") for line in operations)

    assert length(720) < 1.1 * length(72)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_wide_pads_match_numpy(mode, size):
    x, widths = normal(size, 3), [(size - 1, 0), (size, 1), (0, 23), (17, 8)]
    results = jax.jit(lambda x: [ops.pad(x, [a, 2, b, 7], mode=mode) for a, b in widths])(x)
    assert_close(results, [np.pad(x, [pair, (2, 7)], mode) for pair in widths], 0, 0)


@pytest.mark.parametrize("taps", [8, 9])
@pytest.mark.parametrize("op_type", ["AveragePool", "LpPool"])
def test_long_dilated_pools(op_type, taps):
    window = {"kernel_shape": [taps, 10], "dilations": [3, 2], "strides": [2, 3], "pads": [4, 1, 2, 0]}
    assert_matches(run_onnxruntime, op_type, [normal(1, 2, 31, 26)], **window)


def test_a_long_window_on_a_long_signal_needs_no_table_of_both():
    pool = functools.partial(ops.average_pool, kernel_shape=[2**16], pads=[2**15] * 2)
    assert jax.eval_shape(pool, jax.ShapeDtypeStruct((1, 1, 2**20), np.float32)).shape == (1, 1, 2**20 + 1)


def test_windows_too_many_for_tables(monkeypatch):
    monkeypatch.setattr(_unpooling, "_LARGEST_TABLE", 0)
    monkeypatch.setattr(_window_maxima, "_LARGEST_TABLE", 0)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    inputs = [normal(2, 12, 20), np.array([6, 6]), np.array([3, 2])]
    assert_matches(run_onnxruntime, "Col2Im", inputs, stored=[1, 2], **window)
    assert_matches(run_onnxruntime, "MaxPool", [normal(1, 2, 7, 5)], outputs=2, kernel_shape=[3, 2], **window)


def test_a_window_longer_than_one_piece():
    assert_close(ops.blackman_window(70001, periodic=0), np.blackman(70001))


def test_the_gradient_of_a_tiny_crop_of_a_long_axis():
    def total(x):
        roi = [0.5, 0.5 + 2**-16]
        return ops.resize(x, roi, sizes=[2**16], mode="linear", coordinate_transformation_mode=CROP).sum()

    gradient = jax.grad(total)(np.zeros(2**16 + 1, np.float32))
    assert_close(gradient, np.pad([2.0**15] * 2, (2**15, 2**15 - 1)), 1e-4)


def shape_of(function, *shape):
    return jax.eval_shape(function, jax.ShapeDtypeStruct(shape, np.float32)).shape


@pytest.mark.parametrize(
    ("function", "shape", "most"),
    [
        (lambda x, n: ops.pad(x, [0, 0, 0, n - 1]), (2**10, 1), 2**23),
        (lambda x, n: ops.pad(x, [0, 0, 0, n - 1]), (2**30, 1), 256),
        (lambda x, n: ops.max_pool(x, kernel_shape=[1], pads=[0, n - 1]), (1, 1, 1), 2**26),
        (lambda x, n: ops.max_pool(x, kernel_shape=[1], pads=[0, n * 2**21 - 2**21]), (1, 1, 2**21), 64),
        (lambda x, n: ops.max_pool(x, kernel_shape=[n], pads=[n - 1] * 2), (1, 1, 1), 2**17),
    ],
)
def test_both_sides_of_each_limit(function, shape, most):
    assert shape_of(lambda x: function(x, most), *shape)[-1] % most == 0
    with pytest.raises(jaxonnx.Error, match="expected at most"):
        shape_of(lambda x: function(x, most + 1), *shape)


def test_the_taps_of_all_axes_count_together(monkeypatch):
    monkeypatch.setattr(_resize, "_MOST_TAPS", 4 * (30 + 31))
    assert shape_of(functools.partial(ops.resize, sizes=[99, 30, 31], mode="cubic"), 99, 3, 3) == (99, 30, 31)
    with pytest.raises(jaxonnx.Error, match="248 taps"):
        shape_of(functools.partial(ops.resize, sizes=[99, 31, 31], mode="cubic"), 99, 3, 3)


REFUSALS = """
import resource, time
import numpy as np
import jaxonnx
from jaxonnx import ops

x = np.ones((1, 1, 4, 4), np.float32)
ops.relu(x).block_until_ready()
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
for call in [
    lambda: ops.resize(x, sizes=[1, 1, 2**26, 2**26], mode="cubic"),
    lambda: ops.resize(x, sizes=[1, 1, 1, 2**26], mode="cubic"),
    lambda: ops.upsample(x, np.float32([1, 1, 2**20, 2**20])),
    lambda: ops.pad(x, [2**30] * 8, mode="reflect"),
    lambda: ops.center_crop_pad(x, [2**20] * 4),
    lambda: ops.average_pool(x, kernel_shape=[2**20, 1], pads=[2**20 - 1, 0] * 2),
    lambda: ops.max_pool(x, kernel_shape=[2, 2], pads=[2**30] * 4),
    lambda: ops.conv(x, x, dilations=[2**28] * 2, auto_pad="SAME_UPPER"),
    lambda: ops.conv_transpose(x, x, strides=[2**20] * 2),
    lambda: ops.col2im(x[0, :, :1], [2**30] * 2, [1, 1], strides=[2**29] * 2),
    lambda: ops.dft(x[..., :1], 2**40),
    lambda: ops.stft(np.ones((1, 2**20), np.float32), 1, None, 2**19),
    lambda: ops.hann_window(2**26 + 1),
    lambda: ops.mel_weight_matrix(2**20, 2**20, 16000, 0.0, 8000.0),
    lambda: ops.mel_weight_matrix(0, 2**40, 16000, 0.0, 8000.0),
]:
    start = time.process_time()
    try:
        call()
    except jaxonnx.Error as error:
        assert "expected" in str(error), error
        print(time.process_time() - start)
    else:
        print("inf")
"""


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_impossible_sizes_are_refused_within_a_second():
    child = subprocess.run([sys.executable, "-c", REFUSALS], capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    assert max(map(float, child.stdout.split())) < 1, child.stdout
