"""What the build asks for, and what it leaves in a checkout."""

import os
import shutil
import tomllib
from pathlib import Path

import pytest
from hatchling.build import get_requires_for_build_wheel
from packaging.requirements import Requirement

import hatch_build

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(autouse=True)
def in_the_project(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.slow
def test_a_machine_with_a_compiler_needs_no_zig():
    if not shutil.which("cc"):
        pytest.skip("This machine has no compiler.")
    assert get_requires_for_build_wheel() == []


@pytest.mark.slow
@pytest.mark.parametrize("written", ["{folder}/cc", "{relative}/cc", '"{folder}/cc" -w'])
def test_the_path_of_the_compiler_may_hold_spaces_and_quotes(written, monkeypatch, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("This machine has no compiler.")
    folder = tmp_path / "Ada's tools"
    folder.mkdir()
    (folder / "cc").write_text('#!/bin/sh\nexec cc "$@"\n')
    (folder / "cc").chmod(0o755)
    monkeypatch.setenv("CC", written.format(folder=folder, relative=os.path.relpath(folder)))
    assert get_requires_for_build_wheel() == []


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "/no/one's/cc"])
def test_without_a_working_compiler_the_build_requires_the_zig_that_is_tested(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    (zig,) = get_requires_for_build_wheel()
    assert zig.startswith("ziglang")
    assert zig in PROJECT["optional-dependencies"]["test"]


@pytest.mark.parametrize(
    ("lacking", "reason"),
    [
        ({"_HEADERS": ROOT}, "install python3-dev"),
        ({"platform_tags": lambda: ["freebsd_14_1_amd64"], "find_spec": lambda _: None}, "no C compiler"),
    ],
)
def test_where_zig_cannot_help_the_build_goes_on_without_it(lacking, reason, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    for name, value in lacking.items():
        monkeypatch.setattr(hatch_build, name, value)
    hook, wheel = hatch_build.LoopBuildHook(str(ROOT), {}, None, None, str(tmp_path), "wheel"), {"force_include": {}}
    assert hook.dependencies() == []
    hook.initialize("standard", wheel)
    (included,) = wheel.pop("force_include")
    assert reason in Path(included).read_text()
    assert wheel == {}
    hook.finalize("standard", wheel, "")


@pytest.mark.slow
def test_an_editable_install_compiles_again_only_after_an_edit(tmp_path):
    source = tmp_path / "partitioners/search/annealer/loop.py"
    source.parent.mkdir(parents=True)
    hook = hatch_build.LoopBuildHook(str(tmp_path), {}, None, None, str(tmp_path), "wheel")

    def installed(text):
        source.write_text(text)
        hook.initialize("editable", {})
        (module,) = (source.parent / "_built").iterdir()
        return module.name, module.stat().st_mtime_ns

    first = installed("steps = 1")
    assert installed("steps = 1") == first
    assert installed("steps = 2")[0] != first[0]


@pytest.mark.parametrize(
    ("system", "machine", "is_needed"), [("win32", "ARM64", False), ("win32", "AMD64", True), ("darwin", "arm64", True)]
)
def test_only_windows_on_arm_goes_without_graphviz(system, machine, is_needed):
    (graphviz,) = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "pygraphviz"]
    assert graphviz.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == is_needed
