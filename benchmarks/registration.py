"""The value and gradient of a registration loss on a brain-sized volume, here and in PyTorch.

The loss is `local_correlation` of a warped volume and a fixed one, plus `smoothness`. Each side runs
in a process of its own, whose peak memory is measured from just before the work. It needs Linux.

Run `python -m benchmarks.registration` from the root.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

SHAPE, WINDOW = (160, 192, 224), 9


def inputs():
    """Two volumes that resemble each other, and a smooth flow of a few voxels."""
    random = np.random.default_rng(0)
    moving = random.random((1, 1, *SHAPE), np.float32)
    fixed = moving + random.random(moving.shape, np.float32)
    z, y, x = (np.float32(3 * np.sin(axis / 20 + 0.1)) for axis in np.indices(SHAPE, sparse=True))
    return np.stack(np.broadcast_arrays(y, z, x), axis=-1)[None], moving, fixed


def in_jaxonnx():
    import jax

    from jaxonnx import spatial
    from jaxonnx.spatial import losses

    def loss(flow, moving, fixed):
        mismatch = losses.local_correlation(spatial.warp(moving, flow), fixed, window=WINDOW)
        return (mismatch + losses.smoothness(flow))[0]

    arrays = jax.block_until_ready(jax.device_put(inputs()))
    step = jax.jit(jax.value_and_grad(loss)).lower(*arrays).compile()
    return lambda: jax.block_until_ready(step(*arrays))


def in_pytorch():
    import torch
    from torch.nn import functional

    flow, moving, fixed = map(torch.from_numpy, inputs())
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij")[::-1], -1).float()
    half = (torch.tensor(SHAPE[::-1]) - 1) / 2

    def mean(x):
        for kernel in (np.eye(3, dtype=int) * (WINDOW - 1) + 1).tolist():
            x = functional.avg_pool3d(x, kernel, 1, [n // 2 for n in kernel], count_include_pad=False)
        return x

    def step():
        a, b = functional.grid_sample(moving, (pixels + flow) / half - 1, align_corners=True), fixed
        mean_a, mean_b = mean(a), mean(b)
        variances = (mean(a * a) - mean_a**2) * (mean(b * b) - mean_b**2)
        correlation = (mean(a * b) - mean_a * mean_b) ** 2 / (variances + 1e-12)
        value = 1 - correlation.mean() + sum(flow.diff(dim=axis).square().mean() for axis in (1, 2, 3)) / 3
        return value.detach(), torch.autograd.grad(value, flow)[0]

    flow.requires_grad_()
    return step


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measured(step):
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    before, times = megabytes("VmRSS"), []
    for _ in range(3):
        start = time.perf_counter()
        results = step()
        times.append(time.perf_counter() - start)
        value, some = float(results[0]), np.asarray(results[1])[0, ::40, ::48, ::56].ravel().tolist()
        del results
    return {"seconds": min(times), "megabytes": megabytes("VmHWM") - before, "value": value, "gradient": some}


def main():
    sides = {"jaxonnx": in_jaxonnx, "PyTorch": in_pytorch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sides, help="measure one side in this process, and print JSON")
    if only := parser.parse_args().only:
        print(json.dumps(measured(sides[only]())))
        return
    command = [sys.executable, "-m", "benchmarks.registration", "--only"]
    ours, theirs = results = [json.loads(subprocess.check_output([*command, side])) for side in sides]
    error = np.abs(np.subtract(ours["gradient"], theirs["gradient"])).mean() / np.abs(ours["gradient"]).mean()
    if abs(ours["value"] - theirs["value"]) > 1e-4 or error > 1e-2:
        raise SystemExit(
            f"the losses are {ours['value']} and {theirs['value']}; gradients differ by {error:.1e}"
        )
    print("| | Seconds | Peak memory, MB |\n|---|--:|--:|")
    for side, result in zip(sides, results):
        print(f"| {side} | {result['seconds']:.2f} | {result['megabytes']:.0f} |")


if __name__ == "__main__":
    main()
