"""Keeping compiled programs on disk, so that a later process runs them without tracing or compiling."""

import functools
import os
import pickle
import platform
import re
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from jax.experimental import serialize_executable

from jaxonnx._convert.files import CacheFolder


def jit_with_cache(
    function: Callable[..., Any], folder: CacheFolder | None, identity: Callable[[], Any]
) -> Callable[..., Any]:
    """`jax.jit(function)`. `identity` gives all that the function closes over, with a stable `repr`."""
    jitted = jax.jit(function)
    if folder is None:
        return jitted
    programs: dict[Any, Callable[..., Any]] = {}

    def run(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if not all(
            isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves
        ):
            return jitted(*arguments)
        types = tuple(
            (x.shape, x.dtype) if isinstance(x, np.ndarray) else (x.aval, x.sharding) for x in leaves
        )
        signature = structure, types, jax.enable_x64.value, jax.default_matmul_precision.value
        if signature not in programs:
            key = repr((identity(), _environment(), _settings(), [jax.typeof(x) for x in leaves]))
            key_bytes = pickle.dumps((key, structure))  # unlike a `repr`, it has the static arguments' values
            is_local = all(isinstance(x, np.ndarray) or x.devices() == {_device()} for x in leaves)
            programs[signature] = _program(folder, key_bytes, function, arguments) if is_local else jitted
        return programs[signature](*arguments)

    return run


def _program(
    folder: CacheFolder, key: bytes, function: Any, arguments: tuple[Any, ...]
) -> Callable[..., Any]:
    if (data := folder.read(key)) is not None:
        code, in_tree, out_tree = pickle.loads(data)
        return serialize_executable.deserialize_and_load(
            code, in_tree, out_tree, execution_devices=[_device()]
        )
    # Under a new name it cannot come from JAX's own cache, whose programs lose their kernels if stored again.
    renamed = functools.partial(function)
    vars(renamed)["__name__"] = f"stored_{secrets.token_hex(8)}"
    lowered = jax.jit(renamed).lower(*arguments)
    compiled = lowered.compile()
    # JAX loads LAPACK only while it lowers a call of it.
    if "@lapack_" not in lowered.as_text():
        folder.write(key, pickle.dumps(serialize_executable.serialize(compiled)))
    return compiled


def _device() -> Any:
    return jax.local_devices()[0]


def _settings() -> list[Any]:
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return [*flags, *sorted(jax.config.values.items())]


@functools.cache
def _environment() -> list[Any]:
    """The code that makes programs, and the hardware that they are made for."""
    sources = sorted(
        (name, (status := os.stat(f"{folder}/{name}")).st_size, status.st_mtime_ns)
        for folder, _, names in os.walk(Path(__file__).parents[2])
        for name in names
        if name.endswith(".py")
    )
    versions = [sys.version, *(module.__version__ for module in (jax, jax.lib, np, onnx))]
    processor = [platform.machine(), os.cpu_count(), np.show_config("dicts")["SIMD Extensions"]]
    if sys.platform == "linux":
        details = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        processor += re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", details)
    return [sources, versions, processor, _device().device_kind, _device().client.platform_version]
