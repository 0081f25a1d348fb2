"""Imports point one way, and go through what each package offers."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "jaxonnx"
# A layer may import those before it.
LAYERS = [
    *("_core", "_kernels", "ops", "spatial", "_domains"),
    *(f"_convert.{step}" for step in ("files", "graph", "program", "passes", "run", "control")),
    *(
        "_convert",
        "convert",
        "_inspect",
        "_source",
        "model",
        "_export",
        "_pytorch",
        "pickles",
        "backend",
        "flax",
        "equinox",
        "_cli",
        "__main__",
    ),
]
# The layers' shared settings. Released pickles fix this module's name.
EXCEPTIONS = {"jaxonnx.spatial._transformer"}


def layer_of(module):
    inner = module.removeprefix("jaxonnx.") + "."
    return next((i for i, layer in enumerate(LAYERS) if inner.startswith(layer + ".")), None)


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = PACKAGE.parent / node.module.replace(".", "/") / alias.name
                is_module = inner.is_dir() or inner.with_suffix(".py").is_file()
                yield f"{node.module}.{alias.name}" if is_module else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_what_lower_ones_offer(layer):
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = layer_of(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        for module in imported_modules(path) if own == LAYERS.index(layer) else ():
            other = layer_of(module) if module.startswith("jaxonnx.") else own
            is_offered = (PACKAGE.parent / module.replace(".", "/")).is_dir() or module.count(".") == 1
            if other > own or (other < own and not is_offered and module not in EXCEPTIONS):
                wrong.append(f"{path.name} imports {module}")
            if module.startswith(("jax.", "jaxlib.", "onnx.")) and re.search(r"\._(?!_)", module):
                wrong.append(f"{path.name} imports the private {module}")
    assert wrong == []
