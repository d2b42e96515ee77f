import os
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from partita import PartitaError
from partita.basics.output_files import atomic_file
from partita.bundles.bundle import open_bundle
from partita.bundles.staged_output import staged_bundle
from tests.support.bundles import bundle_of, contents, devices_for, layers


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The files of two bundles. The first has more."""
    return [
        contents(bundle_of(tmp_path_factory.mktemp("v"), layers(), devices_for(*ops))) for ops in ([["MatMul"]], [])
    ]


def write(out, files, then=lambda: None):
    with staged_bundle(out) as folder:
        for name, data in files.items():
            (folder / name).write_bytes(data)
        then()


def read(out):
    with open_bundle(out) as bundle:
        return contents(bundle.folder)


def fail():
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["out", "new/parents/out", "out.zip", "OUT.ZIP"])
def test_a_bundle_replaces_a_bundle_only_when_it_is_whole(tmp_path, versions, name):
    out = tmp_path / name
    with pytest.raises(KeyboardInterrupt):
        write(out, versions[0], fail)
    assert not list(tmp_path.iterdir())
    write(out, versions[0])
    with pytest.raises(KeyboardInterrupt):
        write(out, versions[1], fail)
    assert read(out) == versions[0]
    write(out, versions[1])
    assert read(out) == versions[1]
    assert list(out.parent.iterdir()) == [out]
    assert out.is_file() == name.lower().endswith(".zip")


def test_an_empty_folder_and_the_current_one_stay_the_same_folder(tmp_path, versions, monkeypatch):
    inode = tmp_path.stat().st_ino
    write(tmp_path, versions[0])
    monkeypatch.chdir(tmp_path)
    write(Path(), versions[1])
    assert (tmp_path.stat().st_ino, contents(tmp_path)) == (inode, versions[1])


def test_a_failure_among_the_moves_puts_the_old_files_back(tmp_path, versions, monkeypatch):
    write(tmp_path, versions[0])
    monkeypatch.chdir(tmp_path)
    rename = Path.rename
    last_move = lambda source: (source.parent.name, source.name) == ("new", "plan.json")  # noqa: E731
    monkeypatch.setattr(Path, "rename", lambda source, target: fail() if last_move(source) else rename(source, target))
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, versions[1])
    assert contents(tmp_path) == versions[0]


def test_a_symlink_stays_and_its_target_is_written(tmp_path, versions):
    (tmp_path / "link").symlink_to("real")
    for files in versions:
        write(tmp_path / "link", files)
        assert (tmp_path / "link").is_symlink()
        assert contents(tmp_path / "real") == files


WRITER = """
import os, pathlib, shutil, sys
from partita.bundles.staged_output import staged_bundle
with staged_bundle(pathlib.Path(sys.argv[1])) as folder:
    shutil.copytree(sys.argv[2], folder, dirs_exist_ok=True)
    if sys.argv[3:]:
        os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_bind_mount_is_filled_in_place(tmp_path, versions):
    volume, point, source = tmp_path / "volume", tmp_path / "point", tmp_path / "source"
    write(volume, versions[0])
    write(source, versions[1])
    point.mkdir()
    script = 'mount --bind "$1" "$2" || exit 77; exec "$3" -c "$4" "$2" "$5"'
    command = ["sh", "-c", 'unshare -rm true || exit 77; exec unshare -rm "$@"', "-", "sh", "-c", script, "-"]
    status = subprocess.run([*command, volume, point, sys.executable, WRITER, source], check=False).returncode
    if status == 77:
        pytest.skip("the system allows no mounts")
    assert (status, contents(volume)) == (0, versions[1])


@pytest.mark.slow
def test_a_killed_run_leaves_the_bundle_whole_and_the_next_clears_up(tmp_path, versions):
    write(tmp_path / "out", versions[0])
    write(tmp_path / "source", versions[1])
    killed = subprocess.run([sys.executable, "-c", WRITER, tmp_path / "out", tmp_path / "source", "die"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert {name: (tmp_path / "out" / name).read_bytes() for name in versions[0]} == versions[0]
    write(tmp_path / "out", versions[1])
    assert {path.name for path in (tmp_path / "out").iterdir()} == versions[1].keys()
    assert {path.name for path in tmp_path.iterdir()} == {"out", "source"}


def test_a_run_that_is_killed_among_the_moves_is_undone_by_the_next(tmp_path, versions, monkeypatch):
    write(tmp_path / "out", versions[0])
    rename, left = Path.rename, []

    def copied_after(source, target):
        rename(source, target)
        left.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(left))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copied_after)
        write(tmp_path / "out", versions[1])
    assert len(left) == len(versions[0]) + len(versions[1])
    for out in left:
        (out / "notes.txt").write_bytes(b"mine")
        with pytest.raises(PartitaError, match=r'holds "notes\.txt", which'):
            write(out, versions[1])
        (out / "notes.txt").unlink()
        assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == versions[out == left[-1]]
        write(out, versions[1])
        assert contents(out) == versions[1]


