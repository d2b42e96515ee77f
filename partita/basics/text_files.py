"""Reads, decodes and parses the text files that people write, with errors that say what to fix."""

import json
import re
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, quoted

# Deeper than any real file, and shallow enough that code which recurses over a value stays within Python's stack.
MAX_NESTING = 64
FILE_NAME = re.compile(r"@?([A-Z]:)?[\w ./\\~-]{1,250}\.(ya?ml|json|txt|cfg|conf|config)", re.IGNORECASE)
"""Matches what looks like a file's name, for fields that take either a name or the file's content."""
_CHUNK_BYTES = 2**16
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_bytes(path: Path, field: str, limit: int | None = None) -> bytes:
    """Reads a file of at most `limit` bytes. `field` says in errors what the file is, such as "devices"."""
    try:
        with path.open("rb") as file:
            # Read in chunks, since `read(limit)` allocates the whole limit for a file of any size.
            chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
            data = b"".join(chunks if limit is None else islice(chunks, limit // _CHUNK_BYTES + 1))
    except OSError as error:
        message = f"Can't read the {field} file {quoted(str(path))}: {error.strerror}. Check the path."
        raise InputError("unreadable-file", message, field) from None
    if limit is not None and len(data) > limit:
        message = f"The {field} file {quoted(str(path))} is over the limit of {limit:,} bytes. Is it the right file?"
        raise InputError("too-large", message, field)
    return data


def decode(data: bytes, field: str) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and turns all line ends into newlines."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"The {field} file is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8."
        raise InputError("bad-encoding", message, field) from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, field: str) -> Any:
    """Parses JSON, and refuses repeated keys, NaN, lone surrogates and nesting deeper than `MAX_NESTING`."""

    def refuse(problem: str) -> InputError:
        return InputError("bad-json", f"The {field} JSON {problem}", field)

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise refuse(f"has the key {quoted(key)} twice in one object. Remove one.")
            found[key] = value
        return found

    def no_constant(name: str) -> None:
        raise refuse(f"holds {name}, which JSON doesn't have. Write a number.")

    try:
        value = json.loads(text, object_pairs_hook=unique_keys, parse_constant=no_constant)
        check_nesting(value, field)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise refuse(f"is malformed at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except RecursionError:
        raise too_deep(field) from None
    except UnicodeEncodeError:
        raise refuse("holds half of a surrogate pair. Write whole characters.") from None
    except ValueError:
        raise refuse("holds a number with thousands of digits. Shorten it.") from None
    return value


def check_nesting(value: Any, field: str) -> None:
    """Refuses lists and objects that are nested deeper than `MAX_NESTING`."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for item in level
            if isinstance(item, list | dict)
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, list | dict)
        ]
        if not level:
            return
    raise too_deep(field)


def too_deep(field: str) -> InputError:
    return InputError("too-deep", f"The {field} input nests over {MAX_NESTING} levels deep. Flatten it.", field)
