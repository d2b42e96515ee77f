"""Compiles the annealer's loop with Cython while a wheel is built or a checkout is installed.

It uses the C compiler `$CC` or `cc`, and else Zig's, which comes from PyPI. If neither works, the build goes on and
records why. `partitioners/search/annealer/loader.py` then runs the loop as Python.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

_SOURCE = "partitioners/search/annealer/loop.py"
_OUTPUT = "partitioners/search/annealer/_built"
_FAILURE = "failure.txt"
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
_HEADERS = Path(sysconfig.get_path("include"))

_ZIG = "ziglang~=0.17.1"
# Where that release has a wheel. Elsewhere, requiring it would fail the install.
_ZIG_PLATFORMS = {
    *("macosx_13_0_arm64", "macosx_13_0_x86_64", "win32", "win_amd64", "win_arm64", "manylinux_2_31_riscv64"),
    *(f"manylinux_2_17_{cpu}" for cpu in ("aarch64", "armv7l", "i686", "ppc64le", "s390x", "x86_64")),
    *(f"musllinux_1_1_{cpu}" for cpu in ("aarch64", "armv7l", "i686", "ppc64le", "riscv64", "s390x", "x86_64")),
}
# Zig would use every instruction of this CPU, but wheels and images move to other machines.
_ZIG_CC = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]


class CompileError(Exception):
    """Its message completes the sentence "The search runs as Python, because ...", and names the fix."""


class LoopBuildHook(BuildHookInterface[Any]):
    def dependencies(self) -> list[str]:
        is_usable = _has_headers() and not _ZIG_PLATFORMS.isdisjoint(platform_tags())
        return [_ZIG] if is_usable and not _system_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root, _SOURCE)
        if version == "editable":
            _build(source, Path(self.root, _OUTPUT))
            return
        self._staging = TemporaryDirectory()
        built = _build(source, Path(self._staging.name))
        build_data["force_include"][str(built)] = f"partita/{_OUTPUT}/{built.name}"
        if built.name != _FAILURE:
            build_data.update(infer_tag=True, pure_python=False)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self._staging.cleanup()


def _build(source: Path, folder: Path) -> Path:
    """Leave in `folder` the compiled module, or else a file that says why there is none. Gives that file."""
    # The name holds a hash of the source, so the module is never loaded in place of an edited source.
    name = f"loop_{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}"
    module, failure = folder / f"{name}{_SUFFIX}", folder / _FAILURE
    if module.exists():
        return module
    folder.mkdir(exist_ok=True)
    for stale in [*folder.glob(f"*{_SUFFIX}"), failure]:
        stale.unlink(missing_ok=True)
    try:
        compiler = _compiler()
        # In the same folder, so that the module appears whole or not at all.
        with TemporaryDirectory(dir=folder) as scratch:
            shutil.copy(source, Path(scratch, f"{name}.py"))
            # A source that Cython refuses is a bug and no fault of the machine, so it fails the build.
            subprocess.run([sys.executable, "-m", "cython", f"{name}.py"], cwd=scratch, check=True)
            _compile(compiler, Path(scratch, f"{name}.c")).replace(module)
    except CompileError as error:
        print(f"warning: The search will run as Python, because {error}", file=sys.stderr)
        failure.write_text(str(error), encoding="utf-8")
        return failure
    return module


def _has_headers() -> bool:
    return (_HEADERS / "Python.h").exists()


def _compiler() -> list[str]:
    if not _has_headers():
        raise CompileError("the build found no Python.h. On Debian or Ubuntu, install python3-dev.")
    if compiler := _system_compiler():
        return compiler
    if find_spec("ziglang"):
        return _ZIG_CC
    raise CompileError("the build found no C compiler that works. Install gcc or clang.")


def _system_compiler() -> list[str] | None:
    """The machine's own compiler, if it can build an extension module."""
    named = os.environ.get("CC") or "cc"
    # CC is a program, whose path may hold spaces or quotes, or else a command line such as "ccache gcc".
    if program := shutil.which(named):
        command = [str(Path(program).absolute())]
    else:
        try:
            command = shlex.split(named, posix=os.name == "posix")
        except ValueError:
            return None
    with TemporaryDirectory() as scratch:
        probe = Path(scratch, "probe.c")
        probe.write_text("#include <Python.h>\nPyMODINIT_FUNC PyInit_probe(void) { return PyLong_FromLong(0); }\n")
        try:
            _compile(command, probe)
        except CompileError:
            return None
    return command


def _compile(compiler: list[str], source: Path) -> Path:
    """Make an extension module beside a C file, with a compiler that takes GCC's flags."""
    module = source.with_suffix(_SUFFIX)
    # A fused multiply-add rounds differently from Python, which would change plans.
    command = [*compiler, "-shared", "-O3", "-g0", "-ffp-contract=off", source.name, "-o", module.name]
    command += [f"-I{_HEADERS}", f"-I{sysconfig.get_path('platinclude')}", *_platform_flags()]
    # Zig's caches would stay behind in the home folder.
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(source.parent / "cache"))
    try:
        subprocess.run(command, cwd=source.parent, env=os.environ | caches, capture_output=True, check=True)
    except OSError as error:
        raise CompileError(f"the C compiler didn't start ({error}).") from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {error.returncode}")
        raise CompileError(f"the C compiler failed ({cause}). Set CC to another.") from error
    if not module.exists():
        raise CompileError("the C compiler wrote no module. Set CC to another.")
    return module


def _platform_flags() -> list[str]:
    if sys.platform == "win32":
        library = Path(sys.base_prefix, "libs", f"python{sysconfig.get_config_var('py_version_nodot')}.lib")
        # Python 3.11's headers define this for Microsoft's compiler alone.
        return [str(library), *(["-DMS_WIN64="] if sys.maxsize > 2**32 else [])]
    if sys.platform == "darwin":
        return ["-undefined", "dynamic_lookup"]
    return ["-fPIC", "-lm"]
