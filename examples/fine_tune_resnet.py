"""Fine-tune an ImageNet ResNet-50 on MNIST digits, and export it with its new head as one ONNX file.

Usage: `python examples/fine_tune_resnet.py RESNET.onnx`, where the file is microsoft/resnet-50 exported
with `optimize=False`, which keeps its BatchNormalization. `make fine-tune` exports it and runs this.

The model is cut at its pooled features. Held-out error is reported with only a new linear head
trained on the pretrained features, and again after the last two stages have trained too. That last
figure is ONNX Runtime's, from the file, which takes the digits as they are.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import optax
from digits import load_digits
from tqdm import trange

import jaxonnx
from jaxonnx import ops

BATCH, SIDE = 32, 64


def as_photos(digits):
    grey = ops.resize(digits * 2 - 1, None, None, [digits.shape[0], 1, SIDE, SIDE], mode="linear")
    return grey.repeat(3, axis=1)


def train(loss, params, carried, data, steps, rate):
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, steps))

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, carried, x, y):
        gradients, carried = jax.grad(loss, has_aux=True)(params, carried, x, y)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, carried

    params = jax.tree.map(jax.numpy.copy, params)  # each step reuses its arguments' memory
    state, rng = optimiser.init(params), np.random.default_rng(0)
    for _ in trange(steps, mininterval=5):
        batch = rng.integers(len(data[0]), size=BATCH)
        params, state, carried = jax.block_until_ready(
            step(params, state, carried, data[0][batch], data[1][batch])
        )
    return params, carried


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()

    proto = onnx.load(args.model)
    pooled = next(node.input[0] for node in proto.graph.node if node.op_type == "Gemm")
    backbone = jaxonnx.load(proto, frozen=["*embedder*", "*stages.0.*", "*stages.1.*"]).cut([pooled])
    training, held_out = load_digits()

    def features(model, images):
        return np.concatenate([model(as_photos(part)) for part in np.split(images, len(images) // 100)])

    def head_loss(head, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(ops.gemm(x, *head), labels).mean()

    def report(label, logits):
        print(f"Held-out error {label}: {np.mean(logits.argmax(1) != held_out.labels):.1%}")

    blank = np.zeros((2048, 10), np.float32), np.zeros(10, np.float32)
    data = features(backbone, training.images), training.labels
    head, _ = train(lambda head, _, x, y: (head_loss(head, x, y), None), blank, None, data, 3000, 3e-3)
    report("with the pretrained features", ops.gemm(features(backbone, held_out.images), *head))

    def loss(trained, buffers, x, labels):
        y, buffers = backbone.apply_training(trained[0], buffers, as_photos(x))
        return head_loss(trained[1], y, labels), buffers

    # The head starts afresh: batch statistics move the features far from those it was fitted to.
    (params, head), buffers = train(
        loss, (backbone.params, blank), backbone.buffers, training, args.steps, 3e-3
    )
    tuned = backbone.replace(params=params, buffers=buffers)

    def classify(digits):
        return ops.gemm(tuned(as_photos(digits)), *head)

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "digit_classifier.onnx"
    jaxonnx.export(classify, ("batch", 1, 28, 28), output_names=["logits"]).save(path)
    session = onnxruntime.InferenceSession(path)
    logits = [session.run(None, {"digits": part})[0] for part in np.split(held_out.images, 10)]
    report(f"after fine-tuning, from {path}", np.concatenate(logits))


if __name__ == "__main__":
    main()
