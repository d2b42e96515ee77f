"""The errors that a user can fix, and helpers that word their messages. Any other exception is a bug of ours."""

import difflib
import errno
import json
import re
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

# Characters that don't print but are part of how text is spelt: joiners, as in Persian and in emoji, direction marks,
# the ideographic space, and the tags in the emoji of flags.
_INVISIBLE_SPELLING = re.compile("[\u200c-\u200f\u061c\u3000\U000e0020-\U000e007f]")


class PartitaError(Exception):
    """A message that names the cause and the fix, with a stable `code` for programs.

    `field` is the part of the request at fault (`model`, `devices`, `shape`...), where there is one.
    """

    exit_status = 1

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        # Every field goes into `args`, so that the error survives pickling between processes.
        super().__init__(code, message, field)
        self.code = code
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return self.message


class InputError(PartitaError):
    """A model, devices file, option or tensor can't be used."""

    exit_status = 2


class NoPlanError(PartitaError):
    """No plan fits the devices, or the strategy found none. `node` is the one that found no place, if any."""

    exit_status = 3

    def __init__(self, code: str, message: str, field: str | None = None, node: str | None = None) -> None:
        super().__init__(code, message, field)
        self.node = node


class RunError(PartitaError):
    """A piece failed to load or run."""


def quoted(text: str, limit: int = 200) -> str:
    """Quotes a user's text for a message. The result is one line, with no terminal escapes."""
    shown = json.dumps(text if len(text) <= limit else f"{text[:limit]}...", ensure_ascii=False)
    return printable(shown)


def printable(text: str) -> str:
    """Writes the control characters and lone surrogates in `text` as escapes."""
    if text.isprintable():
        return text
    # Among ASCII letters a joiner spells nothing, and is a slip that the reader needs to see.
    kept = "" if _INVISIBLE_SPELLING.sub("", text).isascii() else set(_INVISIBLE_SPELLING.findall(text))
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text)


def listed(names: Sequence[str], limit: int = 5) -> str:
    """Quotes the first few names for a message, and says how many more there are."""
    shown = ", ".join(quoted(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, with a leading space. It is empty if no word is close."""
    by_folded = {name.casefold(): name for name in sorted(known)}
    close = difflib.get_close_matches(word.strip().casefold()[:200], by_folded, n=1)
    return f" Did you mean {quoted(by_folded[close[0]])}?" if close else ""


def describe_exception(error: BaseException) -> str:
    """Describes a plug-in's exception on one line, with the innermost line outside Partita that it passed through."""
    own = Path(__file__).parents[1]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if own not in Path(frame.filename).parents]
    where = f" (line {frames[-1].lineno} of {Path(frames[-1].filename).name})" if frames else ""
    return printable(f"{type(error).__name__}: {error}{where}")


def file_error(error: OSError) -> InputError:
    """Turns the system's error about a file into one for the user."""
    where = f" ({quoted(str(error.filename))})" if error.filename else ""
    if error.errno == errno.ENOSPC:
        return InputError("disk-full", f"{error.strerror}{where}. Free some space.")
    return InputError("unusable-file", f"{error.strerror or error}{where}. Check the path and its permissions.")


def check_choice(field: str, word: str, known: tuple[str, ...]) -> None:
    """Raises an error that suggests a known word, unless `word` is one."""
    if word not in known:
        hint = did_you_mean(str(word), known) or f" Choose from {listed(known)}."
        raise InputError("bad-option", f"There is no {field} {quoted(str(word))}.{hint}", field)
