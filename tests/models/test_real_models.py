"""Real models against ONNX Runtime and PyTorch: `make test-models`. The figures print with `-s`."""

import jax
import numpy as np
import onnx
import pytest
import torch

import jaxonnx
from jaxonnx.comparison import relative_error
from tests.models.zoo import ZOO, path_of
from tests.support import normal, run_onnxruntime

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"
)

# As a share of the output's largest magnitude. docs/models.md gives the reasons for the looser ones.
TOLERANCE = dict.fromkeys(ZOO, 1e-3)
# Their exporters fuse or fold some parameters, which then have no counterpart in PyTorch.
FOLDED = {"resnet-50", "mobilenet-v2", "rt-detr", "deformable-detr"}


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


def counterpart(value, parameters):
    """PyTorch's gradient for the parameter that holds `value`, which the exporter may have transposed."""
    for parameter in parameters:
        for turn in (np.asarray, np.transpose):
            weight = turn(parameter.detach().numpy())
            if weight.squeeze().shape == value.squeeze().shape and np.array_equal(
                weight.squeeze(), value.squeeze()
            ):
                return parameter, turn(parameter.grad.numpy()).reshape(value.shape)
    return None, None


def test_gradients_match_pytorch(loaded, monkeypatch):
    name, model = loaded
    if ZOO[name].source is None:
        pytest.skip("no PyTorch source")
    module, feeds = ZOO[name].source().requires_grad_(), ZOO[name].inputs(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "detach", lambda tensor: tensor)  # ONNX has no such operator
        outputs = module(*map(torch.tensor, feeds.values()))
    weights = [normal(*y.shape) for y in outputs]
    torch.autograd.backward(outputs, [torch.tensor(w) for w in weights])
    parameters = [p for p in module.parameters() if p.grad is not None]
    scale = max(p.grad.abs().max().item() for p in parameters)

    def loss(params):
        return sum((y * w).sum() for y, w in zip(model.run(feeds, params=params).values(), weights))

    matched, worst = set(), 0.0
    for key, gradient in jax.jit(jax.grad(loss))(model.params).items():
        assert np.isfinite(gradient).all(), key
        parameter, expected = counterpart(np.asarray(model.params[key]), parameters)
        assert parameter is not None or name in FOLDED, f"{key} trains, but is no parameter in PyTorch"
        if parameter is not None:
            matched.add(id(parameter))
            # Some gradients, such as that of a key's bias, are 0 but for rounding.
            worst = max(worst, np.abs(gradient - expected).max() / max(np.abs(expected).max(), 1e-3 * scale))
    print(f"{name}: gradient error {worst:.1e} over {len(matched)} of {len(parameters)} parameters")
    assert worst <= 1e-3
    assert len(matched) == len(parameters) or (name in FOLDED and matched)
