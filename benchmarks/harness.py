"""Timing one row of the table: us and the peers on the same inputs, after checking that they agree."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from benchmarks.fresh import RATE, training_step
from benchmarks.peers import DEVICE, HAS_ORT, HAS_TORCH, ON_GPU, PROVIDER, THREADS, onnxruntime, torch

US, TORCH, ORT, SCIPY, COPY = "jaxonnx", "PyTorch", "ONNX Runtime", "map_coordinates", "copy"
OPERATOR = "ops.grid_sample"


@dataclass
class Row:
    """`contenders` give lists of arrays that must agree, except the plain copy."""

    group: str
    label: str
    contenders: dict[str, Callable]
    tolerance: float = 1e-3
    peak_bytes: int | None = None
    compile_seconds: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)


class Compiled:
    """A JAX function and its inputs, which are already on the device. It compiles when first needed."""

    def __init__(self, function, *inputs, donate=()):
        self.source, self.inputs, self.donate = function, jax.device_put(inputs), donate

    @functools.cached_property
    def _timed(self):
        start = time.perf_counter()
        function = jax.jit(self.source, donate_argnums=self.donate).lower(*self.inputs).compile()
        return function, time.perf_counter() - start

    @functools.cached_property
    def function(self):
        return self._timed[0]

    @property
    def compile_seconds(self):
        return self._timed[1]

    @property
    def peak_bytes(self):
        sizes = self.function.memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        return held - sizes.alias_size_in_bytes

    def __call__(self):
        return self.function(*self.inputs)


def to_torch(array):
    return torch.tensor(np.asarray(array), device=DEVICE if HAS_TORCH else "cpu")


def with_gradients(function, inputs, wanted, cotangent):
    """JAX's side of a workload: the result, then its gradient for each position in `wanted`."""

    def run(cotangent, *inputs):
        def of_wanted(*some):
            given = dict(zip(wanted, some))
            return function(*(given.get(i, x) for i, x in enumerate(inputs)))

        y, pull_back = jax.vjp(of_wanted, *(inputs[i] for i in wanted))
        return [y, *pull_back(cotangent)]

    return Compiled(run, cotangent, *inputs) if wanted else Compiled(lambda *xs: [function(*xs)], *inputs)


def torch_with_gradients(function, inputs, wanted, cotangent):
    if not HAS_TORCH:
        return None
    tensors = [to_torch(x).requires_grad_(i in wanted) for i, x in enumerate(inputs)]
    cotangent = to_torch(cotangent)

    def run():
        y = function(*tensors)
        return [y, *(torch.autograd.grad(y, [tensors[i] for i in wanted], cotangent) if wanted else ())]

    return run


def ort_runner(model, feeds):
    """ONNX Runtime with all its optimisations, or None if it cannot run the model on this device."""
    if not HAS_ORT:
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # or it would slow the next contender
    source = model if isinstance(model, os.PathLike) else model.SerializeToString()
    provider = (PROVIDER, {"use_tf32": "0"} if ON_GPU else {})
    session = onnxruntime.InferenceSession(source, options, providers=[provider])
    if PROVIDER not in session.get_providers():  # its libraries did not load
        return None
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x, DEVICE) for name, x in feeds.items()}
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run_with_ort_values(names, values)


def training_row(group, label, model, module, inputs):
    """One step of gradient descent, the same on both sides."""
    step = Compiled(training_step(model), model.params, inputs, donate=0)

    def ours():
        value, params = step()
        step.inputs = (params, step.inputs[1])
        return [value, *params.values()]

    vars(ours).update(compile_seconds=step.compile_seconds, peak_bytes=step.peak_bytes)
    if not HAS_TORCH:
        return Row(group, label, {US: ours})
    module, tensors = module.to(DEVICE).requires_grad_(), [to_torch(x) for x in inputs]
    optimiser = torch.optim.SGD(module.parameters(), RATE)

    def theirs():
        optimiser.zero_grad()
        value = sum((y**2).mean() for y in jax.tree.leaves(module(*tensors)))
        value.backward()
        optimiser.step()
        return [value]

    return Row(group, label, {US: ours, TORCH: theirs})


def plain_copy(*arrays):
    """The floor: moving as many bytes as `arrays` hold, half read and half written."""
    return Compiled(lambda x: x + 1, np.zeros(sum(a.size for a in arrays) // 2, np.float32))


def _finished(function):
    results = jax.block_until_ready(function())
    if ON_GPU and HAS_TORCH:
        torch.cuda.synchronize()
    return results


def _to_numpy(value):
    if torch and isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy()
    return value.numpy() if onnxruntime and isinstance(value, onnxruntime.OrtValue) else np.asarray(value)


def _check_agreement(row):
    ours = [_to_numpy(y) for y in _finished(row.contenders[US])]
    for name, function in row.contenders.items():
        for a, b in zip(ours, _finished(function)) if name not in (US, COPY) else ():
            # By the mean: rounding moves a few points across a pixel's border, where derivatives jump.
            error = np.abs(a - _to_numpy(b)).mean() / max(np.abs(a).mean(), 1e-12)
            if not error <= row.tolerance:
                raise SystemExit(f"{row.group}, {row.label}: {name} differs from us by {error:.1e}")


def measure(row, seconds):
    """Fill in the median times. Contenders take turns, so that a slow spell hits them alike."""
    row.contenders = {name: function for name, function in row.contenders.items() if function}
    ours = row.contenders[US]
    start = time.perf_counter()
    _finished(ours)
    row.compile_seconds = getattr(ours, "compile_seconds", time.perf_counter() - start)
    row.peak_bytes = getattr(ours, "peak_bytes", row.peak_bytes)
    _check_agreement(row)
    samples = {name: [] for name in row.contenders}
    for _ in range(3):
        for name, function in row.contenders.items():
            time.sleep(0.02)  # lets the last contender's threads stop spinning
            deadline, turn = time.perf_counter() + seconds / 3, []
            while len(turn) < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                _finished(function)
                turn.append(time.perf_counter() - start)
            samples[name] += turn[1:]
    row.seconds = {name: statistics.median(times) for name, times in samples.items()}
    row.contenders = {}
    return row
