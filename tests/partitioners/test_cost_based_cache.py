import os
import shutil
import tempfile
from pathlib import Path

import numba
import numpy as np
import pytest

from partita.partitioners.search.annealer import compiler


@pytest.fixture
def folder_for_kernels(tmp_path, monkeypatch):
    """As it is chosen where neither the install nor the home can be written."""
    (tmp_path / "file").touch()
    monkeypatch.setattr(compiler, "__file__", str(tmp_path / "file/compiler.py"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file/cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return compiler._cache_folder.__wrapped__


def test_a_private_temporary_folder_is_the_last_choice(folder_for_kernels, tmp_path):
    assert folder_for_kernels().startswith(str(tmp_path / f"partita-{os.getuid()}"))


def test_a_folder_that_others_can_write_is_not_used(folder_for_kernels, tmp_path):
    shared = tmp_path / f"partita-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    assert folder_for_kernels() == ""


@pytest.mark.slow
def test_kernels_run_without_reference_counts():
    # The switch is private to numba. That a kernel can't allocate shows that it still works.
    with pytest.raises(Exception, match="NRT required but not enabled"):
        compiler.inner(lambda: np.zeros(3).size).compile(())


def doubled(number):
    return 2 * number


@pytest.mark.parametrize("damaged", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_dropped(damaged, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_cache_folder", lambda: str(tmp_path))
    compiler.kernel(doubled)(1)
    (file,) = tmp_path.rglob(damaged)
    file.write_bytes(file.read_bytes()[:40])
    assert compiler.kernel(doubled)(2) == 4
    compiler.kernel(doubled)(1)
    assert file.stat().st_size > 40


def test_a_changed_import_of_a_kernel_gets_another_folder(tmp_path, monkeypatch):
    sources = shutil.copytree(Path(compiler.__file__).parent, tmp_path / "search", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(compiler, "__file__", str(sources / "compiler.py"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    folders = {compiler._cache_folder.__wrapped__()}
    names = ["chain", "moves", "state", "network", "compiler"]
    for name in names:
        with (sources / f"{name}.py").open("a") as source:
            source.write("\n")
        folders.add(compiler._cache_folder.__wrapped__())
    assert len(folders) == len(names) + 1
