"""Teach MiniLM what "not" means with LoRA, merge the update, and check the saved file in ONNX Runtime.

Usage: `python examples/lora_minilm.py [--file onnx/model_quantized.onnx]`. It downloads the model, and needs
`pip install huggingface_hub onnxruntime optax tokenizers`.

To the published model, "the soup was not hot" is nearer to "the soup was hot" than to "the soup was cold".
The score is how often it prefers the latter, for nouns that it has not trained on.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jaxonnx

REPOSITORY, RANK, BATCH = "Xenova/all-MiniLM-L6-v2", 8, 8
OPPOSITES = "hot/cold good/bad big/small clean/dirty new/old wet/dry cheap/expensive full/empty"
TRAINING, HELD_OUT = "film room road answer dog meal shirt river box hotel", "soup town book car garden bag"


def triples(tokenizer, nouns):
    """Token ids of shape (N, 3, length): a negated sentence, its meaning, and its opposite."""
    pairs = [pair.split("/")[::order] for pair in OPPOSITES.split() for order in (1, -1)]
    texts = [
        f"the {noun} was {end}" for noun in nouns.split() for a, b in pairs for end in (f"not {a}", b, a)
    ]
    return np.array([text.ids for text in tokenizer.encode_batch(texts)]).reshape(len(texts) // 3, 3, -1)


def margins(run, ids):
    """By how much each negated sentence is nearer to its meaning than to its opposite."""
    ids = ids.reshape(-1, ids.shape[-1])
    mask = (ids != 0).astype(ids.dtype)
    (tokens,) = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
    sentences = (tokens * mask[..., None]).sum(1).reshape(len(ids) // 3, 3, -1)
    negated, meaning, opposite = jnp.unstack(sentences, axis=1)
    return optax.cosine_similarity(negated, meaning) - optax.cosine_similarity(negated, opposite)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--file", default="onnx/model.onnx")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--out", type=Path, default=Path("out/lora_minilm.onnx"))
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    training, held_out = triples(tokenizer, TRAINING), triples(tokenizer, HELD_OUT)

    path, adapted = hf_hub_download(REPOSITORY, args.file), ["*.query.weight", "*.value.weight"]
    model = jaxonnx.load(path, weight_names="modules", dequantize=True, frozen=["*"], trainable=adapted)
    rng = np.random.default_rng(0)
    factors = {
        name: (rng.standard_normal((len(w), RANK), "f") / len(w) ** 0.5, np.zeros((RANK, w.shape[1]), "f"))
        for name, w in model.params.items()
    }

    def merged(model, factors):
        return model.replace(params={name: model.params[name] + a @ b for name, (a, b) in factors.items()})

    def loss(factors, model, ids):
        return jax.nn.softplus(-20 * margins(lambda x: merged(model, factors).run(x).values(), ids)).mean()

    optimiser = optax.adam(1e-3)

    @jax.jit(donate_argnums=(0, 1))
    def step(factors, state, model, ids):
        updates, state = optimiser.update(jax.grad(loss)(factors, model, ids), state)
        return optax.apply_updates(factors, updates), state

    state = optimiser.init(factors)
    for _ in range(args.steps):
        factors, state = step(factors, state, model, rng.choice(training, BATCH))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    merged(model, factors).save(args.out)

    for label, file in (("published", path), ("tuned", args.out)):
        run = functools.partial(onnxruntime.InferenceSession(file).run, None)
        print(
            f"{label}: {(margins(run, held_out) > 0).sum()} of {len(held_out)} held-out sentences are right"
        )


if __name__ == "__main__":
    main()
