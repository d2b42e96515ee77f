"""The command `partita example`, which gives a new user something to run."""

import argparse
import shlex
from pathlib import Path

from partita.api.examples import EXAMPLE_NAMES, example_bytes
from partita.basics.errors import printable
from partita.basics.output_files import atomic_file


def example(parser: argparse.ArgumentParser) -> None:
    """Write an example model and devices files into a folder, then partition the model, run it and verify it."""
    parser.set_defaults(run=_run)
    parser.add_argument("folder", metavar="DIR", type=Path, help="where the files go")
    parser.add_argument("--files-only", action="store_true", help="write the files, and run nothing")


def _run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    _write_files(folder)
    if arguments.files_only:
        return 0
    model, devices, bundle = (
        str(folder / name) for name in ("two-branches.onnx", "two-branches.devices.yaml", "bundle")
    )
    for words in (
        ["partition", model, "--devices", devices, "--partitioner", "branch-parallel", "--out", bundle],
        ["verify", bundle, "--model", model],
    ):
        print(f"\n$ partita {shlex.join(words)}", flush=True)
        if status := arguments.main(words):
            return int(status)
    return 0


def _write_files(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in EXAMPLE_NAMES:
        # The user may have edited it since the last run.
        is_new = not (folder / name).exists()
        if is_new:
            with atomic_file(folder / name) as file:
                file.write(example_bytes(name))
        print(f"{'Wrote' if is_new else 'Kept'} {printable(str(folder / name))}")
