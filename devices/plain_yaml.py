"""YAML as plain JSON values, built from the parser's events so that size and depth are bounded as it is read.

Scalars follow YAML 1.2 rather than PyYAML's 1.1: `1e3` is a number, and `no`, `010` and `1:30` are text.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from partita.basics.errors import InputError, printable, quoted
from partita.basics.text_files import MAX_NESTING, too_deep

# The most values in a file. A higher limit admits longer files, and lets an upload take more time and memory.
MAX_VALUES = 1_000_000
MAX_ALIASED_VALUES = 100_000
"""The most values that aliases may stand for. It is lower than `MAX_VALUES`, since a few lines can reach it."""

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_BARE_STAR = re.compile(r"[:\-\[,]\s*\*\s*($|[,\]}#])", re.MULTILINE)
_SLASH_COMMENT = re.compile(r"^[ \t]*+(//|/\*)", re.MULTILINE)


def parse_yaml(text: str, field: str) -> Any:
    """Parses one YAML document. It may have anchors, aliases and `<<`, but no tags or repeated keys."""
    try:
        return _ValueBuilder(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), field).document()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):
            # libyaml reads ahead, and may meet its own limit before we meet ours.
            raise too_deep(field) from None
        number = error.problem_mark.line if error.problem_mark else 0
        if (comment := _SLASH_COMMENT.search(text)) and (line := text.count("\n", 0, comment.start())) <= number:
            raise _malformed(field, line, f"a comment in YAML starts with #, not with {comment[1]}.") from None
        # A fault often shows only on the next line.
        nearby = "\n".join(line[:1000] for line in text.split("\n")[max(number - 1, 0) : number + 1])
        problem = f"{error.problem}{f' ({error.context})' if error.context else ''}."
        raise _malformed(field, number, printable(problem) + _hint(nearby)) from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, max(text.find(chr(error.character)), 0)) if error.character >= 0 else 0
        raise _malformed(field, number, "it holds a control character. Is this a text file?") from None


def _malformed(field: str, line_index: int, problem: str) -> InputError:
    return InputError("bad-yaml", f"The {field} file is malformed at line {line_index + 1}: {problem}", field)


def _hint(nearby: str) -> str:
    if _BARE_STAR.search(nearby):
        return ' Write "*" in quotes.'
    if "```" in nearby:
        return " Remove the Markdown fence."
    if "\t" in nearby or "\xa0" in nearby:
        return " Use plain spaces, not tabs or non-breaking spaces."
    return " Check the indentation, brackets and quotes there."


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _ValueBuilder:
    """Builds lists, dicts and scalars from the parser's events, and counts them as it goes."""

    def __init__(self, events: Iterator[Any], field: str) -> None:
        self._events = events
        self._field = field
        self._anchors: dict[str, tuple[Any, int]] = {}
        """Each anchor's value, and how many values that holds."""
        self._size = 0
        self._aliased = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if found is not None and value is not None:
                    raise self._fault(event, "a second document starts here. Keep one.")
                found = value if found is None else found
        return found

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise too_deep(self._field)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fault(event, f"the alias {quoted(str(event.anchor))} has no complete anchor before it.")
            value, size = self._anchors[event.anchor]
            self._aliased += size
            if self._aliased > MAX_ALIASED_VALUES:
                message = f"The {self._field} file's aliases stand for over {MAX_ALIASED_VALUES:,} values."
                raise InputError("too-large", f"{message} Use fewer aliases.", self._field)
            self._grow(size)
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._fault(event, f"the tag {quoted(event.tag)} isn't supported. Write a plain value.")
        before = self._size
        if isinstance(event, yaml.ScalarEvent):
            # Long text counts as several values, or aliases of it could fill the memory once they are written out.
            self._grow(1 + len(event.value) // 64)
            value = event.value if event.style or event.tag else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            self._grow(1)
            value = [self._value(item, depth + 1) for item in self._items()]
        else:
            self._grow(1)
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before
        return value

    def _items(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._items():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._fault(event, "a key should be a plain name.")
            value = self._value(next(self._events), depth)
            if event.value in own:
                raise self._fault(
                    event, f'the key {quoted(event.value)} is repeated. Remove one, or add a missing "-".'
                )
            if event.value != "<<" or event.style:
                own[event.value] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self._fault(event, '"<<" should be followed by an alias of a mapping.')
                for key, item in source.items():
                    merged.setdefault(key, item)
        return merged | own

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_VALUES:
            message = f"The {self._field} file holds over {MAX_VALUES:,} values. Is it the right file?"
            raise InputError("too-large", message, self._field)

    def _fault(self, event: Any, problem: str) -> InputError:
        return _malformed(self._field, event.start_mark.line, problem)
