"""Ten steps of SGD end where PyTorch's did. `tests/fixtures/training_networks.py` recorded them."""

import jax
import numpy as np
import pytest

import jaxonnx
from tests.copies import through_pickle
from tests.support import assert_close, run_onnxruntime
from tests.training import FOLDER, ROUTES, distances, trained

NETWORKS = ("resnet", "language_model", "spatial_transformer", "flow")
LOST = {
    ("resnet", "default"),
    ("resnet", "torchscript"),
    ("language_model", "torchscript"),
    ("flow", "torchscript"),
}


def recorded(name, route, **options):
    state = dict(np.load(FOLDER / f"{name}.npz"))
    return jaxonnx.load(FOLDER / f"{name}_{route}.onnx", **options), [state.pop("input")], state


def assert_ends_at(model, inputs, state):
    found = distances(model := trained(model, inputs), state)
    assert None not in found.values() and max(found.values()) < 1e-4, found
    assert_close([model(*inputs)], run_onnxruntime(model.to_proto(), dict(zip(model.input_names, inputs))))


@pytest.mark.sweep_except("module", "default")
@pytest.mark.parametrize(("name", "route"), [(n, r) for n in NETWORKS for r in ROUTES if (n, r) not in LOST])
def test_a_file_that_holds_the_facts(name, route):
    frozen = ["early.*"] if (name, route) == ("resnet", "unoptimised") else []
    model, inputs, state = recorded(name, route, weight_names="modules", frozen=frozen)
    assert_ends_at(model, inputs, state)


def test_a_lost_detach_can_be_named_and_survives_saving():
    """The estimate is read by the next step and by nothing else, so stopping it is the source's `detach`."""
    plain, inputs, state = recorded("flow", "torchscript")
    estimates = [node.outputs[0] for node in plain.nodes if node.op_type == "Add"][1:4:2]
    model, _, _ = recorded("flow", "torchscript", stop_gradient=estimates, frozen=["start"])
    assert_ends_at(through_pickle(jaxonnx.load(model.to_proto())), inputs, state)


@pytest.mark.parametrize("route", ["default", "torchscript"])
def test_an_export_of_two_calls_keeps_where_gradients_stop(route):
    model, (x,), _ = recorded("flow", route, stop_gradient=["/update/*"] if route == "torchscript" else [])

    def twice(x):
        return model(x) + model(2 * x)

    exported = jaxonnx.export(twice, x.shape)
    assert_close(*(jax.jit(jax.grad(lambda x, f=f: (f(x) ** 2).sum()))(x) for f in (exported, twice)), 1e-4)


@pytest.mark.parametrize("route", ["default", "torchscript"])
def test_the_weights_say_what_was_assumed(route):
    reasons = [weight.reason for weight in recorded("resnet", route)[0].weights if len(weight.shape) == 4]
    assert len(reasons) == 3 and all("assumed" in reason and "folded a norm" in reason for reason in reasons)


@pytest.mark.parametrize("route", ["default", "torchscript"])
def test_tied_names_are_one_weight_until_a_checkpoint_parts_them(route):
    model, inputs, _ = recorded("language_model", route)
    (table,) = [weight for weight in model.weights if weight.tied_to]
    (head,), value = table.tied_to, model.params[table.name]
    assert (table.shape, table.kind, head in model.params) == ((9, 8), "param", False)
    assert model.replace(params={**model.params, head: value.T}).params.keys() == model.params.keys()
    parted = model.replace(params={**model.params, head: 2 * value.T})
    for again in (parted, through_pickle(parted), jaxonnx.load(parted.to_proto())):
        assert head in again.params
        assert_close(again(*inputs), 2 * model(*inputs), 1e-5, 1e-4)
    exported = jaxonnx.export(lambda tokens: model(tokens), inputs[0].astype(np.int32))
    assert_close(exported(*inputs), model(*inputs), 1e-5, 1e-4)
    hidden = model.nodes[-1].inputs[0]
    assert_close(model.cut(inputs=[hidden])(model.cut([hidden])(*inputs)), model(*inputs))


def test_one_value_for_merged_names_goes_to_each():
    old, inputs, _ = recorded("language_model", "default", checkpoint_format=2)
    model = recorded("language_model", "default")[0]
    assert model.params.keys() - old.params.keys() >= {"last_norm.weight"}
    old = old.replace(params={name: 1.5 * x + 0.1 for name, x in old.params.items()})
    assert_close(model.replace(params=old.params)(*inputs), old(*inputs), 1e-5, 1e-4)
