"""A folder of entries by key, which several processes may share, and whose size is bounded."""

import contextlib
import hashlib
import os
import stat
import sys
from pathlib import Path

from jaxonnx._convert.files.reading import file_errors
from jaxonnx._convert.files.writing import replacing
from jaxonnx._core import FileError

MOST_BYTES = 2**30
_SUFFIX = ".jaxonnx"


class CacheFolder:
    """Its entries are machine code, so it must be one that no other user can write to or swap."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = Path(path).expanduser()
        with file_errors(folder, "use the cache"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path = folder.resolve()
            is_private = _is_private(self.path)
        if not is_private:
            raise FileError(
                f"cannot use the cache {str(folder)!r}, which others can change. Give one of your own"
            )

    def read(self, key: bytes) -> bytes | None:
        """None if there is no entry, or one that is damaged or was written for another key."""
        with contextlib.suppress(OSError):
            data = (entry := self._entry(key)).read_bytes()
            if data[:32] == _checksum(key, data[32:]):
                os.utime(entry)  # so that the least recently used go first
                return data[32:]
        return None

    def write(self, key: bytes, data: bytes) -> None:
        """A full disk, or another process that is tidying up too, only costs a later compilation."""
        with contextlib.suppress(OSError):
            with replacing(self._entry(key)) as file:
                file.write(_checksum(key, data) + data)
            total = 0
            for entry in sorted(self.path.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True):
                total += entry.stat().st_size
                if total > MOST_BYTES:
                    entry.unlink()

    def _entry(self, key: bytes) -> Path:
        return self.path / f"{hashlib.sha256(key).hexdigest()}{_SUFFIX}"


def _checksum(key: bytes, data: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key).digest() + data).digest()


def _is_private(folder: Path) -> bool:
    if sys.platform == "win32":  # it has no such permission bits
        return True
    own, above = folder.stat(), [parent.stat().st_mode for parent in folder.parents]
    is_swappable = any(mode & stat.S_IWOTH and not mode & stat.S_ISVTX for mode in above)
    return own.st_uid == os.getuid() and not own.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_swappable
