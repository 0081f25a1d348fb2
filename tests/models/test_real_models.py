"""Real models against ONNX Runtime and PyTorch: `make test-models`. The figures print with `-s`."""

import jax
import numpy as np
import onnx
import pytest
import torch

import jaxonnx
from jaxonnx._cli.comparison import relative_error
from tests.models.zoo import ZOO, path_of
from tests.support import normal, run_onnxruntime

pytestmark = [
    pytest.mark.tuned,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"),
]

# As a share of the output's largest magnitude. docs/models.md gives the reasons for the looser ones.
TOLERANCE = dict.fromkeys(ZOO, 1e-3) | {"minilm-int8": 3e-2}
# Their exporters fuse or fold some parameters, which then have no counterpart in PyTorch.
FOLDED = {"resnet-50", "mobilenet-v2", "rt-detr", "deformable-detr"}
# Of their millions of Relu inputs a few are within rounding of 0, so our side needs float64 too.
WIDENED = {"resnet-50-unfused"}


@pytest.fixture(scope="module", params=ZOO)
def loaded(request):
    yield request.param, jaxonnx.load(path_of(request.param))
    jax.clear_caches()


@pytest.mark.parametrize("size", [0, 1])
def test_outputs_match_onnxruntime(loaded, size):
    name, model = loaded
    feeds = ZOO[name].inputs(size)
    error = relative_error(list(model.run(feeds).values()), run_onnxruntime(path_of(name), feeds))
    print(f"{name}: output error {error:.1e}")
    assert error <= TOLERANCE[name]


def test_the_saved_model_gives_the_same_outputs(loaded, tmp_path):
    name, model = loaded
    model.save(saved := tmp_path / "saved.onnx")
    if "fused" not in name.split("-"):  # ONNX Runtime's optimizer writes nodes that the checker refuses
        onnx.checker.check_model(saved)
    feeds = ZOO[name].inputs(0)
    assert relative_error(run_onnxruntime(saved, feeds), run_onnxruntime(path_of(name), feeds)) == 0
    saved.unlink()


def pytorch_gradients(module, inputs, weights, monkeypatch, detaches):
    """(parameter, gradient) pairs, worked out in float64: in float32 a Relu near 0 may fall either way."""

    def tidy_cotangent(layer, inputs, y):
        # At batch 1 PyTorch 2.13 misreads a permuted one, and disagrees with its own finite differences.
        if y.requires_grad:
            y.register_hook(lambda cotangent: cotangent.clone(memory_format=torch.contiguous_format))

    module = module.double().requires_grad_()
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.register_forward_hook(tidy_cotangent)
    with monkeypatch.context() as patch:
        if not detaches:
            patch.setattr(torch.Tensor, "detach", lambda tensor: tensor)
        outputs = module(*(x.double() if x.is_floating_point() else x for x in map(torch.tensor, inputs)))
    torch.autograd.backward(outputs, [torch.tensor(w).double() for w in weights])
    reached = (p for p in module.parameters() if p.grad is not None)
    return [(p.detach().float().numpy().squeeze(), p.grad.float().numpy().squeeze()) for p in reached]


def counterpart(value, pairs):
    """Which of PyTorch's parameters holds `value`, and how to undo the exporter's transpose."""
    for number, (parameter, _) in enumerate(pairs):
        for turn in (np.asarray, np.transpose):
            if np.array_equal(turn(value.squeeze()), parameter):
                return number, turn
    return None, None


def test_gradients_match_pytorch(loaded, monkeypatch):
    name, model = loaded
    if ZOO[name].source is None:
        pytest.skip("no PyTorch source")
    feeds = ZOO[name].inputs(0)
    weights = [normal(*y.shape) for y in model.run(feeds).values()]
    detaches = ZOO[name].options.get("dynamo")  # the other exporter does not record it
    pairs = pytorch_gradients(ZOO[name].source(), feeds.values(), weights, monkeypatch, detaches)

    def loss(params):
        return sum(
            (y * w.astype(y.dtype)).sum() for y, w in zip(model.run(feeds, params=params).values(), weights)
        )

    with jax.enable_x64(name in WIDENED):
        params = jax.tree.map(lambda p: p.astype(float), model.params)
        gradients = jax.device_get(jax.jit(jax.grad(loss))(params))
    ours = {}
    for key, gradient in gradients.items():
        assert np.isfinite(gradient).all(), key
        number, turn = counterpart(np.asarray(model.params[key]), pairs)
        assert number is not None or name in FOLDED, f"{key} trains, but is no parameter in PyTorch"
        if number is not None:  # an exporter may store a transposed copy for each use
            ours[number] = ours.get(number, 0) + turn(np.squeeze(gradient))
    # Some gradients, such as that of a key's bias, are 0 but for rounding.
    floor = 1e-3 * max(np.abs(gradient).max() for _, gradient in pairs)
    worst = max(
        np.abs(g - pairs[i][1]).max() / max(np.abs(pairs[i][1]).max(), floor) for i, g in ours.items()
    )
    print(f"{name}: gradient error {worst:.1e} over {len(ours)} of {len(pairs)} parameters")
    assert worst <= 1e-3
    assert len(ours) == len(pairs) or name in FOLDED
