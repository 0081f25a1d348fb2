"""Generate text from an exported decoder, in one `lax.scan` over a key-value cache of fixed size.

Usage: `python examples/decode.py DECODER.onnx TOKENIZER "A prompt"`. `export_decoder.py` makes such a file.

The decoder takes `input_ids`, `attention_mask`, `position_ids` and `past_key_values.*`, and gives `logits`
and `present.*`, which is the past with the new token's slot appended. Feeding that back would change a shape,
and compile, at every token. Here the past keeps its size: the mask hides the slots that are still empty, and
the appended slot is written back into the first of them.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
from jax import lax

import jaxonnx


@functools.partial(jax.jit, static_argnames="length")
def generate(model, prompts, length):
    """Continue `prompts` (batch, tokens) with the likeliest tokens, to `length` in all.

    A prompt ends at its first -1, so prompts that are padded to one width share a compilation.
    """
    if "position_ids" not in model.input_names:
        raise ValueError("without `position_ids`, the decoder would count the empty slots as earlier tokens")
    batch, capacity = len(prompts), length - 1
    prompts = jnp.pad(prompts, [(0, 0), (0, length - prompts.shape[1])], constant_values=-1)
    empty = {
        past.name: jnp.zeros((batch, past.shape[1], capacity, past.shape[3]), past.dtype)
        for past in model.inputs
        if past.name.startswith("past_key_values")
    }

    def step(state, position):
        token, cache = state
        slots = jnp.arange(capacity + 1)
        mask = (slots < position) | (slots == capacity)
        feeds = {
            "input_ids": token[:, None],
            "attention_mask": jnp.broadcast_to(mask, (batch, capacity + 1)),
            "position_ids": jnp.full((batch, 1), position),
        }
        results = model.run(feeds | cache)
        newest = {name: results[name.replace("past_key_values", "present")][:, :, -1] for name in cache}
        cache = {name: cache[name].at[:, :, position].set(newest[name]) for name in cache}
        given = prompts[:, position + 1]
        token = jnp.where(given < 0, results["logits"][:, -1].argmax(-1).astype(given.dtype), given)
        return (token, cache), token

    _, tokens = lax.scan(step, (prompts[:, 0], empty), jnp.arange(capacity))
    return jnp.concatenate([prompts[:, :1], tokens.T], 1)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("decoder")
    parser.add_argument("tokenizer", help="a Hugging Face name or folder, such as distilbert/distilgpt2")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    prompt = tokenizer.encode(args.prompt)
    if not prompt:
        parser.error("the prompt has no tokens")
    tokens = generate(jaxonnx.load(args.decoder), jnp.array([prompt]), len(prompt) + args.tokens)
    print(tokenizer.decode(tokens[0].tolist()))
