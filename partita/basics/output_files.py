"""Writes a result file so that a reader sees the old one or the new one, and never a part."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from partita.basics.errors import InputError, quoted

SCRATCH = re.compile(r"\.partita-[0-9a-f]{16}\.tmp")


def check_out(out: Path, sources: Iterable[Path | None], field: str = "out", folder: bool = False) -> None:
    """Refuses an output path that would replace one of the `sources` that the work reads. Call it before the work.

    With `folder`, the output may be a folder, and writing it replaces the files in it too.
    """
    if out.is_dir() and not folder:
        raise InputError("bad-out", f"{quoted(str(out))} is a folder. Give a file's name.", field)
    if not out.is_file() and not out.is_dir():
        return
    for source in sources:
        if source and source.exists() and any(map(out.samefile, (source, source.resolve().parent))):
            flag = f"--{field.replace('_', '-')}"
            message = f"{flag} would replace {quoted(str(source))}, which this command reads. Give another {flag}."
            raise InputError("bad-out", message, field)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which replaces `path` if the block ends without an error."""
    check_out(path, ())
    if path.exists() and not path.is_file():
        # A pipe or a device, such as /dev/stdout, can only be written to.
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    temporary = scratch_in(target.parent)
    with ExitStack() as stack:
        with writing(path):
            stack.enter_context(made_folder(target.parent))
            file = temporary.open("xb")
        stack.callback(temporary.unlink, missing_ok=True)
        # Windows neither renames nor removes an open file.
        with file:
            yield file
        with suppress(OSError):
            shutil.copymode(target, temporary)
        with writing(path):
            try:
                temporary.replace(target)
            except OSError as error:
                # A file that is itself a mount point can't be renamed over.
                if error.errno != errno.EBUSY:
                    raise
                shutil.copyfile(temporary, target)


def scratch_in(folder: Path) -> Path:
    """A new hidden path in `folder`, whose name matches `SCRATCH`."""
    return folder / f".partita-{secrets.token_hex(8)}.tmp"


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Reports an `OSError` in the block as an error about `out`, the user's path, and not about a scratch file."""
    try:
        yield
    except OSError as error:
        fix = "Check the path and its permissions"
        if os.name == "nt":
            fix += ", and close any program that has it open"
        raise InputError("bad-out", f"Can't write {quoted(str(out))}: {error.strerror}. {fix}.", "out") from None


@contextmanager
def made_folder(path: Path) -> Iterator[None]:
    """Creates a folder and its missing parents, and removes them again if the block fails."""
    absent = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in absent:
            with suppress(OSError):
                folder.rmdir()
        raise
