"""The syntax of options that are more than a plain value: NAME=VALUE entries, and files."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError, quoted
from partita.basics.options.declaration import Option, Syntax
from partita.basics.text_files import read_bytes


class Entries(Syntax):
    """Repeated NAME=VALUE texts, or a dict. Subclasses say what a value is, and it is text by default."""

    is_repeated = True
    is_checked_by_type = False
    separator = "="
    noun = ""
    """What an error calls an entry, if not by the option's name."""
    advice = ""
    """A sentence, with a leading space, to add to the error about an entry that can't be read."""

    def split(self, text: str) -> tuple[str, Any]:
        """An entry's name and value, as a dict would give them. The last separator counts: names may hold it too."""
        name, _, value = text.rpartition(self.separator)
        return name.strip(), value.strip()

    def parse_value(self, name: str, given: Any, option: Option) -> Any:
        """An entry's typed value. It raises ValueError for one that can't be read."""
        if not isinstance(given, str):
            raise ValueError(given)
        return given.strip()

    def value_json(self, value: Any) -> Any:
        """The reverse of `parse_value`."""
        return value

    def collect(self, entries: list[tuple[str, Any]], option: Option) -> Any:
        """The option's value from its parsed entries: by default, a dict in which no name has two values."""
        found: dict[str, Any] = {}
        for name, value in entries:
            if found.setdefault(name, value) != value:
                message = f"Two different {option.name} settings name {quoted(name)}. Remove one."
                raise InputError("bad-option", message, option.name)
        return found

    def entries(self, value: Any) -> Iterable[tuple[str, Any]]:
        """The reverse of `collect`."""
        return dict(value).items()

    def text(self, name: str, value: Any) -> str:
        """An entry as it is typed after the flag."""
        return self._joined(name, self.value_json(value))

    def parse(self, given: Any, option: Option) -> Any:
        entries = []
        for item in given:
            if isinstance(item, dict):
                entries += [self._parse_pair(name, value, option) for name, value in item.items()]
            else:
                entries.append(self._parse_text(item, option))
        return self.collect(entries, option)

    def to_json(self, value: Any, option: Option) -> list[Any]:
        """Each entry as text, which every release reads; or as an object, if a name in it would be split wrongly."""
        return [self._entry_json(name, each, option) for name, each in self.entries(value)]

    def json_schema(self, option: Option) -> dict[str, Any]:
        by_name = {"type": "object", "description": "The values by name."}
        return {"anyOf": [{"type": "array", "items": {"anyOf": [{"type": "string"}, by_name]}}, by_name]}

    def _joined(self, name: str, value: Any) -> str:
        return f"{name}{self.separator}{value if isinstance(value, str) else json.dumps(value)}"

    def _entry_json(self, name: str, value: Any, option: Option) -> Any:
        text = self.text(name, value)
        with suppress(InputError):
            if self._parse_text(text, option) == (name, value):
                return text
        return {name: self.value_json(value)}

    def _parse_text(self, text: Any, option: Option) -> tuple[str, Any]:
        if not isinstance(text, str):
            raise self._unreadable(json.dumps(text), option)
        with suppress(ValueError):
            name, value = self.split(text)
            if name:
                return name, self.parse_value(name, value, option)
        raise self._unreadable(text, option)

    def _parse_pair(self, name: str, value: Any, option: Option) -> tuple[str, Any]:
        with suppress(ValueError):
            if name:
                return name, self.parse_value(name, value, option)
        raise self._unreadable(self._joined(name, value), option)

    def _unreadable(self, text: str, option: Option) -> InputError:
        message = f"Can't read the {self.noun or option.name} {quoted(text)}. Write it like {option.example}."
        return InputError("bad-option", message + self.advice, option.name)


class File(Syntax, ABC):
    """A file's content. The command and Python take its path. A server takes only the content, and reads no path."""

    is_file = True
    is_checked_by_type = False
    max_bytes: int | None = None

    def is_content(self, given: object) -> bool:
        """Whether a value from Python is for `parse_content` as it is. Any other must be a path."""
        return False

    def load(self, path: Path, option: Option) -> list[Any]:
        """What `parse_content` takes, for each file that the path stands for."""
        return [read_bytes(path, option.name, self.max_bytes)]

    def uploaded(self, file_name: str, content: bytes) -> Any:
        """What `parse_content` takes, for a part of a form. The name is empty if the part came without one."""
        return content

    @abstractmethod
    def parse_content(self, content: Any, option: Option) -> Any:
        """The typed value for one file's bytes, for its JSON, or for an object from Python."""

    def content_json(self, value: Any) -> Any:
        """The JSON from which `parse_content` gives this value again."""
        return value

    @abstractmethod
    def content_schema(self) -> dict[str, Any]:
        """The schema of that JSON."""

    def parse(self, given: Any, option: Option) -> Any:
        if option.is_repeated:
            return [self.parse_content(content, option) for content in given]
        return self.parse_content(given, option)

    def to_json(self, value: Any, option: Option) -> Any:
        return list(map(self.content_json, value)) if option.is_repeated else self.content_json(value)

    def json_schema(self, option: Option) -> dict[str, Any]:
        return {"type": "array", "items": self.content_schema()} if option.is_repeated else self.content_schema()
