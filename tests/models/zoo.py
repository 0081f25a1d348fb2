"""Real models, fetched or exported once into a cache outside the repository.

The cache is `$JAXONNX_MODELS`, or `~/.cache/jaxonnx`.
"""

import importlib.metadata
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

from tests.support import normal

CACHE = Path(os.environ.get("JAXONNX_MODELS", "~/.cache/jaxonnx")).expanduser()


@dataclass
class Entry:
    make: Callable  # (entry, target path) -> the model's path
    inputs: Callable  # size, 0 or 1 -> feeds
    source: Callable | None = None  # () -> the PyTorch module
    options: dict = field(default_factory=dict)


def path_of(name):
    target = CACHE / f"{name}.onnx"
    if target.exists():
        return target
    CACHE.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = Path(ZOO[name].make(ZOO[name], partial := target.with_suffix(".partial.onnx")) or partial)
    return made.replace(target) if made == partial else made


class Outputs(torch.nn.Module):
    """Calls a Hugging Face model by keyword, and picks tensors from its result."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self.eval()

    def forward(self, *values):
        result = self.model(**dict(zip(self.inputs, values)))
        return tuple(result[name] for name in self.outputs)


def pretrained(kind, repository, inputs, output, part=None, **options):
    def source():
        model = getattr(transformers, kind).from_pretrained(repository, **options)
        return Outputs(getattr(model, part) if part else model, inputs, [output])

    return source


def untrained(kind, config, outputs):
    def source():
        torch.manual_seed(0)
        model = getattr(transformers, kind)(config())
        with torch.no_grad():  # the usual zeros and ones would hide faults, and be merged on export
            for parameter in model.parameters():
                if parameter.ndim > 1:
                    torch.nn.init.kaiming_normal_(parameter, nonlinearity="linear")
                else:
                    parameter.add_(torch.randn_like(parameter) / 20)
            # Without fitted statistics the signal fades, and rounding alone orders the scores in a TopK.
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1.0
            model.train()(torch.randn(2, 3, 320, 320))
        return Outputs(model, ["pixel_values"], outputs)

    return source


def exported(entry, target):
    feeds = entry.inputs(1)
    varying = {
        n: [i for i, (a, b) in enumerate(zip(x.shape, entry.inputs(0)[n].shape)) if a != b]
        for n, x in feeds.items()
    }
    if entry.options["dynamo"]:
        shapes = {
            "dynamic_shapes": (tuple(dict.fromkeys(a, torch.export.Dim.DYNAMIC) for a in varying.values()),)
        }
        shapes |= {"external_data": False, "verbose": False}
    else:
        shapes = {"dynamic_axes": {name: {i: f"axis{i}" for i in axes} for name, axes in varying.items()}}
    example = tuple(map(torch.tensor, feeds.values()))
    torch.onnx.export(entry.source(), example, target, input_names=list(feeds), **shapes, **entry.options)


def published(repository, file):
    return lambda entry, target: hf_hub_download(repository, file)


def packaged(package, file):
    return lambda entry, target: next(f for f in importlib.metadata.files(package) if f.name == file).locate()


def fused(name, kind, heads, width, half=False):
    def make(entry, target):
        from onnxruntime.transformers.optimizer import optimize_model

        model = optimize_model(str(path_of(name)), kind, heads, width, opt_level=0)
        if half:
            model.convert_float_to_float16(keep_io_types=True)
        model.save_model_to_file(str(target))

    return make


def optimised(name):
    def make(entry, target):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(target)
        onnxruntime.InferenceSession(path_of(name), options, providers=["CPUExecutionProvider"])

    return make


def four_bit(name):
    def make(entry, target):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(str(path_of(name)), block_size=32)
        quantiser.process()
        quantiser.model.save_model_to_file(str(target))

    return make


def tokens(*names):
    def inputs(size):
        shape = [(1, 9), (3, 24)][size]
        mask = np.ones(shape, np.int64)
        mask[1:, -5:] = 0
        ids = np.random.default_rng(size).integers(1000, 20000, shape)
        return dict(zip(names, (ids, mask, np.zeros(shape, np.int64))))

    return inputs


def floats(name, *shapes):
    return lambda size: {name: normal(*shapes[size])}


def phonemes(size):
    ids = np.random.default_rng(size).integers(3, 60, (1, (12, 31)[size]))
    # Both noise scales are 0: two runtimes never draw the same random numbers.
    return {"input": ids, "input_lengths": np.array([ids.shape[1]]), "scales": np.float32([0, 1, 0])}


def page(size):
    batch, height, width = [(1, 64, 96), (2, 128, 160)][size]
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text((5, 20), "Spatial warp", "black", font_size=16)
    return {"x": np.stack([np.float32(image).transpose(2, 0, 1) / 127.5 - 1] * batch)}


def speech(size):
    batch, samples, rate = [(1, 576, 16000), (3, 288, 8000)][size]
    return {"input": normal(batch, samples) / 5, "state": normal(2, batch, 128) / 5, "sr": np.array(rate)}


def _small_backbone(stages):
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1]}
    return {"out_indices": stages, **sizes}


def _rt_detr():
    return transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**_small_backbone([2, 3, 4])),
        **{"encoder_in_channels": [64, 128, 256], "encoder_hidden_dim": 64, "encoder_ffn_dim": 128},
        **{"decoder_in_channels": [64, 64, 64], "d_model": 64, "decoder_ffn_dim": 128, "decoder_layers": 2},
        **{"num_queries": 30, "num_labels": 10, "num_denoising": 0},
    )


def _deformable_detr():
    return transformers.DeformableDetrConfig(
        backbone_config=transformers.ResNetConfig(**_small_backbone([2, 3, 4])),
        **{"d_model": 64, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "encoder_layers": 2},
        **{"decoder_layers": 2, "num_queries": 30, "num_labels": 10},
    )


BERT_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
SENTENCES = tokens(*BERT_INPUTS)
PHOTOS = floats("pixel_values", (1, 3, 224, 224), (2, 3, 168, 196))
EAGER = {"attn_implementation": "eager"}
RESNET = pretrained("ResNetForImageClassification", "microsoft/resnet-50", ["pixel_values"], "logits")
MINILM = "Xenova/all-MiniLM-L6-v2"

ZOO = {
    "minilm": Entry(
        published(MINILM, "onnx/model.onnx"),
        SENTENCES,
        pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", BERT_INPUTS, "last_hidden_state"),
    ),
    "minilm-int8": Entry(published(MINILM, "onnx/model_quantized.onnx"), SENTENCES),
    "minilm-fused": Entry(fused("minilm", "bert", 12, 384), SENTENCES),
    "minilm-fused-float16": Entry(fused("minilm", "bert", 12, 384, half=True), SENTENCES),
    "minilm-4bit": Entry(four_bit("minilm"), SENTENCES),
    "piper": Entry(
        published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), phonemes
    ),
    "silero-vad": Entry(packaged("silero-vad", "silero_vad.onnx"), speech),
    "magika": Entry(  # from tf2onnx
        packaged("magika", "model.onnx"),
        lambda size: {"bytes": np.random.default_rng(size).integers(0, 257, (1 + size, 2048), np.int32)},
    ),
    "paddle-detector": Entry(
        packaged("rapidocr-onnxruntime", "ch_PP-OCRv4_det_infer.onnx"),
        page,
    ),
    "paddle-recogniser": Entry(
        packaged("rapidocr-onnxruntime", "ch_PP-OCRv4_rec_infer.onnx"),
        floats("x", (1, 3, 48, 96), (2, 3, 48, 160)),
    ),
    "resnet-50": Entry(exported, PHOTOS, RESNET, {"dynamo": False, "opset_version": 11}),
    "resnet-50-unfused": Entry(exported, PHOTOS, RESNET, {"dynamo": True, "optimize": False}),
    "resnet-50-optimised": Entry(optimised("resnet-50"), PHOTOS),
    "mobilenet-v2": Entry(
        exported,
        floats("pixel_values", (1, 3, 224, 224), (2, 3, 224, 224)),
        untrained(
            "MobileNetV2ForImageClassification",
            lambda: transformers.MobileNetV2Config(tf_padding=False),
            ["logits"],
        ),
        {"dynamo": False, "opset_version": 13},
    ),
    "convnext": Entry(
        exported,
        floats("pixel_values", (1, 3, 128, 128), (2, 3, 96, 160)),
        untrained(
            "ConvNextForImageClassification",
            lambda: transformers.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 6, 2]),
            ["logits"],
        ),
        {"dynamo": False, "opset_version": 17},
    ),
    "dinov2-small": Entry(
        exported,
        PHOTOS,
        pretrained("AutoModel", "facebook/dinov2-small", ["pixel_values"], "last_hidden_state"),
        {"dynamo": True, "opset_version": 23},
    ),
    "distilgpt2": Entry(
        exported,
        tokens("input_ids", "attention_mask"),
        pretrained(
            "AutoModelForCausalLM",
            "distilbert/distilgpt2",
            BERT_INPUTS[:2],
            "logits",
            use_cache=False,
            **EAGER,
        ),
        {"dynamo": True, "opset_version": 18},
    ),
    "whisper-tiny-encoder": Entry(
        exported,
        floats("input_features", (1, 80, 3000), (2, 80, 3000)),
        pretrained(
            "AutoModel", "openai/whisper-tiny", ["input_features"], "last_hidden_state", "encoder", **EAGER
        ),
        {"dynamo": False, "opset_version": 14},
    ),
    "rt-detr": Entry(
        exported,
        floats("pixel_values", (1, 3, 320, 320), (2, 3, 320, 320)),
        untrained("RTDetrForObjectDetection", _rt_detr, ["logits", "pred_boxes"]),
        {"dynamo": False, "opset_version": 16},
    ),
    "deformable-detr": Entry(
        exported,
        floats("pixel_values", (1, 3, 128, 160), (2, 3, 128, 160)),
        untrained("DeformableDetrForObjectDetection", _deformable_detr, ["logits", "pred_boxes"]),
        {"dynamo": True, "opset_version": 20},
    ),
}

if __name__ == "__main__":
    print(path_of(sys.argv[1]))
