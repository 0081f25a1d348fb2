"""JAX's persistent cache for the length of one command, so that the next one need not compile."""

import contextlib
import os
import stat
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxonnx._core import printable

MOST_BYTES = 2**30
_UNREADABLE = "Error reading persistent compilation cache entry"  # how JAX's warning starts


@contextlib.contextmanager
def persistent_cache(enabled: bool) -> Iterator[None]:
    """A folder that the user gave JAX is used as it is. Our own stays whole, and under `MOST_BYTES`."""
    settings: dict[str, object] = {"jax_persistent_cache_min_compile_time_secs": 0}
    folder = _own_folder() if enabled and not jax.config.values["jax_compilation_cache_dir"] else None
    if folder or not enabled:
        settings["jax_compilation_cache_dir"] = folder and str(folder)
    before = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        with _emptied_if_damaged(folder) if folder else contextlib.nullcontext():
            yield
    finally:
        _apply(before)
        if folder:
            _keep_newest(folder, MOST_BYTES)


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


def _own_folder() -> Path | None:
    """None if it cannot be written or trusted: the command then only takes longer."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxonnx", "compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        return None
    if not _is_private(folder := folder.resolve()):
        print(printable(f"jaxonnx: not using the cache {folder}, which others can change"), file=sys.stderr)
        return None
    return folder


def _is_private(folder: Path) -> bool:
    """Entries are machine code, so whoever can write one, or swap the folder, can run code as this user."""
    if sys.platform == "win32":  # it has no such permission bits
        return True
    own, above = folder.stat(), [parent.stat().st_mode for parent in folder.parents]
    is_swappable = any(mode & stat.S_IWOTH and not mode & stat.S_ISVTX for mode in above)
    return own.st_uid == os.getuid() and not own.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_swappable


@contextlib.contextmanager
def _emptied_if_damaged(folder: Path) -> Iterator[None]:
    """JAX warns of an entry that it cannot read, but neither says which it is nor writes over it."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def handle(message: Warning | str, *details: Any, **more: Any) -> None:
            if str(message).startswith(_UNREADABLE):
                _keep_newest(folder, -1)
            else:
                show(message, *details, **more)

        warnings.filterwarnings("always", _UNREADABLE)
        warnings.showwarning = handle
        yield


def _keep_newest(folder: Path, most_bytes: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # another command may be doing the same
        total = 0
        for entry in sorted(folder.glob("*-cache"), key=os.path.getmtime, reverse=True):
            total += entry.stat().st_size
            if total > most_bytes:
                entry.unlink()
