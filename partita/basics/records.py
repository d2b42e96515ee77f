"""The base classes of what Partita stores and returns."""

import json
from abc import abstractmethod
from typing import Any

from pydantic import BaseModel, ConfigDict

from partita.basics.field_docs import describe_fields


class Record(BaseModel):
    # Unknown fields are ignored: later releases add some without a new format version.
    model_config = ConfigDict(frozen=True, json_schema_extra=describe_fields)


class Result(Record):
    """What a job returns. The command prints its fields under `--json`, and otherwise its `text`, as `print` does."""

    @abstractmethod
    def text(self) -> str: ...

    def json_text(self, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent) + "\n"

    def __str__(self) -> str:
        return self.text().rstrip("\n")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Makes a notebook show the text. The `repr` of a real model's plan fills hundreds of lines."""
        printer.text(str(self))
