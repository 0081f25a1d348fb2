"""The rows for whole models."""

import functools
import importlib

import jax
import numpy as np
import torch

import jaxonnx
from benchmarks.harness import FLAX, ORT, TORCH, US, Row, Training, lazily, ort_runner, to_torch, training_row
from benchmarks.peers import DEVICE, HAS_TORCH
from tests.models.zoo import ZOO, path_of
from tests.support import normal

SENTENCES = np.random.default_rng(0).integers(1000, 20000, (8, 128))
INPUTS = {
    "resnet-50": {"pixel_values": normal(2, 3, 224, 224)},
    "mobilenet-v2": {"pixel_values": normal(2, 3, 224, 224)},
    "convnext": {"pixel_values": normal(4, 3, 128, 128)},
    "minilm": {"input_ids": SENTENCES, "attention_mask": SENTENCES * 0 + 1, "token_type_ids": SENTENCES * 0},
    "dinov2-small": {"pixel_values": normal(2, 3, 224, 224)},
    "rt-detr": {"pixel_values": normal(2, 3, 320, 320)},
}
WORDS = {name: ids[:1, :12] for name, ids in INPUTS["minilm"].items()}
# What people serve: one short sentence, one small picture, one frame of sound.
SMALL_INPUTS = {
    "resnet-50": {"pixel_values": normal(1, 3, 96, 96)},
    "mobilenet-v2": {"pixel_values": normal(1, 3, 224, 224)},
    "convnext": {"pixel_values": normal(1, 3, 128, 128)},
    "minilm": WORDS,
    "dinov2-small": {"pixel_values": normal(1, 3, 98, 98)},
    "silero-vad": ZOO["silero-vad"].inputs(0),
}
# Rounding to 8 bits as it runs magnifies any difference: at 8x128, ONNX Runtime with and without its
# optimisations differs from itself by 0.14.
NARROW_FILES = {"minilm-fused-float16": 1e-2, "minilm-int8": 0.2, "minilm-4bit": 1e-3}


def _label(name, feeds):
    return f"{name}, {'x'.join(map(str, next(iter(feeds.values())).shape))}"


def _inference_row(group, name, feeds, tolerance=1e-3):
    def ours():
        model = jaxonnx.load(path)
        inputs = {name: x if x.ndim == 0 else jax.device_put(x) for name, x in feeds.items()}
        return lambda: list(model.run(inputs).values())

    def theirs():
        module, tensors = ZOO[name].source().to(DEVICE), [to_torch(x) for x in feeds.values()]
        return torch.inference_mode()(lambda: module(*tensors))

    path, has_source = path_of(name), HAS_TORCH and ZOO[name].source
    contenders = {US: lazily(ours), ORT: ort_runner(path, feeds), TORCH: has_source and lazily(theirs)}
    return Row(group, _label(name, feeds), contenders, tolerance)


def inference():
    for name, feeds in INPUTS.items():
        yield _inference_row("Inference", name, feeds)


def small_inputs():
    for name, feeds in SMALL_INPUTS.items():
        yield _inference_row("Inference on small inputs", name, feeds)


def narrow_types():
    for name, tolerance in NARROW_FILES.items():
        for feeds in (INPUTS["minilm"], WORDS):
            yield _inference_row("Inference of float16 and quantised files", name, feeds, tolerance)


def _flax_networks():
    """None where Flax is missing, or does not import beside this JAX."""
    try:
        return importlib.import_module("benchmarks.flax_networks")
    except ImportError:
        return None


def training():
    flax = _flax_networks()
    for name, feeds in INPUTS.items():
        load, inputs = functools.partial(jaxonnx.load, path_of(name)), list(feeds.values())
        row = training_row("Training step", _label(name, feeds), load, ZOO[name].source, inputs)
        if flax and name in flax.NETWORKS:
            row.contenders[FLAX] = lazily(lambda n=name, x=inputs: Training(*flax.step_and_params(n, x), x))
        yield row
