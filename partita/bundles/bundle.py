"""Opens a bundle: a folder, a zip of it, or the `plan.json` in one."""

import hashlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from partita.basics.errors import InputError, listed, printable, quoted
from partita.basics.text_files import read_bytes
from partita.basics.zip_faults import ZIP_FAULTS
from partita.bundles import plan_file
from partita.planning.plan import Plan

# A zip may unpack to this many times its size, or to `ALWAYS_UNPACKED_BYTES` if that is more. Real weights hardly
# compress, but weights of zeros do. Higher limits admit more of those, and let a zip bomb fill more of the disk.
MAX_ZIP_EXPANSION = 200
ALWAYS_UNPACKED_BYTES = 2**30


@dataclass(frozen=True)
class Bundle:
    """A bundle whose files are in a folder on disk."""

    folder: Path
    plan: Plan

    def by_variant(self) -> dict[str, "Bundle"]:
        return {name: Bundle(self.folder, plan) for name, plan in self.plan.by_variant().items()}

    def changed_files(self) -> list[str]:
        """The pieces and data files whose bytes are not those that the plan recorded."""
        recorded = (name for name in plan_file.files_to_run(self.plan) if name in self.plan.sha256)
        return [name for name in recorded if sha256_of(self.folder / name) != self.plan.sha256[name]]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def open_bundle(path: str | os.PathLike[str]) -> Iterator[Bundle]:
    """Opens a bundle, and checks that its files exist.

    A zip is unpacked into a temporary folder until the block ends.
    """
    path = Path(path)
    plan = read_plan(path)
    if not _is_zip(path):
        yield _with_files_checked(Bundle(_folder_of(path), plan))
        return
    # Windows doesn't remove a file that a session still maps.
    with tempfile.TemporaryDirectory(prefix="partita-", ignore_cleanup_errors=True) as folder:
        _unpack(path, plan, Path(folder))
        yield _with_files_checked(Bundle(Path(folder), plan))


def read_plan(path: str | os.PathLike[str], field: str = "bundle") -> Plan:
    """Reads the plan of a bundle, or the plan in a JSON file of any name."""
    path = Path(path)
    if path.is_dir() or _is_zip(path):
        return plan_file.parse_plan(read_bundle_file(path, plan_file.PLAN_FILE, field), field)
    if not path.exists():
        message = f"There is no {field} at {quoted(str(path))}. Give the --out of `partita partition`."
        raise InputError("no-bundle", message, field)
    if path.suffix.lower() == ".onnx":
        message = f"{quoted(str(path))} is a model, not a bundle. Make one with `partita partition`."
        raise InputError("no-bundle", message, field)
    return plan_file.parse_plan(read_bytes(path, field, plan_file.MAX_PLAN_BYTES), field)


def read_bundle_file(path: str | os.PathLike[str], name: str, field: str = "bundle") -> bytes:
    """Reads one of a bundle's small files, without unpacking the rest."""
    path = Path(path)
    if plan_file.is_plain_name(name) and _is_zip(path):
        with _opened_zip(path) as (archive, members):
            if name in members:
                if members[name].file_size > plan_file.MAX_PLAN_BYTES:
                    raise plan_file.damaged(
                        field, f"its {name} is over the limit of {plan_file.MAX_PLAN_BYTES:,} bytes"
                    )
                with archive.open(members[name]) as file:
                    return file.read(plan_file.MAX_PLAN_BYTES)
    elif plan_file.is_plain_name(name) and (_folder_of(path) / name).is_file():
        return read_bytes(_folder_of(path) / name, field, plan_file.MAX_PLAN_BYTES)
    message = f"{quoted(str(path))} has no {printable(name)}. Give a whole bundle: the --out of `partita partition`."
    raise InputError("no-bundle" if name == plan_file.PLAN_FILE else "damaged-bundle", message, field)


def bundle_paths(path: Path, plan: Plan) -> list[Path]:
    """The files that a bundle consists of on disk: the zip at `path`, or each file in its folder."""
    return [path] if _is_zip(path) else [_folder_of(path) / name for name in plan_file.files_of(plan)]


def _folder_of(path: Path) -> Path:
    return (path if path.is_dir() else path.parent).absolute()


def _is_zip(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _with_files_checked(bundle: Bundle) -> Bundle:
    missing = [name for name in plan_file.files_to_run(bundle.plan) if not (bundle.folder / name).is_file()]
    if missing:
        raise plan_file.damaged("bundle", f"it lacks {listed(missing)}")
    return bundle


@contextmanager
def _opened_zip(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
    """Opens a zip, and gives its members by name.

    If they are all in one folder, as `zip -r` puts them, it looks there.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            plans = [name for name in archive.namelist() if name.rpartition("/")[2] == plan_file.PLAN_FILE]
            root = plans[0].removesuffix(plan_file.PLAN_FILE) if len(plans) == 1 else ""
            inside = (member for member in archive.infolist() if member.filename.startswith(root))
            yield archive, {member.filename.removeprefix(root): member for member in inside}
    except ZIP_FAULTS as error:
        raise plan_file.damaged(
            "bundle", f"{quoted(str(path))} can't be unzipped ({printable(str(error))[:200]})"
        ) from None


def _unpack(path: Path, plan: Plan, folder: Path) -> None:
    """Unpacks only the files that the plan names, so that no name from the zip becomes a path."""
    with _opened_zip(path) as (archive, members):
        wanted = {name: members[name] for name in plan_file.files_of(plan) if name in members}
        size = sum(member.file_size for member in wanted.values())
        if size > max(ALWAYS_UNPACKED_BYTES, MAX_ZIP_EXPANSION * path.stat().st_size):
            message = (
                f"The zip would unpack to over {MAX_ZIP_EXPANSION} times its size. If you trust it, unzip it first."
            )
            raise InputError("too-large", message, "bundle")
        if size > shutil.disk_usage(folder).free:
            message = (
                f"Unpacking the zip needs {size:,} bytes in {quoted(str(folder.parent))}, which has less. "
                "Unzip it elsewhere, or set TMPDIR."
            )
            raise InputError("disk-full", message, "bundle")
        for name, member in wanted.items():
            with archive.open(member) as source, (folder / name).open("wb") as target:
                shutil.copyfileobj(source, target, 2**20)
