"""Puts an export's files in place, beside other files, so that a reader never opens a mix of two exports."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from partita.basics.errors import InputError, listed
from partita.basics.output_files import made_folder, writing
from partita.bundles.bundle import sha256_of
from partita.bundles.plan_file import is_plain_name
from partita.bundles.staged_output import clear_killed_runs, locked, scratch_folder
from partita.exporting.session_file import SESSION_SUFFIX, SessionFile


@contextmanager
def staged_export(out: Path, models: list[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files replace the export at `out` if the block ends without an error.

    `models` are the names of the ONNX files that it will have. The folder's parent is for scratch files.
    """
    home = out.parent
    clear_killed_runs(home)
    _files_to_replace(out, [*models, session_name(out)])
    with ExitStack() as stack:
        with writing(out):
            stack.enter_context(made_folder(home))
            staged = stack.enter_context(scratch_folder(home)) / "export"
            staged.mkdir()
        yield staged
        with writing(out), locked(home):
            new = [path.name for path in staged.iterdir()]
            _swap(staged, home, _files_to_replace(out, new), new)


def session_name(out: Path) -> str:
    return out.stem + SESSION_SUFFIX


def _files_to_replace(out: Path, new: list[str]) -> list[str]:
    """The files of an earlier export at `out`. Refuses to replace any other, such as the model that was partitioned."""
    session, earlier = out.with_name(session_name(out)), []
    with suppress(OSError, ValidationError):
        digests = SessionFile.model_validate_json(session.read_bytes()).sha256
        present = [name for name in digests if is_plain_name(name) and out.with_name(name).is_file()]
        earlier = [session.name, *(name for name in present if sha256_of(out.with_name(name)) == digests[name])]
    paths = [out.with_name(name) for name in new if name not in earlier]
    if others := sorted(str(path) for path in paths if path.exists() or path.is_symlink()):
        message = (
            f"The export would replace {listed(others, 3)}, which Partita can't tell to be from an earlier export. "
            "It was left alone. Give another --out, or move that away."
        )
        raise InputError("out-occupied", message, "out")
    return earlier


def _swap(staged: Path, home: Path, old: list[str], new: list[str]) -> None:
    """The old models leave first and the new ones arrive last, so a model that is there has all its files.

    The session file is there while any other is, so a later run can replace what a killed one left.
    """

    def order(name: str) -> int:
        return 0 if name.endswith(SESSION_SUFFIX) else 2 if name.endswith(".onnx") else 1

    aside = staged.with_name("replaced")
    aside.mkdir()
    moves = [(home / name, aside / name) for name in sorted(old, key=order, reverse=True)]
    moves += [(staged / name, home / name) for name in sorted(new, key=order)]
    with ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
