"""Writes bundles and result files so that a reader sees the old one or the new one, and never a part."""

import ctypes
import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from partita.basics.errors import InputError, listed, quoted
from partita.bundles.bundle import ZIP_FAULTS, read_plan
from partita.bundles.plan_file import PLAN_FILE, files_of

_SCRATCH = re.compile(r"\.partita-[0-9a-f]{16}\.tmp")
# The root of an ext4 volume has one, and is empty to its user.
_FILE_SYSTEMS_OWN = "lost+found"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged_bundle(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes the bundle at `out` if the block ends without an error.

    `out` is a folder or a `.zip`, or a symlink to one. It may be absent, empty or an earlier bundle.
    """
    target, zipped = _destination(out)
    check_replaceable(out)
    with ExitStack() as stack:
        try:
            stack.enter_context(_made_parents(target))
            in_place = target.is_dir() and not _can_swap(target)
            scratch = stack.enter_context(_scratch_folder(target if in_place else target.parent))
        except OSError as error:
            raise _unwritable(out, error) from None
        staged = scratch / "new"
        staged.mkdir()
        yield staged
        # The work may have taken minutes.
        check_replaceable(out)
        if zipped:
            write_zip(staged, target)
        elif in_place or not _swap(staged, target):
            _replace_files(staged, target, scratch / "old")


def write_zip(folder: Path, target: Path) -> None:
    """Zips the folder's files, to the same bytes every time. They are stored, since weights hardly compress."""
    with atomic_file(target) as file, zipfile.ZipFile(file, "w") as archive:
        for path in sorted(folder.iterdir(), key=lambda path: (path.name != PLAN_FILE, path.name)):
            if not path.is_file() or _SCRATCH.fullmatch(path.name):
                continue
            member = zipfile.ZipInfo(path.name)
            member.create_system = 3
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            # Known ahead, the size switches zip64 on where it is needed.
            member.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(member, "w") as entry:
                shutil.copyfileobj(source, entry, 2**20)


def check_out(out: Path, sources: Iterable[Path | None], field: str = "out", folder: bool = False) -> None:
    """Refuses, before the work, a result that would replace something that the work reads. A `folder` goes whole."""
    if out.is_dir() and not folder:
        raise InputError("bad-out", f"{quoted(str(out))} is a folder. Give a file's name.", field)
    if not out.is_file() and not out.is_dir():
        return
    for source in sources:
        if source and source.exists() and any(map(out.samefile, (source, source.resolve().parent))):
            flag = _flag(field)
            message = f"{flag} would replace {quoted(str(source))}, which this command reads. Give another {flag}."
            raise InputError("bad-out", message, field)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block ends without an error."""
    check_out(path, ())
    if path.exists() and not path.is_file():
        # A pipe or a device, such as /dev/stdout, can only be written to.
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(_scratch_name())
    with ExitStack() as stack:
        try:
            stack.enter_context(_made_parents(target))
            file = stack.enter_context(temporary.open("xb"))
        except OSError as error:
            raise _unwritable(path, error) from None
        stack.callback(temporary.unlink, missing_ok=True)
        yield file
        file.close()
        with suppress(OSError):
            shutil.copymode(target, temporary)
        try:
            temporary.replace(target)
        except OSError as error:
            # A file that is itself a mount point can't be renamed over.
            if error.errno != errno.EBUSY:
                raise
            shutil.copyfile(temporary, target)


def _unwritable(out: Path, error: OSError) -> InputError:
    message = f"Can't write {quoted(str(out))}: {error.strerror}. Check the path and its permissions."
    return InputError("bad-out", message, "out")


def _destination(out: Path) -> tuple[Path, bool]:
    """Where a bundle goes, and whether as a zip."""
    target = Path(os.path.realpath(out))
    return target, out.suffix.lower() == ".zip" and not target.is_dir()


def check_replaceable(out: Path, field: str = "out") -> None:
    """Refuses a place for a bundle that holds anything else."""
    target, zipped = _destination(out)
    if not target.exists() or (zipped and target.is_file() and target.stat().st_size == 0):
        return
    if target.is_dir():
        others = set(_contents(target))
    elif zipped and target.is_file():
        try:
            with zipfile.ZipFile(target) as archive:
                others = set(archive.namelist())
        except ZIP_FAULTS:
            raise _occupied(out, field, "is a file that is not a bundle") from None
    else:
        raise _occupied(out, field, "is a file, and a bundle is a folder or a .zip")
    if PLAN_FILE in others:
        with suppress(InputError):
            others -= {name for name in files_of(read_plan(target)) if not (target / name).is_dir()}
    if others:
        why = f"holds {listed(sorted(others), 3)}, which Partita can't tell to be part of a bundle"
        raise _occupied(out, field, why)


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _occupied(out: Path, field: str, why: str) -> InputError:
    message = f"{quoted(str(out))} {why}. It was left alone. Give another {_flag(field)}, or move that away."
    return InputError("out-occupied", message, field)


def _contents(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir())
    return [name for name in names if name != _FILE_SYSTEMS_OWN and not _SCRATCH.fullmatch(name)]


@contextmanager
def _made_parents(path: Path) -> Iterator[None]:
    """Makes the folders above `path`, and takes them away again after an error."""
    absent = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for parent in absent:
            with suppress(OSError):
                parent.rmdir()
        raise


def _scratch_name() -> str:
    return f".partita-{secrets.token_hex(8)}.tmp"


@contextmanager
def _locked(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[bool]:
    """Whether the lock was had. Some network file systems have none."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, how)
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder, locked while in use. So one that is filled and not locked is a killed run's, and goes."""
    for path in parent.glob(".partita-*.tmp/new"):
        with suppress(OSError), _locked(path.parent, fcntl.LOCK_EX | fcntl.LOCK_NB) as abandoned:
            if abandoned and _SCRATCH.fullmatch(path.parent.name):
                shutil.rmtree(path.parent)
    scratch = parent / _scratch_name()
    scratch.mkdir()
    try:
        with _locked(scratch):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _can_swap(folder: Path) -> bool:
    """Whether another folder may take this one's place. An empty one was made for us, so it keeps its owner."""
    if not _contents(folder) or folder == Path.cwd() or (folder / _FILE_SYSTEMS_OWN).exists():
        return False
    # Only a rename shows a bind mount from the same file system.
    probe = folder / _scratch_name()
    probe.mkdir()
    try:
        probe = probe.rename(folder.parent / probe.name)
    except OSError:
        return False
    finally:
        probe.rmdir()
    return True


def _swap(staged: Path, target: Path) -> bool:
    """Puts `staged` at `target` in one step, where the system can."""
    with suppress(OSError):
        shutil.copymode(target, staged)
    try:
        staged.rename(target)
    except OSError:
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        return bool(rename and rename(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0)
    return True


def _replace_files(staged: Path, target: Path, old: Path) -> None:
    """Moves file by file. The plan leaves first and arrives last, so a mix of two bundles never opens."""
    old.mkdir()
    with _locked(target):
        leaving = sorted(_contents(target), key=lambda name: name != PLAN_FILE)
        arriving = sorted(_contents(staged), key=lambda name: name == PLAN_FILE)
        moves = [(target / name, old / name) for name in leaving] + [
            (staged / name, target / name) for name in arriving
        ]
        begun = 0
        try:
            for source, destination in moves:
                begun += 1
                source.rename(destination)
        except BaseException:
            for source, destination in reversed(moves[:begun]):
                with suppress(OSError):
                    destination.rename(source)
            raise
