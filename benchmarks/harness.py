"""Timing one row of the table: us and the peers on the same inputs, after checking that they agree."""

import functools
import os
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from benchmarks.fresh import RATE, training_step
from benchmarks.peers import DEVICE, HAS_ORT, HAS_TORCH, ON_GPU, PROVIDER, THREADS, onnxruntime, torch

US, TORCH, ORT, SCIPY, COPY = "jaxonnx", "PyTorch", "ONNX Runtime", "map_coordinates", "copy"
OPERATOR, FLAX = "ops.grid_sample", "Flax"
_TURNS = 2


@dataclass
class Row:
    """`contenders` give lists of arrays that must agree, except the plain copy and Flax.

    `runs` has each one's median seconds in each run, and `faults` its page faults for a call.
    """

    group: str
    label: str
    contenders: dict[str, Callable]
    tolerance: float = 1e-3
    peak_bytes: int | None = None
    compile_seconds: float = 0.0
    runs: dict[str, list[float]] = field(default_factory=dict)
    faults: dict[str, list[float]] = field(default_factory=dict)

    @property
    def seconds(self):
        return {name: statistics.median(times) for name, times in self.runs.items()}

    def ratios(self, peer):
        """Our time over the peer's, in each run."""
        return [ours / theirs for ours, theirs in zip(self.runs[US], self.runs[peer])]


def lazily(make):
    """The contender `make()`, which is made only in the process that calls it."""
    made = functools.cache(make)

    def call():
        return made()()

    call.made = made
    return call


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
    return _ort_runner(model, feeds) if ON_GPU else lazily(lambda: _ort_runner(model, feeds))


def _ort_runner(model, feeds):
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


class Training(Compiled):
    """A step in a user's loop: each call donates the parameters that the one before gave."""

    def __init__(self, step, params, inputs):
        super().__init__(step, params, inputs, donate=0)

    def __call__(self):
        value, params = jax.block_until_ready(super().__call__())
        self.inputs = (params, self.inputs[1])
        return [value]


def training_row(group, label, load, make_module, inputs):
    """One step of gradient descent, the same on both sides."""

    def ours():
        model = load()
        return Training(training_step(model), model.params, inputs)

    def theirs():
        module, tensors = make_module().to(DEVICE).requires_grad_(), [to_torch(x) for x in inputs]
        optimiser = torch.optim.SGD(module.parameters(), RATE)

        def step():
            optimiser.zero_grad()
            value = sum((y**2).mean() for y in jax.tree.leaves(module(*tensors)))
            value.backward()
            optimiser.step()
            return [value]

        return step

    return Row(group, label, {US: lazily(ours), TORCH: HAS_TORCH and lazily(theirs)})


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


def first_call(function):
    """The results, the seconds of compiling, and the peak of memory if XLA tells it."""
    function = function.made() if hasattr(function, "made") else function
    start = time.perf_counter()
    results = _finished(function)
    seconds = getattr(function, "compile_seconds", time.perf_counter() - start)
    return [*map(_to_numpy, jax.tree.leaves(results))], seconds, getattr(function, "peak_bytes", None)


def check_agreement(row, first_calls):
    """Also note what our first call tells."""
    ours, row.compile_seconds, peak = first_calls[US]
    row.peak_bytes = peak or row.peak_bytes
    for name in first_calls.keys() - {US, COPY, FLAX}:
        for a, b in zip(ours, first_calls[name][0]):
            # By the mean: rounding moves a few points across a pixel's border, where derivatives jump.
            error = np.abs(a - b).mean() / max(np.abs(a).mean(), 1e-12)
            if not error <= row.tolerance:
                raise SystemExit(f"{row.group}, {row.label}: {name} differs from us by {error:.1e}")


def timed_calls(function, seconds):
    """The seconds and the page faults of each call."""
    time.sleep(0.02)  # lets the last contender's threads stop spinning
    deadline, calls = time.perf_counter() + seconds, []
    while not calls or time.perf_counter() < deadline:
        faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        _finished(function)
        calls.append(
            (time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults)
        )
    return calls[1:] or calls


def take_turns(row, time_calls, seconds):
    """Add one run to the row. Contenders take turns, so that a slow spell hits them alike."""
    calls = {name: [] for name in row.contenders}
    for name in [*calls] * _TURNS:
        calls[name] += time_calls(name, seconds / _TURNS)
    for name, own in calls.items():
        for medians, median in zip((row.runs, row.faults), np.median(own, 0).tolist()):
            medians.setdefault(name, []).append(median)


def measure(row, seconds):
    """One run in this process, as an accelerator needs it."""
    row.contenders = functions = {name: function for name, function in row.contenders.items() if function}
    check_agreement(row, {name: first_call(function) for name, function in functions.items()})
    take_turns(row, lambda name, seconds: timed_calls(functions[name], seconds), seconds)
    row.contenders = {}
    return row