def test_a_run_leaves_the_scratch_folder_of_a_live_one(tmp_path, versions):
    write(tmp_path / "a", versions[0], then=lambda: write(tmp_path / "b", versions[1]))
    assert [read(tmp_path / name) for name in "ab"] == versions


def test_writers_that_finish_together_leave_one_whole_bundle(tmp_path, versions):
    for _ in range(3):
        together = threading.Barrier(4, timeout=30)
        with ThreadPoolExecutor(4) as pool:
            runs = [pool.submit(write, tmp_path, files, together.wait) for files in versions * 2]
        assert [run.exception() for run in runs] == [None] * 4
        assert contents(tmp_path) in versions


RACER = """
import pathlib, shutil, sys
from partita.bundles.staged_output import staged_bundle
print(flush=True)
for line in sys.stdin:
    with staged_bundle(pathlib.Path(line.strip())) as folder:
        shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True)
"""


@pytest.mark.slow
def test_processes_that_write_into_one_folder_all_succeed_even_at_the_same_paths(tmp_path, versions):
    for number, files in enumerate(versions):
        write(tmp_path / str(number), files)
    commands = [[sys.executable, "-c", RACER, tmp_path / str(number % 2)] for number in range(4)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    writers, out = [subprocess.Popen(command, **pipes) for command in commands], tmp_path / "out"
    for writer in writers:
        writer.stdout.readline()
    for number, writer in enumerate(writers):
        names = [name for turn in range(20) for name in (f"{turn}-of-{number}", f"{turn}", "same", "same.zip")]
        writer.stdin.writelines(f"{out / name}\n" for name in names)
        writer.stdin.flush()
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [("", 0)] * 4
    assert len(list(out.iterdir())) == 20 * 5 + 2
    assert all(read(path) in versions for path in out.iterdir())


def test_a_folder_that_another_run_makes_at_the_last_moment_is_replaced(tmp_path, versions, monkeypatch):
    def overtaken(source, target):
        monkeypatch.undo()
        write(tmp_path / "out", versions[0])
        source.rename(target)

    monkeypatch.setattr(Path, "rename", overtaken)
    write(tmp_path / "out", versions[1])
    assert (list(tmp_path.iterdir()), contents(tmp_path / "out")) == ([tmp_path / "out"], versions[1])


def test_no_step_of_a_replacement_shows_a_plan_with_other_files(tmp_path, versions, monkeypatch):
    write(tmp_path, versions[0])
    rename, seen = Path.rename, []

    def watched(source, target):
        rename(source, target)
        seen.append({path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")})

    monkeypatch.setattr(Path, "rename", watched)
    write(tmp_path, versions[1])
    assert [files for files in seen if "plan.json" in files] == [versions[1]]


@pytest.mark.parametrize(
    ("with_bundle", "name", "data"),
    [(False, "notes.txt", b"mine"), (True, ".hidden", b""), (False, "plan.json", b'{"holiday": "June"}')],
)
def test_a_folder_with_other_files_is_left_alone(tmp_path, versions, with_bundle, name, data):
    if with_bundle:
        write(tmp_path, versions[0])
    (tmp_path / name).write_bytes(data)
    before = contents(tmp_path)
    with pytest.raises(PartitaError, match=name):
        write(tmp_path, versions[1], then=pytest.fail)
    assert contents(tmp_path) == before


def test_a_file_that_arrives_during_the_run_is_kept(tmp_path, versions):
    write(tmp_path / "out", versions[0])
    with pytest.raises(PartitaError, match="late"):
        write(tmp_path / "out", versions[1], then=(tmp_path / "out" / "late").touch)
    assert contents(tmp_path / "out") == {**versions[0], "late": b""}


def test_a_file_or_zip_that_is_no_bundle_is_left_alone(tmp_path, versions):
    (tmp_path / "model.onnx").write_bytes(b"mine")
    (tmp_path / "text.zip").write_bytes(b"mine")
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.png", "mine")
    before = contents(tmp_path)
    for name in (*before, "model.onnx/below"):
        with pytest.raises(PartitaError, match=name):
            write(tmp_path / name, versions[0])
    assert contents(tmp_path) == before


def test_a_zip_has_the_same_bytes_whatever_the_files_times_and_order(tmp_path, versions):
    write(tmp_path / "a.zip", versions[0])
    with staged_bundle(tmp_path / "b.zip") as folder:
        for name, data in reversed(versions[0].items()):
            (folder / name).write_bytes(data)
            os.utime(folder / name, (1e9, 1e9))
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "result").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_file(tmp_path / "result") as file:
        file.write(b"half") and fail()
    assert contents(tmp_path) == {"result": b"old"}
