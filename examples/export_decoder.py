"""Export a Hugging Face language model with its key-value cache, for `decode.py`. Needs PyTorch.

Usage: `python examples/export_decoder.py distilbert/distilgpt2 DECODER.onnx`.
"""

import argparse

import torch
import transformers


class WithCache(torch.nn.Module):
    """Takes and gives the cache as plain tensors: a key and a value for each layer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2])) or None)
        result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(model, path):
    decoder, ids = WithCache(model).eval(), torch.arange(10).reshape(2, 5)
    with torch.no_grad():
        _, *past = decoder(ids, torch.ones_like(ids), ids, [])
    names = [f"{i // 2}.{('key', 'value')[i % 2]}" for i in range(len(past))]
    rows = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    slots = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    torch.onnx.export(
        decoder,
        (ids[:, :3].clone(), torch.ones(2, 8, dtype=torch.int64), torch.arange(5, 8).repeat(2, 1), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{n}" for n in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(rows, rows, rows, [slots] * len(past)),
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a Hugging Face name or folder")
    parser.add_argument("path")
    args = parser.parse_args()
    source = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, attn_implementation="eager", dtype=torch.float32
    )
    export(source, args.path)
