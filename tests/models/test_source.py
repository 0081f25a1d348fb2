"""Every real model as source, against the model itself."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx._convert.passes import pipeline
from tests.inspect.test_source import GRAPHS, model_of
from tests.inspect.written import of_model, value_and_gradients, written
from tests.models.zoo import ZOO, path_of

MOST_LINES = {"resnet-50": 150, "resnet-50-unfused": 150, "minilm": 200}
TOLERANCES = {"minilm-fused-float16": 5e-3}  # a few roundings of float16


def assert_passes_ruff(folder):
    for rules in (["--isolated"], ["--config", Path(__file__).parents[2] / "pyproject.toml"]):
        subprocess.run(
            [sys.executable, "-m", "ruff", "check", "--no-cache", "-q", *rules, folder], check=True
        )


def test_small_graphs_pass_ruff(tmp_path):
    for i, nodes in enumerate(GRAPHS.values()):
        model_of(nodes, max_loop_iterations=8).write_source(tmp_path / str(i))
    assert_passes_ruff(tmp_path)


def error(actual, expected):
    a, e = (
        np.concatenate([np.ravel(x).astype(float) for x in [[], *jax.tree.leaves(y)]])
        for y in (actual, expected)
    )
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    return np.linalg.norm(a - e) / max(np.linalg.norm(e), 1e-30)


@pytest.mark.parametrize("name", [name for name in ZOO if name != "piper"])
def test_source_gives_the_models_outputs_and_gradients(name, tmp_path, monkeypatch):
    # Another layout rounds otherwise, which moves some values across a ReLU's kink, where the gradient jumps.
    monkeypatch.setitem(pipeline.PIPELINE, "speed", [])
    source = written(jaxonnx.load(path_of(name)), tmp_path)
    assert_passes_ruff(tmp_path)
    assert len(source.text.splitlines()) < MOST_LINES.get(name, 2000)
    model, weights = jaxonnx.load(path_of(name), weight_names="modules"), source.load_weights()
    small, large = ([feeds[key] for key in model.input_names] for feeds in map(ZOO[name].inputs, (0, 1)))
    errors = [*map(error, value_and_gradients(source.apply, weights, small), of_model(model, small))]
    errors.append(error(jax.jit(lambda weights: source.apply(weights, *large))(weights), model(*large)))
    print(name, len(source.text.splitlines()), "lines; errors", *(f"{e:.0e}" for e in errors))
    assert max(errors) < TOLERANCES.get(name, 1e-3)


def test_a_model_whose_shapes_depend_on_values_is_refused(tmp_path):
    with pytest.raises(jaxonnx.UnsupportedError, match=r"node '.*' \(Range\).*depends on values"):
        jaxonnx.load(path_of("piper")).write_source(tmp_path)


def test_remat_needs_a_third_of_minilms_temporaries():
    def temporaries(remat):
        model, ids = jaxonnx.load(path_of("minilm"), remat=remat), np.ones((32, 256), np.int32)
        step = jax.jit(jax.value_and_grad(lambda p, ids: (model.apply(p, ids, ids, ids) ** 2).mean()))
        return step.lower(model.params, ids).compile().memory_analysis().temp_size_in_bytes

    assert 3 * max(temporaries(True), temporaries(["encoder.layer.*"])) < temporaries(False)
