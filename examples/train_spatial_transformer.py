"""Train an untrained spatial transformer, exported by PyTorch, on distorted digits: `make demo`."""

import argparse
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import optax
from digits import Digits, distort, load_digits
from matplotlib.figure import Figure
from tqdm import trange

import jaxonnx

BATCH = 64


def computing_in(dtype: str, predict: Callable) -> Callable:
    """The optimiser keeps float32 weights, since most of its updates are too small for bfloat16."""
    return lambda params, x: predict(jax.tree.map(lambda p: p.astype(dtype), params), x).astype(np.float32)


def train(predict: Callable, params: dict, digits: Digits, steps: int, label: str) -> dict:
    schedule = optax.warmup_cosine_decay_schedule(0.0, 3e-3, steps // 20, steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    images, labels = jax.device_put(digits)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(predict(params, x), y).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, index, images, labels):
        choosing, distorting = jax.random.split(jax.random.fold_in(jax.random.key(0), index))
        batch = jax.random.randint(choosing, (BATCH,), 0, len(labels))
        value, gradients = jax.value_and_grad(loss)(params, distort(distorting, images[batch]), labels[batch])
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = jax.tree.map(jax.numpy.copy, params)  # each step reuses its arguments' memory
    state = optimiser.init(params)
    for index in (bar := trange(steps, desc=label, mininterval=1)):
        params, state, value = step(params, state, index, images, labels)
        if index % 50 == 0:
            bar.set_postfix(loss=f"{value:.3f}", refresh=False)
    return params


def draw(model: jaxonnx.Model, images: np.ndarray, path: Path) -> None:
    seen = model.run({"image": images}, outputs=["theta", "warped"])
    corners = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1], [1, 1, 1, 1, 1]])
    figure = Figure(figsize=(len(images), 2.15), layout="constrained")
    before, after = figure.subplots(2, len(images), subplot_kw={"xticks": [], "yticks": []})
    for i, (top, bottom) in enumerate(zip(before, after)):
        top.imshow(images[i, 0], cmap="gray", extent=(-1, 1, 1, -1))
        top.plot(*np.asarray(seen["theta"][i]) @ corners, color="orange", scalex=False, scaley=False)
        bottom.imshow(seen["warped"][i, 0], cmap="gray")
    before[0].set_ylabel("input")
    after[0].set_ylabel("warped")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="to compute in")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the picture and the model")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    model = jaxonnx.load(Path(__file__).with_name("spatial_transformer.onnx"))
    training, held_out = load_digits()
    images = np.asarray(distort(jax.random.key(1), held_out.images))

    def without_transformer(params, x):
        # Feeding "theta" cuts the localiser off: the classifier sees the whole canvas, resized.
        identity = np.tile(np.eye(2, 3, dtype=np.float32), (len(x), 1, 1))
        return model.run({"image": x, "theta": identity}, params=params)["log_probabilities"]

    for label, network in (("without transformer", without_transformer), ("with transformer", model.apply)):
        predict = computing_in(args.dtype, network)
        params = train(predict, model.params, training, args.steps, label)
        error = np.mean(np.argmax(predict(params, images), 1) != held_out.labels)
        print(f"Held-out error {label}: {error:.1%}")

    trained = model.replace(params=params)
    picture, saved = args.out / "warped_digits.png", args.out / "trained.onnx"
    draw(trained, images[:10], picture)
    trained.save(saved)
    with jax.default_matmul_precision("highest"):
        ours = np.asarray(trained(images))
    (theirs,) = onnxruntime.InferenceSession(saved, providers=["CPUExecutionProvider"]).run(
        None, {"image": images}
    )
    same = np.sum(ours.argmax(1) == theirs.argmax(1))
    print(f"Wrote {picture} and {saved}")
    print(f"ONNX Runtime gives the same prediction for {same} of {len(images)} digits")
    if same != len(images):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
