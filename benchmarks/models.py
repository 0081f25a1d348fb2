"""The rows for whole models."""

import jax
import numpy as np
import torch

import jaxonnx
from benchmarks.fresh import RATE, training_step
from benchmarks.harness import DEVICE, ORT, TORCH, US, Compiled, Row, ort_runner, to_torch
from examples.export_spatial_transformer import SpatialTransformer, export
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


def _training_row(group, label, model, module, inputs):
    """One step of gradient descent, the same on both sides."""
    step = Compiled(training_step(model), model.params, inputs, donate=0)

    def ours():
        value, params = step()
        step.inputs = (params, step.inputs[1])
        return [value, *params.values()]

    vars(ours).update(compile_seconds=step.compile_seconds, peak_bytes=step.peak_bytes)
    module, tensors = module.to(DEVICE).requires_grad_(), [to_torch(x) for x in inputs]
    optimiser = torch.optim.SGD(module.parameters(), RATE)

    def theirs():
        optimiser.zero_grad()
        value = sum((y**2).mean() for y in jax.tree.leaves(module(*tensors)))
        value.backward()
        optimiser.step()
        return [value]

    return Row(group, label, {US: ours, TORCH: theirs})


def transformer():
    torch.manual_seed(0)
    network, images = SpatialTransformer(), normal(64, 1, 42, 42)
    for dynamo in (True, False):
        model = jaxonnx.load(export(network.cpu(), torch.tensor(images), dynamo))
        yield _training_row(
            "Training step of a spatial transformer", f"batch 64, dynamo={dynamo}", model, network, [images]
        )


def inference():
    for name, feeds in INPUTS.items():
        model, module = jaxonnx.load(path_of(name)), ZOO[name].source().to(DEVICE)
        inputs, tensors = jax.device_put(list(feeds.values())), [to_torch(x) for x in feeds.values()]
        contenders = {
            US: lambda model=model, inputs=inputs: jax.tree.leaves(model(*inputs)),
            ORT: ort_runner(path_of(name), feeds),
            TORCH: torch.inference_mode()(lambda module=module, tensors=tensors: module(*tensors)),
        }
        yield Row(
            "Inference",
            _label(name),
            contenders,
            peak_bytes=Compiled(model.apply, model.params, *inputs).peak_bytes,
        )


def training():
    for name, feeds in INPUTS.items():
        yield _training_row(
            "Training step",
            _label(name),
            jaxonnx.load(path_of(name)),
            ZOO[name].source(),
            list(feeds.values()),
        )
