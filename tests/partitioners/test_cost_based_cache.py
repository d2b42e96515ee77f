import os
import tempfile

import numba
import pytest

from partitioners.search import compiling


@pytest.fixture
def folder_for_kernels(tmp_path, monkeypatch):
    """As it is chosen where neither the install nor the home can be written."""
    (tmp_path / "file").touch()
    monkeypatch.setattr(compiling, "__file__", str(tmp_path / "file/compiling.py"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file/cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return compiling._cache_folder.__wrapped__


def test_a_private_temporary_folder_is_the_last_choice(folder_for_kernels, tmp_path):
    assert folder_for_kernels().startswith(str(tmp_path / f"partita-{os.getuid()}"))


def test_a_folder_that_others_can_write_is_not_used(folder_for_kernels, tmp_path):
    shared = tmp_path / f"partita-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    assert folder_for_kernels() == ""
