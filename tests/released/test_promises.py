"""Programs written for a released jaxonnx keep working, and what they stored keeps opening."""

import json
import pickle
import pickletools
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx

import jaxonnx
from tests.released import make
from tests.support import assert_close

FORMAT_1 = Path(__file__).parent / "format_1"  # written by commit b057685
RESULTS, WEIGHTS = (dict(np.load(FORMAT_1 / f"{name}.npz")) for name in ("results", "weights"))


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize("name", RESULTS)
def test_a_released_pickle_opens_whole(name):
    thing = pickle.loads((FORMAT_1 / f"{name}.pickle").read_bytes())
    assert_close(make.results(name, thing), RESULTS[name])
    assert_close(
        make.weights_by_path(name, thing), {k: x for k, x in WEIGHTS.items() if k.startswith(name)}, 0, 0
    )


@pytest.mark.parametrize("name", RESULTS)
def test_a_released_checkpoint_fits_a_fresh_model_or_layer(name):
    thing = make.build(lambda x: x)[name]
    assert make.weights_by_path(name, thing).keys() == {path for path in WEIGHTS if path.startswith(name)}

    def restored(tree):
        def read(path, leaf):
            return jax.device_put(WEIGHTS[name + jax.tree_util.keystr(path)]) if eqx.is_array(leaf) else leaf

        return jax.tree.map_with_path(read, tree)

    if name.startswith("flax"):
        nnx.update(thing, restored(nnx.state(thing, nnx.Any(nnx.Param, nnx.BatchStat))))
    assert_close(make.results(name, thing if name.startswith("flax") else restored(thing)), RESULTS[name])


def test_a_released_onnx_file_opens():
    assert_close(jaxonnx.load(FORMAT_1 / "saved.onnx")(make.IMAGES), RESULTS["model"])


@pytest.mark.parametrize("name", RESULTS)
def test_a_new_pickle_names_no_private_module(name):
    data = pickle.dumps(pickle.loads((FORMAT_1 / f"{name}.pickle").read_bytes()))
    modules = {text for _, text, _ in pickletools.genops(data) if str(text).startswith("jaxonnx")}
    assert modules <= {"jaxonnx.model", "jaxonnx.pickles", "jaxonnx.flax", "jaxonnx.equinox"}
    assert_close(make.results(name, pickle.loads(data)), RESULTS[name])


def test_a_pickle_from_a_later_release_says_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jaxonnx.pickles, "FORMAT", 99)
        data = pickle.dumps(jaxonnx.load(FORMAT_1 / "saved.onnx"))
    with pytest.raises(jaxonnx.UnsupportedError, match=r"format 99.*Upgrade"):
        pickle.loads(data)


def test_every_released_signature_holds():
    """Released parameters keep their order, kind and default. A new one is optional, and takes no place."""
    today = make.signatures()
    for name, released in json.loads((FORMAT_1 / "signatures.json").read_text()).items():
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert [p for p in today[name] if "POSITIONAL" in p][: len(positional)] == positional, name
        assert set(released) <= set(today[name]), name
        added = (parameter for parameter in set(today[name]) - set(released) if "VAR_" not in parameter)
        assert all(parameter.split(" ", 2)[2] for parameter in added), name
