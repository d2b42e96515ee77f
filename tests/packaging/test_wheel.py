"""The wheel, as built in each way and as installed."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LINKED = ("devices", "partitioners", "service")
SCRIPT = """
import numpy, partita, partita.service.server
assert "checkout" not in partita.__file__ and "installed" in partita.__file__
with partita.Executor.open("bundle") as executor:
    feed = {name: numpy.ones((1, 32, 56, 56), numpy.float32) for name in executor.inputs}
    assert list(executor.run(feed)) == ["y"]
"""


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def built(source, target):
    run(sys.executable, "-m", "hatchling", "build", "--target", target, cwd=source)
    return next(source.glob("dist/*.whl" if target == "wheel" else "dist/*.tar.gz"))


def wheel_files(source):
    with zipfile.ZipFile(built(source, "wheel")) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def test_every_build_gives_the_same_wheel_which_installs_one_name(tmp_path):
    # The working tree, so that changes count before they are committed.
    checkout = tmp_path / "checkout"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]
    names = [name for name in listed if (ROOT / name).exists()]
    for name in names:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name, follow_symlinks=False)
    run("git", "init", cwd=checkout)
    run("git", "add", "--force", ".", cwd=checkout)
    # As on Windows: a text file for each link, and CRLF unless the repository says otherwise.
    windows = ["-c", "core.symlinks=false", "-c", "core.autocrlf=true"]
    run("git", *windows, "checkout-index", "--all", f"--prefix={tmp_path}/no-links/", cwd=checkout)
    assert (tmp_path / "no-links/partita/devices").is_file()
    for folder in ("partita", *LINKED):
        (checkout / folder / "ignored.onnx").touch()
    with tarfile.open(built(checkout, "sdist")) as sdist:
        assert all(member.isfile() for member in sdist)
        run("tar", "xf", sdist.name, cwd=tmp_path)

    files = wheel_files(checkout)
    assert wheel_files(tmp_path / "no-links") == files
    assert wheel_files(next(tmp_path.glob("partita-*"))) == files
    own = {name for name in names if name.startswith("partita/") and (ROOT / name).is_file()}
    linked = {f"partita/{name}" for name in names if name.split("/")[0] in LINKED}
    assert {name for name in files if ".dist-info/" not in name} == own | linked

    installed, user = tmp_path / "installed", tmp_path / "user"
    uv = shutil.which("uv") or Path(sys.executable).with_name("uv")
    wheel = next(checkout.glob("dist/*.whl"))
    run(
        uv, "pip", "install", "--offline", "--no-deps", "-p", sys.executable, "--target", installed, wheel, cwd=tmp_path
    )
    assert {path.name for path in installed.glob("[!.]*") if path.suffix != ".dist-info"} == {"bin", "partita"}

    user.mkdir()
    for name in (*LINKED, "execution", "modelgraph"):
        (user / f"{name}.py").write_text("raise SystemExit('The module of the user was imported.')")
    # With -S, the dependencies are found, and the editable install is not.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [user, installed, sysconfig.get_path("purelib")]))}
    for words in (
        "example demo",
        "partition demo/two-branches.onnx --devices nnapi --out bundle",
        "report bundle --out report.html",
    ):
        run(sys.executable, "-S", installed / "bin/partita", *words.split(), cwd=user, env=env)
    run(sys.executable, "-S", "-c", SCRIPT, cwd=user, env=env)
