"""One contender of the cold-start suite, in a process of its own: `fresh.py WORK MODEL FEEDS`.

It prints the seconds that its start took. Each line of input then asks for that many seconds of warm calls.
Imports come before the clock starts, and `jaxonnx` may be any checkout's, so only its public names are used.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

RATE = 1e-9  # a real update, too small to change what later steps compute


def training_step(model):
    """Gradient descent on the mean square of the outputs, in inference mode."""
    import jax

    def loss(params, inputs):
        return sum((y**2).mean() for y in jax.tree.leaves(model.apply(params, *inputs)))

    def step(params, inputs):
        value, gradients = jax.value_and_grad(loss)(params, inputs)
        return [value, jax.tree.map(lambda p, g: p - RATE * g, params, gradients)]

    return step


def onnx_runtime(path, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    session.run(None, feeds)
    return time.perf_counter() - start, lambda: session.run(None, feeds)


def inference(path, feeds, **options):
    import jax

    import jaxonnx

    start = time.perf_counter()
    model = jaxonnx.load(path, **options)
    jax.block_until_ready(model.run(feeds))
    return time.perf_counter() - start, lambda: jax.block_until_ready(model.run(feeds))


def cached_inference(path, feeds):
    """The cache lies beside the feeds, which all starts of one model share."""
    return inference(path, feeds, cache=Path(sys.argv[3]).with_name("cache"))


def training(path, feeds):
    import jax

    import jaxonnx

    model, inputs = jaxonnx.load(path), jax.device_put(list(feeds.values()))
    start, params = time.perf_counter(), model.params
    step = jax.jit(training_step(model), donate_argnums=0).lower(params, inputs).compile()

    def call():
        nonlocal params
        params = jax.block_until_ready(step(params, inputs))[1]

    return time.perf_counter() - start, call


if __name__ == "__main__":
    work, path, feeds = sys.argv[1:]
    seconds, call = globals()[work](path, dict(np.load(feeds)))
    print(seconds, flush=True)
    for line in sys.stdin:
        marks = [time.perf_counter()]
        while marks[-1] < marks[0] + float(line):
            call()
            marks.append(time.perf_counter())
        print(json.dumps(np.diff(marks).tolist()), flush=True)
