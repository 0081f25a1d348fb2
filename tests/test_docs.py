"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import doctest
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxonnx
from docs import list_operators

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, samples in SAMPLES.items() if samples])
def test_the_samples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "sample"}
    with jax.numpy_dtype_promotion("standard"):
        for sample in SAMPLES[page]:
            exec(compile(sample, page, "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("module", [jaxonnx.ops, jaxonnx.spatial], ids=lambda module: module.__name__)
def test_the_docstring_examples_give_what_they_show(module):
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name in module.__all__:
        namespace = {**vars(module), "np": np, "jax": jax, "jnp": jax.numpy}
        runner.run(parser.get_doctest(getattr(module, name).__doc__, namespace, name, None, None))
    assert runner.failures == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([\w./-]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_list_of_operators_is_current():
    assert (ROOT / "docs/operators.md").read_text() == list_operators.page(), "run `make docs`"


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    methods = [name for name in dir(jaxonnx.Model) if not name.startswith("_")]
    modules = (jaxonnx, jaxonnx.ops, jaxonnx.spatial, jaxonnx.backend)
    names = [*methods, *(name for module in modules for name in module.__all__)]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
