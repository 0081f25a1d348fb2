"""The rows for whole models."""

import jax
import numpy as np
import torch

import jaxonnx
from benchmarks.harness import ORT, TORCH, US, Compiled, Row, ort_runner, to_torch, training_row
from benchmarks.peers import DEVICE, HAS_TORCH
from tests.models.zoo import ZOO, path_of
from tests.support import normal

SENTENCES = np.random.default_rng(0).integers(1000, 20000, (8, 128))
INPUTS = {
    "resnet-50": {"pixel_values": normal(2, 3, 224, 224)},
    "mobilenet-v2": {"pixel_values": normal(2, 3, 224, 224)},
    "minilm": {"input_ids": SENTENCES, "attention_mask": SENTENCES * 0 + 1, "token_type_ids": SENTENCES * 0},
    "dinov2-small": {"pixel_values": normal(2, 3, 224, 224)},
    "rt-detr": {"pixel_values": normal(2, 3, 320, 320)},
}


def _label(name):
    return f"{name}, {'x'.join(map(str, next(iter(INPUTS[name].values())).shape))}"


def inference():
    for name, feeds in INPUTS.items():
        model, module = jaxonnx.load(path_of(name)), ZOO[name].source().to(DEVICE if HAS_TORCH else "cpu")
        inputs, tensors = jax.device_put(list(feeds.values())), [to_torch(x) for x in feeds.values()]
        contenders = {
            US: lambda model=model, inputs=inputs: jax.tree.leaves(model(*inputs)),
            ORT: ort_runner(path_of(name), feeds),
            TORCH: HAS_TORCH
            and torch.inference_mode()(lambda module=module, tensors=tensors: module(*tensors)),
        }
        yield Row(
            "Inference",
            _label(name),
            contenders,
            peak_bytes=Compiled(model.apply, model.params, *inputs).peak_bytes,
        )


def training():
    for name, feeds in INPUTS.items():
        yield training_row(
            "Training step",
            _label(name),
            jaxonnx.load(path_of(name)),
            ZOO[name].source(),
            list(feeds.values()),
        )
