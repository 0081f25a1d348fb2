"""Decoders with a key-value cache, exported once into the cache of real models."""

import warnings

import torch
import transformers

from examples.export_decoder import export
from tests.models.zoo import CACHE, EAGER


def _tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)  # or it repeats one token
    return transformers.AutoModelForCausalLM.from_config(config, **EAGER)


DECODERS = {
    "tiny-llama": _tiny_llama,
    "distilgpt2": lambda: transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **EAGER),
}


def decoder_path(name):
    target = CACHE / f"{name}-with-cache.onnx"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            export(DECODERS[name](), partial := target.with_suffix(".partial.onnx"))
        partial.replace(target)
    return target
