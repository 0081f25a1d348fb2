"""The rows for single operators."""

import functools

import jax
import numpy as np
from jax.scipy.ndimage import map_coordinates

from benchmarks.harness import (
    COPY,
    ORT,
    SCIPY,
    TORCH,
    US,
    Row,
    ort_runner,
    plain_copy,
    torch_with_gradients,
    with_gradients,
)
from benchmarks.peers import functional
from jaxonnx import ops
from tests.support import node_model, normal

SAMPLED = [(64, 1, 28, 28), (8, 3, 256, 256), (4, 64, 64, 64), (1, 3, 720, 1280), (1, 1, 96, 96, 96)]
POOLED = [((8, 64, 112, 112), 3, 2, 1), ((64, 16, 28, 28), 2, 2, 0), ((1, 256, 40, 40), 5, 1, 2)]
RESIZED = [((8, 3, 256, 256), (384, 384)), ((4, 64, 64, 64), (128, 128)), ((1, 3, 720, 1280), (224, 224))]
# input, filters, kernel, stride, groups
CONVOLVED = [
    ((8, 96, 56, 56), 96, 3, 1, 96),
    ((8, 144, 56, 56), 144, 3, 2, 144),
    ((8, 96, 28, 28), 96, 7, 1, 96),
    ((8, 128, 28, 28), 128, 3, 1, 32),
    ((64, 1, 28, 28), 10, 5, 1, 1),
    ((8, 3, 224, 224), 64, 7, 2, 1),
]
TORCH_MODES = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}


def _name(shape):
    return "x".join(map(str, shape))


def _row(group, label, ours, theirs, inputs, wanted, node=None, floor=False, **others):
    y = normal(*jax.eval_shape(ours, *inputs).shape, seed=1)
    contenders = {
        US: with_gradients(ours, inputs, wanted, y),
        TORCH: torch_with_gradients(theirs, inputs, wanted, y),
        ORT: ort_runner(*node) if node and not wanted else None,
        COPY: plain_copy(*inputs, y, *[y] * bool(wanted), *(inputs[i] for i in wanted)) if floor else None,
    }
    # Theta's gradient sums slopes of noise, which jump where rounding moves a point into the next pixel.
    # PyTorch's nearest Resize finds its pixels in float32, and so misses some exact boundaries.
    tolerance = 0.02 if "theta" in label or ("Resize" in label and "nearest" in label) else 1e-3
    return Row(
        group,
        label,
        contenders | {k: with_gradients(f, inputs, wanted, y) for k, f in others.items()},
        tolerance,
    )


def _scipy_sample(x, grid):
    def one_image(image, grid):
        positions = [(grid[..., -1 - i] + 1) * (n / 2) - 0.5 for i, n in enumerate(image.shape[1:])]
        return jax.vmap(lambda plane: map_coordinates(plane, positions, order=1))(image)

    return jax.vmap(one_image)(x, grid)


def _sampling_rows(group, mode, shape, workloads):
    rank = len(shape) - 2
    x, theta = (
        normal(*shape),
        np.eye(rank, rank + 1, dtype=np.float32) + normal(shape[0], rank, rank + 1) / 10,
    )
    grid = np.asarray(ops.affine_grid(theta, shape))
    ours = functools.partial(ops.grid_sample, mode=mode)
    theirs = functools.partial(functional.grid_sample, mode=TORCH_MODES[mode], align_corners=False)
    node = node_model("GridSample", [x, grid], mode=mode)
    for workload, wanted in workloads.items():
        label = f"{_name(shape)} {mode}, {workload}"
        if workload == "theta's gradient":
            yield _row(
                group,
                label,
                lambda x, theta: ours(x, ops.affine_grid(theta, shape)),
                lambda x, theta: theirs(x, functional.affine_grid(theta, shape, align_corners=False)),
                [x, theta],
                wanted,
                floor=True,
            )
        else:
            others = {SCIPY: _scipy_sample} if mode == "linear" and len(wanted) == 2 else {}
            yield _row(group, label, ours, theirs, [x, grid], wanted, node, floor=True, **others)


def linear():
    workloads = {"forward": (), "grid's gradient": (1,), "both gradients": (0, 1), "theta's gradient": (1,)}
    for shape in SAMPLED:
        yield from _sampling_rows("Linear sampling", "linear", shape, workloads)


def interpolation():
    group = "Cubic and nearest sampling, and Resize"
    for mode in ("cubic", "nearest"):
        for shape in SAMPLED[: -1 if mode == "cubic" else None]:  # PyTorch has no cubic in 3-D
            yield from _sampling_rows(group, mode, shape, {"forward": (), "both gradients": (0, 1)})
    for shape, size in RESIZED:
        for mode, name in TORCH_MODES.items():
            options = {"mode": mode}
            if mode == "nearest":
                options |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            x, sizes = normal(*shape), [*shape[:2], *size]
            node = node_model("Resize", [x, None, None, sizes], stored=[3], **options)
            for workload, wanted in (("forward", ()), ("gradient", (0,))):
                yield _row(
                    group,
                    f"Resize {_name(shape)} to {_name(size)} {mode}, {workload}",
                    lambda x, sizes=sizes, options=options: ops.resize(x, None, None, sizes, **options),
                    functools.partial(functional.interpolate, size=size, mode=name),
                    [x],
                    wanted,
                    node,
                )


def pooling():
    for group, wanted in (("Max pooling, forward", ()), ("Max pooling with its gradient", (0,))):
        for shape, kernel, stride, pad in POOLED:
            x, options = (
                normal(*shape),
                {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4},
            )
            yield _row(
                group,
                f"{_name(shape)} {kernel}/{stride}/{pad}",
                functools.partial(ops.max_pool, **options),
                functools.partial(functional.max_pool2d, kernel_size=kernel, stride=stride, padding=pad),
                [x],
                wanted,
                node_model("MaxPool", [x], **options),
                floor=True,
            )


def convolution():
    for shape, filters, kernel, stride, group in CONVOLVED:
        inputs = [normal(*shape), normal(filters, shape[1] // group, kernel, kernel)]
        options = {"strides": [stride] * 2, "pads": [kernel // 2] * 4, "group": group}
        for workload, wanted in (("forward", ()), ("both gradients", (0, 1))):
            yield _row(
                "Depthwise and few-channel convolutions",
                f"{_name(shape)} to {filters}, {kernel}/{stride}, groups {group}, {workload}",
                functools.partial(ops.conv, **options),
                functools.partial(functional.conv2d, stride=stride, padding=kernel // 2, groups=group),
                inputs,
                wanted,
                node_model("Conv", inputs, stored=[1], **options),
            )
