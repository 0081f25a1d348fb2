"""The suites of rows, and what each needs. A suite's module is imported only when it runs."""

import importlib
import importlib.util

# Each name is a function of that module, which yields rows.
SUITES = {
    "linear": "operators",
    "interpolation": "operators",
    "resize": "operators",
    "looped": "operators",
    "pixels": "operators",
    "pooling": "operators",
    "convolution": "operators",
    "stragglers": "stragglers",
    "transformer": "transformer",
    "inference": "models",
    "small_inputs": "models",
    "narrow_types": "models",
    "training": "models",
    "suppression": "dynamic",
    "decoding": "dynamic",
}
_ZOO = ("torch", "transformers", "PIL")
_NEEDS = {
    "operators": (),
    "stragglers": (),
    "transformer": ("torch",),
    "models": _ZOO,
    "dynamic": (*_ZOO, "onnxruntime", "pytest"),
    "cold_start": (*_ZOO, "onnxruntime"),
}


def missing_packages(suite):
    return [name for name in _NEEDS[SUITES.get(suite, suite)] if not importlib.util.find_spec(name)]


def rows_of(suite):
    return getattr(importlib.import_module(f"benchmarks.{SUITES[suite]}"), suite)()
