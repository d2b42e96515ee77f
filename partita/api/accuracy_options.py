"""The options that say how accurate a plan must be, and on which inputs."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Never, TypedDict

from partita.basics.options.declaration import Option, Syntax, Unparsed
from partita.basics.options.syntax import File

if TYPE_CHECKING:
    from partita.runtime.sample_files import SampleFile

_NONE = "none"


class _Samples(File):
    """Its methods import what they need, so that only a request with samples loads NumPy."""

    def is_content(self, given: object) -> bool:
        return isinstance(given, Mapping)

    def load(self, path: Path, option: Option) -> list[Any]:
        from partita.runtime.sample_files import files_at

        return files_at(path)

    def uploaded(self, file_name: str, content: bytes) -> Any:
        from partita.runtime.sample_files import NamedBytes

        return NamedBytes(file_name, content)

    def parse(self, given: Any, option: Option) -> "list[SampleFile]":
        if not given:
            return []
        from partita.runtime.sample_files import parse_samples

        return parse_samples(given)

    def parse_content(self, content: Any, option: Option) -> "SampleFile":
        return self.parse([content], option)[0]

    def content_json(self, value: "SampleFile") -> Any:
        return value.to_json()

    def content_schema(self) -> dict[str, Any]:
        content = {"type": "string", "contentEncoding": "base64", "description": "The content of an .npz file."}
        name = {"type": "string", "description": "What errors call the sample."}
        return {"type": "object", "properties": {"base64": content, "name": name}, "required": ["base64"]}


class _Decibels(Syntax):
    is_checked_by_type = False

    def parse(self, given: Any, option: Option) -> float | None:
        if isinstance(given, str) and given.strip().lower() == _NONE:
            return None
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(given, bool) and 0 <= float(given) < math.inf:
                return float(given)
        raise ValueError(f"should be a number from 0 up, or {_NONE}.")

    def to_json(self, value: float | None, option: Option) -> Any:
        return _NONE if value is None else value

    def json_schema(self, option: Option) -> dict[str, Any]:
        return {"anyOf": [{"type": "number", "minimum": 0}, {"const": _NONE}]}


class AccuracyKeywords(TypedDict, Generic[Unparsed], total=False):
    samples: Annotated[
        list["SampleFile"] | Unparsed,
        Option(
            "PATH",
            "Real inputs on which accuracy is measured: an .npz file with one feed, or a folder of them.",
            label="Sample",
            group="accuracy",
            syntax=_Samples(),
        ),
    ]
    min_sqnr_db: Annotated[
        float | Unparsed | None,
        Option(
            "N",
            "What each float output must reach where a device computes in fewer bits. With none, nothing is measured.",
            default=30.0,
            example="40",
            label="Least SQNR in dB",
            group="accuracy",
            syntax=_Decibels(),
        ),
    ]


class AccuracyOptions(AccuracyKeywords[Never]):
    """The parsed values of the options about accuracy. `min_sqnr_db` is None for "none"."""
