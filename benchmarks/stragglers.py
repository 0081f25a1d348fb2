"""The rows for operators that XLA's own formulation makes slow on a CPU."""

import functools

import jax
import numpy as np

from benchmarks.harness import ORT, TORCH, US, Compiled, Row, ort_runner, torch_with_gradients, with_gradients
from benchmarks.peers import functional, torch
from jaxonnx import ops
from tests.support import node_model, normal

GROUP = "Pad, CumSum, large windows, TopK and LSTM"
PADDED = [((1, 256, 64, 64), 1, "reflect"), ((8, 3, 256, 256), 3, "edge")]
SUMMED = [((8, 32000), 1), ((8, 1024, 256), 1)]
# input, kernel, stride, pad
MAXIMA = [((8, 256, 20, 20), 13, 1, 6)]
AVERAGES = [((1, 1, 352, 352), 31, 1, 15), ((1, 512, 60, 60), 20, 20, 0)]
RANKED = [((8, 50257), 50), ((1, 672000), 300), ((4096, 64), 4)]
# steps, batch, inputs, hidden
RECURRED = [(100, 1, 128, 128), (64, 32, 256, 256)]


def _name(shape):
    return "x".join(map(str, shape))


def _rows(label, ours, theirs, inputs, node, wanted=(0,)):
    """A row for the operator, and one with the gradients of the `wanted` inputs."""
    y = normal(*jax.eval_shape(ours, *inputs).shape, seed=1)
    for workload, some in (("forward", ()), ("with gradients", wanted)):
        contenders = {
            US: with_gradients(ours, inputs, some, y),
            TORCH: torch_with_gradients(theirs, inputs, some, y),
            ORT: None if some else ort_runner(*node),
        }
        yield Row(GROUP, f"{label}, {workload}", contenders)


def _padding():
    for shape, width, mode in PADDED:
        x, pads = normal(*shape), np.int64([0, 0, width, width] * 2)
        yield from _rows(
            f"Pad {_name(shape)} by {width}, {mode}",
            functools.partial(ops.pad, pads=pads, mode=mode),
            functools.partial(functional.pad, pad=[width] * 4, mode=mode.replace("edge", "replicate")),
            [x],
            node_model("Pad", [x, pads], stored=[1], mode=mode),
        )


def _running_sums():
    for shape, axis in SUMMED:
        x = normal(*shape)
        yield from _rows(
            f"CumSum {_name(shape)} along {axis}",
            functools.partial(ops.cum_sum, axis=axis),
            lambda x, axis=axis: x.cumsum(axis),
            [x],
            node_model("CumSum", [x, np.int64(axis)], stored=[1]),
        )


def _large_windows():
    average = functools.partial(ops.average_pool, count_include_pad=1)
    for op_type, ours, theirs, more, settings in (
        ("MaxPool", ops.max_pool, functional.max_pool2d, {}, MAXIMA),
        ("AveragePool", average, functional.avg_pool2d, average.keywords, AVERAGES),
    ):
        for shape, kernel, stride, pad in settings:
            x = normal(*shape)
            options = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
            yield from _rows(
                f"{op_type} {_name(shape)} {kernel}/{stride}/{pad}",
                functools.partial(ours, **options),
                functools.partial(theirs, kernel_size=kernel, stride=stride, padding=pad),
                [x],
                node_model(op_type, [x], **options, **more),
            )


def _rankings():
    for shape, k in RANKED:
        x = normal(*shape)
        contenders = {
            US: Compiled(functools.partial(ops.top_k, k=k), x),
            TORCH: torch_with_gradients(lambda x, k=k: x.topk(k)[0], [x], (), x),
            ORT: ort_runner(*node_model("TopK", [x, np.int64([k])], outputs=2, stored=[1])),
        }
        yield Row(GROUP, f"TopK {k} of {_name(shape)}", contenders)


def _torch_lstm(x, w, r, b):
    hidden = r.shape[2]
    # ONNX stacks the gates as input, output, forget, cell; PyTorch as input, forget, cell, output.
    order = torch.arange(4 * hidden, device=x.device).view(4, -1)[[0, 2, 3, 1]].ravel()
    weights = [w[0, order], r[0, order], b[0, order], b[0, 4 * hidden + order]]
    state = [x.new_zeros(1, x.shape[1], hidden)] * 2
    return torch.lstm(x, state, weights, True, 1, 0.0, x.requires_grad, False, False)[0][:, None]


def _recurrences():
    for steps, batch, width, hidden in RECURRED:
        shapes = [(1, 4 * hidden, width), (1, 4 * hidden, hidden), (1, 8 * hidden)]
        weights = [normal(*shape, seed=seed) / hidden**0.5 for seed, shape in enumerate(shapes, 2)]
        inputs = [normal(steps, batch, width), *weights]
        yield from _rows(
            f"LSTM {steps} steps of {batch}x{width} to {hidden}",
            lambda *inputs: ops.lstm(*inputs)[0],
            _torch_lstm,
            inputs,
            node_model("LSTM", inputs, stored=[1, 2, 3], hidden_size=hidden),
            wanted=(0, 1, 2, 3),
        )


def stragglers():
    for rows in (_padding, _running_sums, _large_windows, _rankings, _recurrences):
        yield from rows()
