"""The one place that decodes files which people type."""

import json
import re
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, quoted

MAX_NESTING = 64
FILE_NAME = re.compile(r"@?([A-Z]:)?[\w ./\\~-]{1,250}\.(ya?ml|json|txt|cfg|conf|config)", re.IGNORECASE)
"""Tells a file's name from its content, where either may be given as text."""
_PART_BYTES = 2**16
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_bytes(path: Path, field: str, limit: int | None = None) -> bytes:
    """A file's bytes. `field` says what the file is, such as "devices"."""
    try:
        with path.open("rb") as file:
            # In parts, since `read(limit)` sets the whole limit aside for a file of any size.
            parts = iter(partial(file.read, _PART_BYTES), b"")
            data = b"".join(parts if limit is None else islice(parts, limit // _PART_BYTES + 1))
    except OSError as error:
        message = f"Can't read the {field} file {quoted(str(path))}: {error.strerror}. Check the path."
        raise InputError("unreadable-file", message, field) from None
    if limit is not None and len(data) > limit:
        message = f"The {field} file {quoted(str(path))} is over the limit of {limit:,} bytes. Is it the right file?"
        raise InputError("too-large", message, field)
    return data


def decode(data: bytes, field: str) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"The {field} file is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8."
        raise InputError("bad-encoding", message, field) from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, field: str) -> Any:
    """JSON that is safe to walk: no repeated keys, no NaN, no lone surrogates, and bounded nesting."""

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
    """Refuse lists and objects nested deeper than `MAX_NESTING`."""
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
