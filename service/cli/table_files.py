"""What `profile` and `costs` share about the file that they write."""

from collections.abc import Iterable
from pathlib import Path

from modelgraph.errors import InputError, quoted


def refuse_overwriting(out: Path, sources: Iterable[Path | None]) -> None:
    for source in sources:
        if source and source.exists() and out.exists() and out.samefile(source):
            message = f"--out is {quoted(str(source))}, which this command reads. Give the cost table another name."
            raise InputError("bad-out", message, "out")
