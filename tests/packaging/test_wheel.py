"""The wheel, as built in each way and as installed."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.utils import parse_wheel_filename

from tests.support.command import partition

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LINKED = ("devices", "partitioners", "service")
ANNEALER = "partita/partitioners/search/annealer"
SCRIPT = """
import numpy, partita, partita.service.server
assert "checkout" not in partita.__file__ and "installed" in partita.__file__
with partita.Executor.open("bundle") as executor:
    feed = {name: numpy.ones((1, 32, 56, 56), numpy.float32) for name in executor.inputs}
    assert list(executor.run(feed)) == ["y"]
"""
# Too large for the exact search.
TREE = {
    "inputs": ["t0"],
    "outputs": [f"t{n}" for n in range(12, 25)],
    "nodes": [
        {"name": f"n{n}", "op": "op", "inputs": [f"t{n // 2}"], "outputs": [f"t{n + 1}"], "cost_ms": {"npu": 1 + n % 7}}
        for n in range(24)
    ],
}
NPUS = [{"name": "npu", "count": 3, "ops": "*", "launch_ms": 0.4}]
SEARCH = ["--partitioner", "cost-based", "--effort", "0.001"]


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


def built(source, target, out, **variables):
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", out]
    run(*command, cwd=source, env=os.environ | variables)
    (artifact,) = out.iterdir()
    return artifact


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class Install:
    """A wheel in a folder of its own, which finds the dependencies but neither Cython nor the editable install."""

    def __init__(self, wheel, folder):
        self.site, self.user = folder / "installed", folder / "user"
        uv = shutil.which("uv") or Path(sys.executable).with_name("uv")
        flags = ["--offline", "--no-deps", "--no-cache", "-p", sys.executable, "--target", self.site]
        run(uv, "pip", "install", *flags, wheel, cwd=folder)
        self.user.mkdir()
        for name in (*LINKED, "execution", "modelgraph"):
            (self.user / f"{name}.py").write_text("raise SystemExit('The module of the user was imported.')")
        (self.user / "cython.py").write_text("raise ImportError('Cython is not installed.')")

    def python(self, *words):
        path = os.pathsep.join(map(str, [self.user, self.site, sysconfig.get_path("purelib")]))
        return run(sys.executable, "-S", *words, cwd=self.user, env=os.environ | {"PYTHONPATH": path})

    def partita(self, *words):
        return self.python(self.site / "bin/partita", *words)

    def search(self, expected, out):
        """Anneal the problem of the bundle `expected`. Gives plan.json, and the lines on standard error."""
        graph, devices = expected.with_suffix(".graph.json"), expected.with_suffix(".devices.json")
        done = self.partita("partition", graph, "--devices", devices, "--out", out, *SEARCH)
        lines = [line for line in done.stderr.splitlines() if not line.endswith(" s)")]
        return (self.user / out / "plan.json").read_text(), lines


@pytest.fixture(scope="module")
def tracked():
    """The files of the working tree, so that changes count before they are committed."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    return [name for name in listed.split("\0")[:-1] if (ROOT / name).exists()]


@pytest.fixture(scope="module")
def sources(tracked, tmp_path_factory):
    """A checkout, one without symbolic links, and an unpacked sdist."""
    folder = tmp_path_factory.mktemp("sources")
    checkout = folder / "checkout"
    for name in tracked:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, checkout / name, follow_symlinks=False)
    run("git", "init", cwd=checkout)
    run("git", "add", "--force", ".", cwd=checkout)
    # As on Windows: a text file for each link, and CRLF unless the repository says otherwise.
    windows = ["-c", "core.symlinks=false", "-c", "core.autocrlf=true"]
    run("git", *windows, "checkout-index", "--all", f"--prefix={folder}/no-links/", cwd=checkout)
    assert (folder / "no-links/partita/devices").is_file()
    for name in ("partita", *LINKED):
        (checkout / name / "ignored.onnx").touch()
    (checkout / ANNEALER / "_built").mkdir()
    (checkout / ANNEALER / "_built/of_an_editable_install.so").touch()
    with tarfile.open(built(checkout, "sdist", folder / "dist")) as sdist:
        assert all(member.isfile() for member in sdist)
        run("tar", "xf", sdist.name, cwd=folder)
    return {"checkout": checkout, "no-links": folder / "no-links", "sdist": next(folder.glob("partita-*"))}


@pytest.fixture
def expected(tmp_path):
    """The bundle that the editable install makes."""
    partition(TREE, NPUS, tmp_path / "expected", *SEARCH)
    return tmp_path / "expected"


def test_every_source_gives_the_same_wheel_which_installs_one_name(sources, tracked, tmp_path):
    wheels = [built(source, "wheel", tmp_path / name, HATCH_BUILD_NO_HOOKS="1") for name, source in sources.items()]
    files, *others = map(files_in, wheels)
    assert others == [files, files]
    own = {name for name in tracked if name.startswith("partita/") and (ROOT / name).is_file()}
    linked = {f"partita/{name}" for name in tracked if name.split("/")[0] in LINKED}
    assert {name for name in files if ".dist-info/" not in name} == own | linked

    install = Install(wheels[0], tmp_path)
    assert {path.name for path in install.site.glob("[!.]*") if path.suffix != ".dist-info"} == {"bin", "partita"}
    install.partita("example", "demo")
    install.partita("partition", "demo/two-branches.onnx", "--devices", "nnapi", "--out", "bundle")
    install.partita("report", "bundle", "--out", "report.html")
    install.python("-c", SCRIPT)


def test_without_a_compiler_zig_builds_the_loop_for_any_cpu(sources, expected, tmp_path):
    wheel = built(sources["sdist"], "wheel", tmp_path / "dist", PATH="", CC="")
    (tag,) = parse_wheel_filename(wheel.name)[3]
    assert tag.abi.startswith("cp{}{}".format(*sys.version_info))
    assert tag.platform != "any"
    install = Install(wheel, tmp_path)
    plan = (expected / "plan.json").read_text()
    assert install.search(expected, "compiled") == (plan, [])

    (module,) = (install.site / ANNEALER / "_built").iterdir()
    if platform.machine() == "x86_64":
        instructions = run("objdump", "--disassemble", module, cwd=tmp_path).stdout
        assert re.search(r"\smulsd\s", instructions)
        assert not re.search(r"\sv(mulsd|fmadd\w+)\s", instructions)

    module.write_bytes(b"damaged")
    damaged_plan, (warning,) = install.search(expected, "damaged")
    assert damaged_plan == plan
    assert "didn't load" in warning

    with (install.site / ANNEALER / "loop.py").open("a") as source:
        source.write("import sys; print('The edit ran.', file=sys.stderr)\n")
    _, (warning, edit) = install.search(expected, "edited")
    assert "loop.py has changed" in warning
    assert edit == "The edit ran."


def test_where_no_compiler_works_the_loop_runs_as_python_and_says_why(sources, expected, tmp_path):
    (tmp_path / "ziglang.py").write_text("raise SystemExit('error: out of order')")
    wheel = built(sources["no-links"], "wheel", tmp_path / "dist", CC="false", PYTHONPATH=str(tmp_path))
    assert wheel.name.endswith("-py3-none-any.whl")
    plan, (warning,) = Install(wheel, tmp_path).search(expected, "slow")
    assert plan == (expected / "plan.json").read_text()
    assert "runs as Python, because the C compiler failed (error: out of order)" in warning
