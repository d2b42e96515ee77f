"""How a stored model's files are named, and the digest that names them all."""

import hashlib
import re
from collections.abc import Mapping

from partita.basics.errors import InputError, quoted

MODEL_FILE = "model"
DIGEST_PATTERN = "^(sha256:)?[0-9a-fA-F]{64}$"
_DEEPEST = 8
_LONGEST_NAME = 255


def upload_digest(sha256_by_name: Mapping[str, str]) -> str:
    """A model's digest: its file's SHA-256, or with external data, that of `sha256sum`'s lines in order of name."""
    if len(sha256_by_name) == 1:
        return sha256_by_name[MODEL_FILE]
    lines = "".join(f"{sha256}  {name}\n" for name, sha256 in sorted(sha256_by_name.items()))
    # The prefix keeps a file that holds these very lines from taking the model's name.
    return hashlib.sha256(b"partita-model\n" + lines.encode()).hexdigest()


def bare_digest(text: str) -> str | None:
    """The hex digits of a digest, without its prefix. None if `text` is no digest."""
    return text.strip()[-64:].lower() if re.fullmatch(DIGEST_PATTERN, text.strip()) else None


def data_file_name(location: str) -> str:
    """The path of an external data file inside the model's folder. It refuses a location that could leave it."""
    steps = [step for step in location.split("/") if step not in ("", ".")]
    if (
        not location.isprintable()
        or location.startswith("/")
        or "\\" in location
        or not 0 < len(steps) <= _DEEPEST
        or ".." in steps
        or steps[0] == MODEL_FILE
        or len(location.encode()) > _LONGEST_NAME
    ):
        raise InputError(
            "bad-data-name",
            f"A data file can't be called {quoted(location)}. Give the location that the model records for it: "
            f'a path below the model\'s folder, other than "{MODEL_FILE}".',
            "data",
        )
    return "/".join(steps)
