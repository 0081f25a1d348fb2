"""`from_torch` keeps what only the module knows. PyTorch is the oracle."""

import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import jaxonnx
from tests.fixtures.training_networks import made, trained_in_pytorch
from tests.support import assert_close, normal, run_onnxruntime
from tests.training import distances, trained

X = normal(6, 4)


class Net(nn.Module):
    """A module of the given parts, whose forward pass is `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def assert_trains_alike(module, model, inputs=(X,)):
    found = distances(trained(model, inputs), trained_in_pytorch(module, inputs))
    assert None not in found.values() and max(found.values()) < 1e-4, found


def in_eval(module, x):
    return copy.deepcopy(module).eval()(torch.tensor(x)).detach().numpy()


def test_it_leaves_the_module_and_survives_saving_and_pickling_without_pytorch(tmp_path):
    module, (x,) = made("resnet")
    before = copy.deepcopy(module.state_dict())
    model = jaxonnx.from_torch(module, x[:1])
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    assert (module.training, module.early.training, module.late.training) == (True, False, True)
    assert model.params.keys() == {name for name, p in module.named_parameters() if p.requires_grad}
    assert model.inputs[0].shape == ("batch", 2, 7, 7)
    assert_close([model(x), *run_onnxruntime(model.to_proto(), {"x": x})], [in_eval(module, x)] * 2)
    model.save(tmp_path / "model.onnx")
    assert_trains_alike(module, jaxonnx.load(tmp_path / "model.onnx"), [x])
    script = "import pickle, sys; pickle.load(sys.stdin.buffer).weights; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(model), check=True)


def test_one_parameter_is_one_entry_under_its_first_name():
    module, inputs = made("language_model")
    model = jaxonnx.from_torch(module, *inputs)
    assert {w.name: w.tied_to for w in model.weights if w.tied_to} == {"embedding.weight": ("head.weight",)}
    state = {name: x.numpy() for name, x in module.state_dict().items()}
    assert model.replace(params=state).params.keys() == model.params.keys()
    assert "embedding.weight" in jaxonnx.load(model.to_proto(), frozen=["head.*"]).buffers
    assert_trains_alike(module, model, inputs)


def stopping(self, x):
    h = self.a(x)
    with torch.no_grad():
        gate, best = self.b(h).sigmoid(), h.max(1, keepdim=True).values
    return self.b(h) * gate + best * h + h.data * h.detach() + self.table * self.plain


def test_no_grad_data_and_detach_stop_gradients():
    module = Net(stopping, table=torch.ones(4), unused=nn.Linear(2, 2))
    module.plain = torch.ones(4)
    model = jaxonnx.from_torch(module, X)
    assert (list(model.buffers), "unused.weight" in model.params) == (["table"], True)
    assert_trains_alike(module, model)


def test_dropout_is_kept_but_for_a_submodule_in_eval():
    parts = {"kept": nn.Dropout(0.25), "off": nn.Dropout(0.9).eval()}
    module = Net(lambda self, x: functional.dropout(self.off(self.kept(x)), 0.5, self.training), **parts)
    model, ones = jaxonnx.from_torch(module, X), np.ones((1000, 4), np.float32)
    assert_close(model(ones), ones)
    y, _ = model.apply_training(model.params, model.buffers, ones, key=jax.random.key(0))
    assert_close([np.unique(y), np.mean(y != 0)], [np.float32([0, 1 / 0.375]), 0.375], atol=0.03)
    assert not model.to_proto().training_info


def test_a_module_in_eval_trains_as_after_train():
    module = Net(lambda self, x: self.b(self.norm(self.a(x))), norm=nn.BatchNorm1d(4, momentum=0.3))
    assert_trains_alike(module, jaxonnx.from_torch(copy.deepcopy(module).eval(), X))


def branching(self, x):
    h = self.norm(self.a(x))
    if not self.training:
        return h - self.centre
    self.centre.mul_(0.9).add_(0.1 * h.detach().abs().mean(0))
    return h + self.b(h) - self.centre


def test_a_module_that_computes_something_else_in_training():
    parts = {"norm": nn.BatchNorm1d(4), "centre": torch.zeros(4)}
    module = Net(branching, **parts)
    module.b = nn.utils.parametrizations.spectral_norm(module.b)
    model = jaxonnx.load(jaxonnx.from_torch(module, X).to_proto())
    assert_close([model(X), *run_onnxruntime(model.to_proto(), {"inputs_0": X})], [in_eval(module, X)] * 2)
    assert_trains_alike(module, model)
    part = model.cut()
    with pytest.raises(jaxonnx.UnsupportedError, match="something else in training"):
        part.apply_training(part.params, part.buffers, X)


def test_recurrent_layers_and_an_instance_norm_that_keeps_statistics():
    parts = {"lstm": nn.LSTM(4, 4, batch_first=True), "norm": nn.InstanceNorm1d(3, track_running_stats=True)}
    module, x = Net(lambda self, x: self.b(self.lstm(self.norm(self.a(x)))[0]), **parts), normal(5, 3, 4)
    assert_trains_alike(module, jaxonnx.from_torch(module, x), [x])


def test_free_axes_can_be_named():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)
    model = jaxonnx.from_torch(layer, normal(2, 3, 4), dynamic_shapes=({0: "batch", 1: "length"},))
    assert (model.inputs[0].shape, bool(model.to_proto().training_info)) == (("batch", "length", 4), False)
    assert_close(model(normal(1, 7, 4)), in_eval(layer, normal(1, 7, 4)))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Net(lambda self, x: Reversal.apply(self.a(x))), "'Reversal', with a backward pass of its own"),
        (nn.BatchNorm1d(4, momentum=None), "momentum=None"),
        (Net(lambda self, x: x if x.sum().item() > 0 else -x), "PyTorch cannot export"),
        (torch.sin, "expected a torch.nn.Module"),
    ],
)
def test_what_cannot_be_kept_is_refused(module, message):
    with pytest.raises(jaxonnx.Error, match=message):
        jaxonnx.from_torch(module, X)
