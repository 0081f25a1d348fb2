"""JAX's persistent cache for the length of one command, so that the next one need not compile."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

MOST_BYTES = 2**30


@contextlib.contextmanager
def persistent_cache(enabled: bool) -> Iterator[None]:
    """A folder that the user has given JAX is used as it is. Our own is kept under `MOST_BYTES`."""
    settings: dict[str, object] = {"jax_persistent_cache_min_compile_time_secs": 0}
    folder = _own_folder() if enabled and not jax.config.values["jax_compilation_cache_dir"] else None
    if folder or not enabled:
        settings["jax_compilation_cache_dir"] = folder and str(folder)
    before = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)
        if folder:
            _drop_oldest(folder)


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


def _own_folder() -> Path | None:
    """None on a machine where it cannot be written: the command then only takes longer."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxonnx", "compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries are machine code
    return folder if os.access(folder, os.W_OK) else None


def _drop_oldest(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another command may be doing the same
        total = 0
        for entry in sorted(folder.glob("*-cache"), key=os.path.getmtime, reverse=True):
            total += entry.stat().st_size
            if total > MOST_BYTES:
                entry.unlink()
