"""What the converter itself costs, and how time and memory scale: `python -m benchmarks.overheads`."""

import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import numpy as np
import onnx

import jaxonnx
from jaxonnx import ops
from tests.support import normal, parse

# In a process of its own, so that the peak is that of loading alone. Linux only.
_LOADING = """
import re, sys, time, jax, jaxonnx
def memory(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
jax.device_put(0)
before, start = memory("VmRSS"), time.perf_counter()
jaxonnx.load(sys.argv[1])
print(time.perf_counter() - start, memory("VmHWM") - before)
"""


def layers(count, width):
    """A residual network with four nodes to a layer."""
    text = "".join(
        f"m{i} = MatMul(x{i}, w{i}) a{i} = Add(m{i}, b{i}) t{i} = Tanh(a{i}) x{i + 1} = Add(t{i}, x{i}) "
        for i in range(count)
    )
    weights = {
        f"{k}{i}": np.full(shape, i, np.float32)
        for i in range(count)
        for k, shape in (("w", (width, width)), ("b", width))
    }
    return parse(f"g (float[N,{width}] x0) => (float[N,{width}] x{count}) {{ {text} }}", **weights)


def best(function, number):
    return min(timeit.repeat(lambda: jax.block_until_ready(function()), number=number, repeat=7)) / number


def warm_call():
    model, x = jaxonnx.load(layers(1, 4)), jax.device_put(normal(1, 4))
    bare, (w, b) = jax.jit(lambda w, b, x: jax.numpy.tanh(x @ w + b) + x), model.params.values()
    turns = [(best(lambda: model(x), 100), best(lambda: bare(w, b, x), 100)) for _ in range(50)]
    ours, theirs = np.median(turns, axis=0)
    print(f"Warm call: {ours * 1e6:.1f} us, {ours / theirs:.2f}x a bare jitted function's")


def tracing():
    data, start = layers(500, 32).SerializeToString(), time.perf_counter()
    model = jaxonnx.load(data)
    traced, middle = jax.jit(model.apply).trace(model.params, normal(4, 32)), time.perf_counter()
    lowered, late = traced.lower(), time.perf_counter()
    lowered.compile()
    compiling = time.perf_counter() - late
    print(
        f"2,000 nodes: load and trace {middle - start:.2f} s, lower {late - middle:.2f} s, "
        f"compile {compiling:.2f} s; "
        f"{(middle - start) / compiling:.2f}x, or {(late - start) / compiling:.2f}x with lowering"
    )


def loading():
    for count, width, external in [
        (25, 1024, 0),
        (250, 1024, 0),
        (250, 1024, 1),
        (1, 8192, 0),
        (1250, 2, 0),
        (12500, 2, 0),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(layers(count, width), path := Path(folder) / "m.onnx", save_as_external_data=external)
            seconds, peak = map(
                float, subprocess.check_output([sys.executable, "-c", _LOADING, path]).split()
            )
        weights = count * width * (width + 1) * 4
        share = f", {peak / weights:.2f}x the weights" if width > 2 else ""
        print(
            f"Load {4 * count} nodes, {weights / 1e6:.0f} MB{' external' * external}: "
            f"{seconds:.2f} s, {peak / 1e6:.0f} MB{share}"
        )


def sampler():
    for mode, shape in [
        ("linear", (8, 3, 256, 256)),
        ("linear", (8, 3, 810, 810)),
        ("cubic", (1, 1, 64, 64, 64)),
        ("cubic", (1, 1, 138, 138, 138)),
    ]:
        rank = len(shape) - 2
        inputs = jax.device_put(
            (
                normal(*shape),
                ops.affine_grid(np.eye(rank, rank + 1) + normal(shape[0], rank, rank + 1) / 10, shape),
            )
        )
        gradient = jax.grad(
            lambda x, grid, mode=mode: (ops.grid_sample(x, grid, mode=mode) ** 2).sum(), (0, 1)
        )
        compiled = jax.jit(gradient).lower(*inputs).compile()
        sizes = compiled.memory_analysis()
        share = 1 + sizes.temp_size_in_bytes / (sizes.argument_size_in_bytes + sizes.output_size_in_bytes)
        seconds = best(lambda compiled=compiled, inputs=inputs: compiled(*inputs), 1)
        print(
            f"Sampler's gradients, {mode} {shape}: {seconds * 1e3:.0f} ms, "
            f"peak {share:.2f}x its inputs and outputs"
        )


if __name__ == "__main__":
    for measurement in (warm_call, tracing, loading, sampler):
        measurement()
