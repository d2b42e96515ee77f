"""What the functions' results share."""

import json
from abc import abstractmethod

from partita.planning.plan import Record


class Result(Record):
    """Its fields are what the command prints under `--json`, and `print` shows what it prints without."""

    @abstractmethod
    def text(self) -> str: ...

    def json_text(self, indent: int | None = None) -> str:
        return json.dumps(self.model_dump(), indent=indent) + "\n"

    def __str__(self) -> str:
        return self.text().rstrip("\n")
