"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import doctest
import inspect
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxonnx
from docs import list_operators
from tests.support import assert_close, normal, run_onnxruntime

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for page in PAGES}


@pytest.mark.sweep_except("README", "api", "control-flow", "shapes")
@pytest.mark.parametrize("page", [name for name, samples in SAMPLES.items() if samples])
def test_the_samples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "sample"}
    with jax.numpy_dtype_promotion("standard"):
        for sample in SAMPLES[page]:
            exec(compile(sample, page, "exec"), namespace)
    for saved in tmp_path.glob("*.onnx"):  # the samples' own assertions have run; this is what they leave
        image = normal(2, 1, 42, 42)
        assert_close([jaxonnx.load(saved)(image)], run_onnxruntime(saved, {"image": image}), 1e-4, 1e-4)


@pytest.mark.parametrize("module", [jaxonnx.ops, jaxonnx.spatial], ids=lambda module: module.__name__)
def test_the_docstring_examples_give_what_they_show(module):
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    failed = []
    for name in module.__all__:
        namespace = {**vars(module), "np": np, "jax": jax, "jnp": jax.numpy}
        example = parser.get_doctest(getattr(module, name).__doc__, namespace, name, None, None)
        failed += [name] * bool(runner.run(example).failed)
    assert failed == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks/results/README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([\w./-]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_list_of_operators_is_current():
    assert (ROOT / "docs/operators.md").read_text() == list_operators.page(), "run `make docs`"


def table_entries(page, prefix):
    """What the first column of a page's tables shows as code after `prefix`: name -> its arguments."""
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / page).read_text(), re.M)
    return dict(re.findall(rf"`{prefix}(\w+)(\(.*?\))?`", " ".join(cells)))


def test_the_tables_list_exactly_what_is_public():
    assert table_entries("api.md", r"jaxonnx\.").keys() == {*jaxonnx.__all__, "flax", "equinox"}
    functions = {name for name, arguments in table_entries("spatial.md", "").items() if arguments}
    assert functions == set(jaxonnx.spatial.__all__)


def test_the_model_s_members_are_shown_with_their_real_signatures():
    def arguments(member):
        if not inspect.isfunction(member):
            return ""
        parameters = list(inspect.signature(member).parameters.values())[1:]
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))

    names = [name for name in (*dir(jaxonnx.Model), "params", "buffers") if not name.startswith("_")]
    assert table_entries("api.md", r"model\.") == {
        n: arguments(getattr(jaxonnx.Model, n, None)) for n in names
    }
