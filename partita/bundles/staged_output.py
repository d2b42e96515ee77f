"""Writes a bundle so that a reader opens the old one, the new one or none, and never a mix.

The files are written in a hidden scratch folder. A zip or a new folder then takes its place by one rename. In a folder
that exists, the files are moved one by one: the old `plan.json` leaves first and the new one arrives last, so there is
no plan in between. If a run is killed there, the next run moves the old files back.
"""

import os
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from partita.basics.errors import InputError, listed, quoted
from partita.basics.output_files import SCRATCH, atomic_file, made_folder, scratch_in, writing
from partita.basics.zip_faults import ZIP_FAULTS
from partita.bundles.bundle import read_plan
from partita.bundles.plan_file import MAX_PLAN_BYTES, PLAN_FILE, files_of, parse_plan

_LOCK = ".partita.lock"
_NEW, _OLD = "new", "old"
# The root of an ext4 volume has a lost+found, and is empty to its user.
_NOT_CONTENTS = (_LOCK, "lost+found")


@contextmanager
def staged_bundle(out: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files become the bundle at `out` if the block ends without an error.

    `out` is a folder or a `.zip`, or a symlink to one. It may be absent, empty or an earlier bundle.
    """
    target, zipped = _destination(out)
    # A folder that is there stays: it may be a mount point, or a shell's current folder.
    home = target if target.is_dir() else target.parent
    clear_killed_runs(home)
    check_replaceable(out)
    with ExitStack() as stack:
        with writing(out):
            stack.enter_context(made_folder(home))
            staged = stack.enter_context(scratch_folder(home)) / _NEW
            staged.mkdir()
        yield staged
        if zipped:
            # The work may have taken minutes.
            check_replaceable(out)
            write_zip(staged, target)
            return
        with writing(out):
            if home != target:
                try:
                    staged.rename(target)
                except OSError:
                    if not target.is_dir():
                        raise
                    # Another run has made it. If this one is killed, the next looks for its scratch folder there.
                    staged = staged.rename(stack.enter_context(scratch_folder(target)) / _NEW)
                else:
                    return
            with locked(target):
                _check_contents(out, "out")
                _replace_files(staged, target)


def write_zip(folder: Path, target: Path) -> None:
    with atomic_file(target) as file:
        zip_into(folder, file, copy_into)


def zip_into(folder: Path, file: Any, copy: Callable[[Path, IO[bytes]], None]) -> None:
    """Zips the folder's files, to the same bytes every time. They aren't compressed, since weights hardly shrink."""
    with zipfile.ZipFile(file, "w") as archive:
        for path in sorted(folder.iterdir(), key=lambda path: (path.name != PLAN_FILE, path.name)):
            if not path.is_file() or SCRATCH.fullmatch(path.name):
                continue
            member = zipfile.ZipInfo(path.name)
            member.create_system = 3
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            # Given the size in advance, zipfile switches zip64 on where it is needed.
            member.file_size = path.stat().st_size
            with archive.open(member, "w") as entry:
                copy(path, entry)


def copy_into(path: Path, member: IO[bytes]) -> None:
    with path.open("rb") as source:
        shutil.copyfileobj(source, member, 2**20)


def _destination(out: Path) -> tuple[Path, bool]:
    """The real path that a bundle goes to, and whether it goes there as a zip."""
    target = Path(os.path.realpath(out))
    return target, out.suffix.lower() == ".zip" and not target.is_dir()


def check_replaceable(out: Path, field: str = "out") -> None:
    """Refuses `out` as the place for a bundle, unless it is absent, empty or holds only an earlier bundle."""
    # Another run may be in the middle of replacing a folder's files.
    with locked(out) if out.is_dir() else nullcontext():
        _check_contents(out, field)


def _check_contents(out: Path, field: str) -> None:
    target, zipped = _destination(out)
    if not target.exists() or (zipped and target.is_file() and target.stat().st_size == 0):
        return
    if target.is_dir():
        others = set(_contents(target))
        with suppress(InputError):
            others -= {name for name in files_of(read_plan(target)) if not (target / name).is_dir()}
    elif zipped and target.is_file():
        try:
            others = _other_members(target)
        except ZIP_FAULTS:
            raise _occupied(out, field, "is a file that is not a bundle") from None
    else:
        raise _occupied(out, field, "is a file, and a bundle is a folder or a .zip")
    if others:
        why = f"holds {listed(sorted(others), 3)}, which Partita can't tell to be part of a bundle"
        raise _occupied(out, field, why)


def _other_members(path: Path) -> set[str]:
    """A zip's members that its plan doesn't name. The zip is opened only once, since another run may replace it."""
    with zipfile.ZipFile(path) as archive:
        others = set(archive.namelist())
        with suppress(InputError, KeyError), archive.open(PLAN_FILE) as plan:
            others -= set(files_of(parse_plan(plan.read(MAX_PLAN_BYTES), "out")))
    return others


def _occupied(out: Path, field: str, why: str) -> InputError:
    fix = f"Give another --{field.replace('_', '-')}, or move that away."
    return InputError("out-occupied", f"{quoted(str(out))} {why}. It was left alone. {fix}", field)


def _contents(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if not (path.name in _NOT_CONTENTS or SCRATCH.fullmatch(path.name))]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        # Some network file systems have no locks.
        with suppress(OSError):
            stack.enter_context(FileLock(folder / _LOCK))
        try:
            yield
        finally:
            # On Windows, filelock removes it.
            with suppress(OSError):
                (folder / _LOCK).unlink()


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Makes a hidden folder, which is locked while the block runs and removed afterwards."""
    scratch = scratch_in(parent)
    # A run that failed may just have removed the parent, which it had made.
    scratch.mkdir(parents=True)
    try:
        with locked(scratch):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def clear_killed_runs(parent: Path) -> None:
    """Undoes and removes what killed runs left: the scratch folders that hold something and are not locked."""
    for scratch in [path for path in parent.glob(".partita-*.tmp") if SCRATCH.fullmatch(path.name)]:
        # A live run's scratch folder may go at any moment.
        with suppress(OSError, InputError):
            if not any(path.is_dir() for path in scratch.iterdir()):
                continue
            with FileLock(scratch / _LOCK, timeout=0):
                if (scratch / _OLD).is_dir():
                    with locked(parent):
                        _put_back(scratch / _NEW, parent)
            # A run that has just ended may be removing it too, and taking the lock may have made it again.
            shutil.rmtree(scratch, ignore_errors=True)


def _replace_files(staged: Path, target: Path) -> None:
    """Swaps the files of `target` for those of `staged`.

    If one can't move, as on Windows while it is open, all go back.
    """
    old = staged.with_name(_OLD)
    old.mkdir()
    try:
        _move(reversed(_plan_last(target)), target, old)
        _move(_plan_last(staged), staged, target)
    except BaseException:
        with suppress(OSError):
            _put_back(staged, target)
        raise


def _put_back(staged: Path, target: Path) -> None:
    """Undoes a replacement that stopped half-way. It looks only at the files, so a later run can do it too."""
    if (staged / PLAN_FILE).exists() and not (target / PLAN_FILE).exists():
        old = staged.with_name(_OLD)
        arrived = set(files_of(read_plan(staged))).intersection(_contents(target)).difference(_contents(staged))
        _move(arrived, target, staged)
        _move(_plan_last(old), old, target)


def _plan_last(folder: Path) -> list[str]:
    return sorted(_contents(folder), key=lambda name: name == PLAN_FILE)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (source / name).rename(target / name)
