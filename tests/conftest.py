import contextlib
import gc
import hashlib
import importlib.util
import inspect
import os
import re
import traceback
from collections import defaultdict
from pathlib import Path

# These come before JAX starts. The sharding tests need four devices, and a test may change the flags.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
os.environ["XLA_FLAGS"] += " --xla_flags_reset=true"
os.environ["KERAS_BACKEND"] = "jax"

import jax
import pytest

XLA_FLAGS = os.environ["XLA_FLAGS"]
# `make test` installs these. On a machine that lacks one, the tests that import it are skipped.
OPTIONAL = {"chex", "equinox", "flax", "hypothesis", "keras", "onnx_ir", "onnxruntime", "onnxscript"}
OPTIONAL |= {"optax", "PIL", "re2", "skimage", "skl2onnx", "sklearn", "torch", "transformers"}

if importlib.util.find_spec("hypothesis"):
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=25,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would multiply in TF32


def _reason_to_skip(error):
    if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL:
        return f"needs {error.name}"
    frames = traceback.extract_tb(error.__traceback__)
    # Flax imports JAX's private names, so it can trail a JAX release.
    if isinstance(error, ImportError) and frames and "flax" in Path(frames[-1].filename).parts:
        return f"Flax does not import on JAX {jax.__version__}: {error}"
    return error.__cause__ and _reason_to_skip(error.__cause__)


@contextlib.contextmanager
def _skipped_without_optional_packages():
    try:
        yield
    except Exception as error:
        if reason := _reason_to_skip(error):
            pytest.skip(reason, allow_module_level=True)
        raise


class _Module(pytest.Module):
    def collect(self):
        with _skipped_without_optional_packages():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skipped_without_optional_packages():
        return (yield)


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_setup")
def pytest_runtest_setup_of_fixtures():
    with _skipped_without_optional_packages():
        return (yield)


def pytest_addoption(parser):
    parser.addoption(
        "--operator", help="run only the tests of one operator, such as GridSample or grid_sample"
    )
    parser.addoption("--one-in", type=int, default=1, help="run one in so many cases of each sweep")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    _mark_sweeps(items)
    _thin_sweeps(config.getoption("--one-in"), items)
    if name := config.getoption("--operator"):
        _keep_operator(name, items)


def _cases_by_test(items, marker):
    """Each test's cases are sorted by a hash, so that the first few are spread over every parameter."""
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: hashlib.sha256(item.name.encode()).digest()):
        if item.get_closest_marker(marker):
            cases[item.function].append(item)
    return cases.values()


def _mark_sweeps(items):
    """`sweep_except(2)` leaves two cases of a test in `make test`, and `sweep_except("a")` those named so."""
    for cases in _cases_by_test(items, "sweep_except"):
        wanted = cases[0].get_closest_marker("sweep_except").args
        if isinstance(wanted[0], int):
            kept = cases[: wanted[0]]
        else:
            kept = [case for case in cases if any(text in case.callspec.id for text in wanted)]
        for case in set(cases) - set(kept):
            case.add_marker("sweep")


def _thin_sweeps(one_in, items):
    left_out = {
        case for cases in _cases_by_test(items, "sweep") for i, case in enumerate(cases) if i % one_in
    }
    items[:] = [item for item in items if item not in left_out]


def _keep_operator(name, items):
    """A test belongs to an operator if its name, its case or its source names it."""
    letters = "_?".join(name.replace("_", "").lower())
    in_id = re.compile(rf"(?<![a-z]){letters}(?![a-z])", re.I)
    in_source = re.compile(rf'(ops\.|"|= ){letters}(_with_\w+)?\b', re.I)
    items[:] = [i for i in items if in_id.search(i.nodeid) or in_source.search(inspect.getsource(i.function))]


def pytest_collection_finish():
    """Tracing makes many small objects, and each full collection would walk thousands of tests too."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Compiling is most of the tests' time, so only those marked `tuned` compile as users do.

    The others skip LLVM's optimiser. JAX 0.10 also has an older code generator, which takes half as long.
    """
    is_plain = item.get_closest_marker("tuned") is None and jax.default_backend() == "cpu"
    if jax.config.read("jax_disable_most_optimizations") != is_plain:
        jax.config.update("jax_disable_most_optimizations", is_plain)
        if jax.__version_info__ < (0, 11):
            os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} --xla_cpu_use_fusion_emitters={str(not is_plain).lower()}"
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
