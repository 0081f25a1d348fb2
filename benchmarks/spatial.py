"""The figures of docs/spatial.md: what anti-aliasing costs, and how time grows with a volume's size.

Run `python -m benchmarks.spatial` from the root.
"""

import argparse
import math
import time
from functools import partial

import jax
import numpy as np

from benchmarks.harness import US, Compiled, Row, measure
from jaxonnx import ops, spatial

SHRINKS = [  # the input's shape, the output's spatial one, and the shrink along (x, y, z)
    ((8, 3, 256, 256), (256, 256), 2),
    ((8, 3, 256, 256), (64, 64), 4),
    ((8, 3, 256, 256), (64, 64), 3),  # between two levels of the pyramid
    ((8, 3, 256, 256), (64, 64), (12, 1)),  # oblong as well: the most readings
    ((1, 1, 512, 512), (512, 512), 2),
    ((1, 1, 512, 512), (128, 128), 4),
    ((1, 1, 128, 128, 128), (64, 64, 64), 2),
    ((1, 1, 128, 128, 128), (32, 32, 32), 4),
]
VOLUMES = [(80, 96, 112), (120, 144, 168), (160, 192, 224)]


def label(shape):
    return "×".join(map(str, shape))  # noqa: RUF001


def antialiasing():
    print("| Input | Output | Shrink | `ops.grid_sample`, ms | Anti-aliased, ms | Ratio |")
    print("|---|---|---|--:|--:|--:|")
    for source, shape, scale in SHRINKS:
        x = np.random.default_rng(0).random(source, np.float32)
        turn = 0.3 if len(shape) == 2 else [0.1, 0.2, 0.1]
        matrix = spatial.affine_matrix(turn, scale, shape=shape, input_shape=source[2:])
        grid = spatial.perspective_grid(matrix, shape=shape).repeat(len(x), 0)
        contenders = {
            US: Compiled(lambda x, grid: [spatial.sample(x, grid, antialias=True)], x, grid),
            "plain": Compiled(
                lambda x, grid: [ops.grid_sample(x, grid)], x, spatial.to_normalized(grid, shape=source[2:])
            ),
        }
        seconds = measure(Row("anti-aliasing", label(source), contenders, tolerance=math.inf), 0.5).seconds
        times = (
            f"{seconds['plain'] * 1e3:.2f} | {seconds[US] * 1e3:.1f} | {seconds[US] / seconds['plain']:.1f}"
        )
        print(f"| {label(source)} | {label(shape)} | {label(np.ravel(scale))} | {times} |", flush=True)


def with_gradient(function):
    return jax.grad(lambda *inputs: (function(*inputs) ** 2).sum())


def on_a_volume(shape):
    """Smooth motions of a few voxels."""
    random = np.random.default_rng(0)
    controls = np.float32(np.indices((5, 5, 5)).reshape(3, -1).T / 4 * shape[::-1])
    targets = controls + 3 * random.standard_normal(controls.shape, np.float32)
    lattice = 3 * random.standard_normal((1, 6, 6, 6, 3), np.float32)
    velocity = spatial.bspline_grid(lattice, shape=shape) - spatial.identity_grid(shape)
    thin_plate = partial(spatial.thin_plate_grid, controls, shape=shape)
    return [
        Compiled(thin_plate, targets),
        Compiled(with_gradient(thin_plate), targets),
        Compiled(with_gradient(spatial.integrate_velocity), velocity),
    ]


def seconds_of(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def volumes():
    print("| Volume | Thin-plate grid | Its gradient | `integrate_velocity`'s gradient |\n|---|--:|--:|--:|")
    for shape in VOLUMES:
        columns = []
        for work in on_a_volume(shape):
            temporaries = work.function.memory_analysis().temp_size_in_bytes  # this compiles it
            times = [seconds_of(work)]
            while len(times) < 5 and sum(times) < 1:
                times.append(seconds_of(work))
            columns.append(f"{min(times) / math.prod(shape) * 1e9:.0f} ns, {temporaries / 1e6:.0f} MB")
        print(f"| {label(shape)} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    suites = {"antialiasing": antialiasing, "volumes": volumes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=suites)
    only = parser.parse_args().only
    for name in [only] if only else suites:
        suites[name]()
