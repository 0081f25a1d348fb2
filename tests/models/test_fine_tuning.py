"""Names, dequantised weights and half precision on real models. The figures print with `-s`."""

import re
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
import transformers

import jaxonnx
from jaxonnx._cli.comparison import relative_error
from tests.models.zoo import SENTENCES, Outputs, path_of
from tests.support import normal, run_onnxruntime

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
FEEDS = SENTENCES(1)
LAYER_SIZE = 4 * (384 * 384 + 384) + 2 * 384 * 1536 + 1536 + 5 * 384


def gradients(model):
    def loss(params):
        (y,) = model.run(FEEDS, params=params).values()
        return (y * normal(*y.shape)).sum()

    return jax.device_get(jax.jit(jax.grad(loss))(model.params))


def cosine(a, b):
    a, b = (np.concatenate([x.ravel() for x in arrays], dtype=np.float64) for arrays in (a, b))
    return a @ b / np.sqrt((a @ a) * (b @ b))


@pytest.fixture(scope="module")
def float_gradients():
    return gradients(jaxonnx.load(path_of("minilm"), weight_names="modules"))


@pytest.mark.parametrize("name", ["minilm", "minilm-int8", "minilm-4bit", "minilm-fused"])
def test_a_pattern_for_a_layer_of_minilm_catches_all_of_it_or_warns(name):
    patterns = {"frozen": ["*"], "trainable": ["*layer.5.*"]}
    if name in ("minilm-int8", "minilm-4bit"):
        with pytest.warns(jaxonnx.ModelWarning, match="dequantize=True"):
            jaxonnx.load(path_of(name), **patterns)
    for weight_names in ("file", "modules"):
        model = jaxonnx.load(path_of(name), weight_names=weight_names, dequantize=True, **patterns)
        assert sum(p.size for p in model.params.values()) == LAYER_SIZE


@pytest.mark.parametrize("name", ["resnet-50", "dinov2-small", "magika", "paddle-recogniser"])
def test_no_made_up_name_is_left(name):
    model = jaxonnx.load(path_of(name), weight_names="modules")
    leaves = {name.rpartition(".")[2] for name in model.params | model.buffers}
    of_dinov2 = {"cls_token", "position_embeddings", "lambda1"}
    assert leaves <= {"weight", "bias", "running_mean", "running_var", *of_dinov2}


@pytest.mark.parametrize("name", ["minilm-int8", "minilm-4bit"])
def test_quantised_minilm_has_the_float_model_s_gradients(name, float_gradients):
    ours = gradients(jaxonnx.load(path_of(name), weight_names="modules", dequantize=True))
    assert ours.keys() == float_gradients.keys()
    whole = cosine(ours.values(), float_gradients.values())
    # The gradient of a key's bias is 0 but for rounding.
    worst = min(cosine([ours[n]], [g]) for n, g in float_gradients.items() if not n.endswith("key.bias"))
    print(f"{name}: cosine {whole:.3f}, and {worst:.3f} for the worst tensor")
    assert whole >= 0.9


@pytest.mark.parametrize("name", ["minilm-int8", "minilm-4bit"])
def test_quantised_minilm_is_saved_in_its_own_format(name):
    model, file = jaxonnx.load(path_of(name), dequantize=True), onnx.load(path_of(name))
    for ours, theirs in zip(model.to_proto().graph.initializer, file.graph.initializer, strict=True):
        assert onnx.numpy_helper.to_array(ours).tobytes() == onnx.numpy_helper.to_array(theirs).tobytes()
    tuned = model.replace(params={n: np.asarray(p) + normal(*p.shape) / 100 for n, p in model.params.items()})
    saved, first = tuned.to_proto(), "/encoder/layer.0/attention/self/query/Add_output_0"
    saved.graph.output.append(onnx.helper.make_empty_tensor_value_info(first))
    ours = tuned.run(FEEDS, outputs=[*model.output_names, first]).values()
    at_the_end, at_first = map(relative_error, ours, run_onnxruntime(saved, FEEDS))
    # Later layers round activations that differ in their last bits: ONNX Runtime's own results spread so far.
    assert at_first < 1e-5
    assert at_the_end < (6e-2 if name == "minilm-int8" else 1e-3)
    assert relative_error(run_onnxruntime(saved, FEEDS)[0], run_onnxruntime(file, FEEDS)[0]) > 0.2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_llama_in_bfloat16_is_right_at_position_1000(dynamo, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, initializer_range=0.2, use_cache=False, **sizes)
    config._attn_implementation = "eager"
    names = ["input_ids", "attention_mask", "position_ids"]
    source = Outputs(transformers.LlamaForCausalLM(config), names, ["logits"])
    inputs = (torch.randint(100, (1, 1024)), torch.ones(1, 1024).long(), torch.arange(1024)[None])
    torch.onnx.export(source, inputs, tmp_path / "llama.onnx", dynamo=dynamo, verbose=False)
    expected = source(*inputs)[0].detach().numpy()[:, 1000:]
    model = jaxonnx.load(tmp_path / "llama.onnx")
    half = model.astype(jnp.bfloat16)
    assert sum(x.nbytes for x in jax.tree.leaves(half)) < 0.51 * sum(x.nbytes for x in jax.tree.leaves(model))
    error = relative_error(half(*(x.numpy() for x in inputs))[:, 1000:], expected)
    theirs = relative_error(torch.autocast("cpu")(source)(*inputs)[0].detach().float()[:, 1000:], expected)
    print(f"error {error:.1e}, and {theirs:.1e} under PyTorch's autocast")
    assert error < 2 * theirs


def test_the_lora_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lora_minilm.py", "--out", str(tmp_path / "tuned.onnx")])
    with jax.numpy_dtype_promotion("standard"):
        runpy.run_path("examples/lora_minilm.py", run_name="__main__")
    before, after = map(int, re.findall(r"(\d+) of 96", capsys.readouterr().out))
    assert before < 24 and after > 84
