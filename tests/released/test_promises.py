"""Programs written for a released jaxonnx keep working, and what they stored keeps opening."""

import ast
import functools
import json
import pickle
import pickletools
import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxonnx
from tests.released import make
from tests.support import assert_close, run_onnxruntime

# Written by commits b057685 and c5c920f.
FORMAT_1, FORMAT_2 = FORMATS = [Path(__file__).parent / f"format_{number}" for number in (1, 2)]
STORED = [path.with_suffix("") for folder in FORMATS for path in sorted(folder.glob("*.pickle"))]
MODELS = [stored for stored in STORED if stored.name in make.MODELS]


def each(cases):
    return pytest.mark.parametrize("stored", cases, ids=lambda stored: f"{stored.parent.name}-{stored.name}")


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def unpickled(stored):
    return pickle.loads(stored.with_suffix(".pickle").read_bytes())


def recorded_weights(stored):
    with np.load(stored.parent / "weights.npz") as weights:
        return {path: weights[path] for path in weights if re.match(rf"{stored.name}\W", path)}


def assert_as_recorded(stored, actual):
    tolerance = 2**-7 if stored.name == "half" else 1e-5  # the spacing of bfloat16 at 1
    with np.load(stored.parent / "results.npz") as results:
        assert_close(actual, results[stored.name], tolerance, tolerance)


def in_onnxruntime(proto):
    return run_onnxruntime(proto, {proto.graph.input[0].name: make.IMAGES})[0]


@each(STORED)
def test_a_released_pickle_opens_whole(stored):
    thing = unpickled(stored)
    assert_as_recorded(stored, make.results(stored.name, thing))
    assert_close(make.weights_by_path(stored.name, thing), recorded_weights(stored), 0, 0)


def test_a_released_pickle_keeps_its_half_type():
    assert unpickled(FORMAT_2 / "half")(make.IMAGES).dtype == jax.numpy.bfloat16


@each(MODELS)
def test_a_released_pickle_still_trains_and_saves(stored):
    model = unpickled(stored)
    assert_as_recorded(stored, in_onnxruntime(model.to_proto()))

    def loss(params):
        return (model.apply_training(params, model.buffers, make.IMAGES, key=jax.random.key(0))[0] ** 3).sum()

    assert all(gradient.any() for gradient in jax.jit(jax.grad(loss))(model.params).values())


@each(MODELS)
def test_a_released_onnx_file_opens(stored):
    model = jaxonnx.load(stored.parent / make.saved_file(stored.name))
    assert_as_recorded(stored, model(make.IMAGES))
    assert_as_recorded(stored, in_onnxruntime(model.to_proto()))


@each(MODELS)
def test_released_params_and_buffers_fit_a_fresh_model(stored):
    fresh, groups = make.build(stored.name), {"params": {}, "buffers": {}}
    for path, weight in recorded_weights(stored).items():
        group, name = re.fullmatch(r"\w+\.(\w+)\[(.*)\]", path).groups()
        groups[group][ast.literal_eval(name)] = weight
    model = fresh.replace(**groups)
    assert_as_recorded(stored, model(make.IMAGES))
    assert_as_recorded(stored, in_onnxruntime(model.to_proto()))


def layer_in_format_of(stored, monkeypatch):
    number = int(stored.parent.name.removeprefix("format_"))
    with monkeypatch.context() as patch:
        patch.setattr(jaxonnx, "load", functools.partial(jaxonnx.load, checkpoint_format=number))
        return make.build(stored.name)


def assert_migrates(stored, restored):
    """The steps in the changelog: today's model takes the weights of the restored layer."""
    assert_as_recorded(stored, make.results(stored.name, restored))
    if model_name := make.LAYERS[stored.name.partition("_")[2]]:
        old = restored[0].to_model(restored[1]) if isinstance(restored, tuple) else restored.to_model()
        model = make.MODELS[model_name]().replace(params=old.params, buffers=old.buffers)
        assert_as_recorded(stored, model(make.IMAGES))


@each([stored for stored in STORED if stored not in MODELS])
def test_a_released_state_tree_migrates(stored, monkeypatch):
    name, weights = stored.name, recorded_weights(stored)
    layer = layer_in_format_of(stored, monkeypatch)
    assert make.weights_by_path(name, layer).keys() == weights.keys()

    def read(path, leaf):
        return jax.device_put(weights[name + jax.tree_util.keystr(path)]) if eqx.is_array(leaf) else leaf

    restored = jax.tree.map_with_path(read, make.state_tree(name, layer))
    if name.startswith("flax"):
        from flax import nnx

        nnx.update(layer, restored)
        restored = layer
    assert_migrates(stored, restored)


@each([stored for stored in STORED if stored.with_suffix(".eqx").exists()])
def test_a_released_equinox_file_migrates(stored, monkeypatch):
    """Such a file holds the leaves in order, with no names."""
    like = layer_in_format_of(stored, monkeypatch)
    assert_migrates(stored, eqx.tree_deserialise_leaves(stored.with_suffix(".eqx"), like))


@each(STORED)
def test_a_new_pickle_names_no_private_module(stored):
    data = pickle.dumps(unpickled(stored))
    modules = {text for _, text, _ in pickletools.genops(data) if str(text).startswith("jaxonnx")}
    assert modules <= {"jaxonnx.model", "jaxonnx.pickles", "jaxonnx.flax", "jaxonnx.equinox"}
    assert_as_recorded(stored, make.results(stored.name, pickle.loads(data)))


def test_a_pickle_from_a_later_release_says_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jaxonnx.pickles, "FORMAT", 99)
        data = pickle.dumps(jaxonnx.load(FORMAT_1 / "saved.onnx"))
    with pytest.raises(jaxonnx.UnsupportedError, match=r"format 99.*Upgrade"):
        pickle.loads(data)


# Each has its upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {("jaxonnx.export", "opset KEYWORD_ONLY 22"): "opset KEYWORD_ONLY None"}


@pytest.mark.parametrize("module", make.MODULES)
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_every_released_signature_holds(folder, module):
    """Released parameters keep their order, kind and default. A new one is optional, and takes no place."""
    today = make.signatures(module)
    for name, released in json.loads((folder / "signatures.json").read_text()).items():
        if max((m for m in make.MODULES if name.startswith(f"{m}.")), key=len) != module:
            continue
        released = [CHANGED_DEFAULTS.get((name, parameter), parameter) for parameter in released]
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert [p for p in today[name] if "POSITIONAL" in p][: len(positional)] == positional, name
        assert set(released) <= set(today[name]), name
        added = (parameter for parameter in set(today[name]) - set(released) if "VAR_" not in parameter)
        assert all(parameter.split(" ", 2)[2] for parameter in added), name
