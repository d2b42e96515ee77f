"""Puts an export's files in place, beside other files, so that a reader never opens a mix of two exports."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from partita.basics.errors import InputError, listed
from partita.basics.output_files import made_folder, writing
from partita.basics.records import Record
from partita.bundles.bundle import sha256_of
from partita.bundles.plan_file import is_plain_name
from partita.bundles.staged_output import clear_killed_runs, locked, scratch_folder
from partita.exporting.session_file import SESSION_SUFFIX


class _Listing(Record):
    sha256: dict[str, str]


@contextmanager
def staged_export(out: Path, listing: Path, entries: list[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files replace the export at `out` if the block ends without an error.

    They go beside `listing`, a JSON file that has the others' `sha256`. `entries` are the names of those that an app
    opens first. The folder's parent is for scratch files.
    """
    home = listing.parent
    clear_killed_runs(home)
    _files_to_replace(listing, [*entries, listing.name])
    with ExitStack() as stack:
        with writing(out):
            stack.enter_context(made_folder(home))
            staged = stack.enter_context(scratch_folder(home)) / "export"
            staged.mkdir()
        yield staged
        with writing(out), locked(home):
            new = [path.name for path in staged.iterdir()]
            _swap(staged, listing, entries, _files_to_replace(listing, new), new)


def session_name(out: Path) -> str:
    return out.stem + SESSION_SUFFIX


def _files_to_replace(listing: Path, new: list[str]) -> list[str]:
    """The files of an earlier export. Refuses to replace any other, such as the model that was partitioned."""
    earlier = []
    with suppress(OSError, ValidationError):
        digests = _Listing.model_validate_json(listing.read_bytes()).sha256
        present = [name for name in digests if is_plain_name(name) and listing.with_name(name).is_file()]
        earlier = [listing.name, *(name for name in present if sha256_of(listing.with_name(name)) == digests[name])]
    paths = [listing.with_name(name) for name in new if name not in earlier]
    if others := sorted(str(path) for path in paths if path.exists() or path.is_symlink()):
        message = (
            f"The export would replace {listed(others, 3)}, which Partita can't tell to be from an earlier export. "
            "It was left alone. Give another --out, or move that away."
        )
        raise InputError("out-occupied", message, "out")
    return earlier


def _swap(staged: Path, listing: Path, entries: list[str], old: list[str], new: list[str]) -> None:
    """The old entries leave first and the new ones arrive last, so an entry that is there has all its files.

    The listing is there while any other is, so a later run can replace what a killed one left.
    """

    def order(name: str) -> int:
        return 0 if name == listing.name else 3 if name in entries else 2 if name.endswith(".onnx") else 1

    home, aside = listing.parent, staged.with_name("replaced")
    aside.mkdir()
    moves = [(home / name, aside / name) for name in sorted(old, key=order, reverse=True)]
    moves += [(staged / name, home / name) for name in sorted(new, key=order)]
    with ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
