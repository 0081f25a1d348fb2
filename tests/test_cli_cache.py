"""The command's cache holds machine code, so it must be the user's alone, and recover from damage."""

import os
import warnings

import jax
import pytest

from jaxonnx._cli.caching import persistent_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "jaxonnx" / "compiled").mkdir(0o700, parents=True)
    return path


def command():
    with persistent_cache(True):
        assert jax.jit(lambda x: x + 1)(1) == 2


@pytest.mark.parametrize(("own", "parent"), [(0o707, 0o700), (0o770, 0o700), (0o700, 0o707)])
def test_a_folder_that_others_can_change_is_not_used(folder, own, parent, capsys):
    folder.chmod(own)
    folder.parent.chmod(parent)
    command()
    assert not any(folder.iterdir()) and "others can change" in capsys.readouterr().err


def test_a_folder_of_another_user_is_not_used(folder, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    command()
    assert not any(folder.iterdir())


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_entry_is_replaced_at_once(folder, kept):
    command()
    (entry,) = folder.glob("*-cache")
    size = entry.stat().st_size
    os.truncate(entry, int(size * kept))
    command()
    assert entry.stat().st_size > 0.9 * size


def test_other_warnings_still_show(folder):
    with pytest.warns(UserWarning, match="something else"), persistent_cache(True):
        warnings.warn("something else", stacklevel=1)
