"""The rows for single operators."""

import functools

import jax
import numpy as np
from jax.scipy.ndimage import map_coordinates

from benchmarks.harness import (
    COPY,
    OPERATOR,
    ORT,
    SCIPY,
    TORCH,
    US,
    Compiled,
    Row,
    ort_runner,
    plain_copy,
    torch_with_gradients,
    with_gradients,
)
from benchmarks.peers import functional
from jaxonnx import ops, spatial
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
    ((8, 128, 28, 28), 128, 3, 1, 16),
    ((8, 256, 28, 28), 256, 3, 1, 16),
    ((64, 1, 28, 28), 10, 5, 1, 1),
    ((8, 3, 224, 224), 64, 7, 2, 1),
]
_PASSES = {"forward": (), "both gradients": (0, 1)}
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
    # Theta's gradient sums derivatives of noise, which jump where rounding moves a point to the next pixel.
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


def _warped(shape):
    """An image, affine maps near the identity, and their grid."""
    rank = len(shape) - 2
    theta = np.eye(rank, rank + 1, dtype=np.float32) + normal(shape[0], rank, rank + 1) / 10
    return normal(*shape), theta, np.asarray(ops.affine_grid(theta, shape))


def _sampling_rows(group, mode, shape, workloads):
    x, theta, grid = _warped(shape)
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
    for mode in ("cubic", "nearest"):
        for shape in SAMPLED[:-1]:
            yield from _sampling_rows("Cubic and nearest sampling in 2-D", mode, shape, _PASSES)


def looped():
    """What small images cost inside a larger program, where no call has to start and end."""
    (x, _, grid), count = _warped(SAMPLED[0]), 20
    for mode, name in TORCH_MODES.items():
        sample = functools.partial(functional.grid_sample, mode=name, align_corners=False)
        for workload, wanted in _PASSES.items():
            step = with_gradients(functools.partial(ops.grid_sample, mode=mode), [x, grid], wanted, x).source
            theirs = torch_with_gradients(sample, [x, grid], wanted, x)

            def ours(*batches, step=step):
                return jax.lax.map(lambda batch: step(*batch), batches)

            batches = [np.stack([a] * count) for a in (*[x] * bool(wanted), x, grid)]
            contenders = {
                US: Compiled(ours, *batches),
                TORCH: theirs and (lambda theirs=theirs: [theirs() for _ in range(count)][-1]),
            }
            label = f"{_name(x.shape)} {mode}, {workload}"
            yield Row(f"Small images, {count} batches in one compiled loop", label, contenders)


def pixels():
    for shape in SAMPLED:
        (x, _, grid), sizes = _warped(shape), shape[2:]
        points = np.asarray(spatial.to_pixels(grid, shape=sizes))
        flow = points - np.stack(np.indices(sizes, np.float32)[::-1], -1)
        for function, positions in ((spatial.sample, points), (spatial.warp, flow)):
            for workload, wanted in _PASSES.items():
                # The positions' gradients differ by their units, so only what comes before them is compared.
                theirs = with_gradients(ops.grid_sample, [x, grid], wanted, x)
                contenders = {
                    US: with_gradients(function, [x, positions], wanted, x),
                    OPERATOR: lambda theirs=theirs: jax.block_until_ready(theirs())[:2],
                }
                yield Row(
                    "spatial.sample and warp", f"{_name(shape)} {function.__name__}, {workload}", contenders
                )


def resize():
    for shape, size in RESIZED:
        for mode, name in TORCH_MODES.items():
            options = {"mode": mode}
            if mode == "nearest":
                options |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            x, sizes = normal(*shape), [*shape[:2], *size]
            node = node_model("Resize", [x, None, None, sizes], stored=[3], **options)
            for workload, wanted in (("forward", ()), ("gradient", (0,))):
                yield _row(
                    "Resize",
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
