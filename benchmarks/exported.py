"""The demo's network written in Flax and exported, against PyTorch's export of it, in ONNX Runtime.

Run it as `python -m benchmarks.exported`. Needs Flax.
"""

import statistics
import timeit
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from flax import nnx

import jaxonnx
import jaxonnx.flax
from jaxonnx import ops

EXAMPLE = Path(__file__).parents[1] / "examples/spatial_transformer.onnx"


def stage(inputs, outputs, size, rngs):
    convolution = nnx.Conv(inputs, outputs, (size, size), padding="VALID", rngs=rngs)
    return convolution, lambda x: nnx.max_pool(x, (2, 2), (2, 2)), nnx.relu


def dense(inputs, outputs, rngs):
    return lambda x: x.reshape(x.shape[0], -1), nnx.Linear(inputs, outputs, rngs=rngs), nnx.relu


class DemoNetwork(nnx.Module):
    """Warps with the SpatialTransformer layer, or as PyTorch's does, with AffineGrid and GridSample."""

    def __init__(self, as_layer):
        rngs, self.as_layer = nnx.Rngs(0), as_layer
        localiser = nnx.Sequential(
            lambda x: nnx.avg_pool(x, (2, 2), (2, 2)),
            *(*stage(1, 16, 5, rngs), *stage(16, 32, 3, rngs), *dense(288, 64, rngs)),
        )
        if as_layer:
            self.transformer = jaxonnx.flax.SpatialTransformer(localiser, 64, output_shape=(28, 28))
        else:
            identity = {
                "kernel_init": nnx.initializers.zeros,
                "bias_init": lambda *_: np.float32([1, 0, 0, 0, 1, 0]),
            }
            self.theta = nnx.Sequential(localiser, nnx.Linear(64, 6, **identity, rngs=rngs))
        self.classifier = nnx.Sequential(
            *(*stage(1, 10, 5, rngs), *stage(10, 20, 5, rngs), *dense(320, 50, rngs)),
            nnx.Linear(50, 10, rngs=rngs),
        )

    def warped(self, image):
        if self.as_layer:
            return self.transformer(image)
        grid = ops.affine_grid(self.theta(image).reshape(-1, 2, 3), [image.shape[0], 1, 28, 28])
        return ops.grid_sample(image.transpose(0, 3, 1, 2), grid).transpose(0, 2, 3, 1)

    def __call__(self, image):
        return nnx.log_softmax(self.classifier(self.warped(image)))


def main():
    files = {"PyTorch": (onnx.load(EXAMPLE), (1, 42, 42))}
    for label, as_layer in (("Flax, with ops", False), ("Flax, with the layer", True)):
        files[label] = jaxonnx.export(DemoNetwork(as_layer), ("batch", 42, 42, 1)).to_proto(), (42, 42, 1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the sessions take turns
    sessions = {
        k: onnxruntime.InferenceSession(p.SerializeToString(), options) for k, (p, _) in files.items()
    }
    for batch in (1, 64):
        images, times = np.random.default_rng(0).random(batch * 42 * 42, np.float32), {k: [] for k in files}
        for _ in range(31):
            for label, (_, shape) in files.items():
                scope = {"run": sessions[label].run, "feeds": {"image": images.reshape(batch, *shape)}}
                times[label].append(timeit.timeit("run(None, feeds)", globals=scope, number=20) / 20)
        for label, (proto, _) in files.items():
            median, peer = statistics.median(times[label]), statistics.median(times["PyTorch"])
            print(
                f"{label}, {len(proto.graph.node)} nodes, batch {batch}:",
                f"{median * 1e3:.3f} ms, {median / peer:.2f}x",
            )


if __name__ == "__main__":
    main()
