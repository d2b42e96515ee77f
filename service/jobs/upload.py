"""A request's body as it arrived: small parts in memory, all else in a folder. A job stores it as it is."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

MODEL_FOLDER = "model"
MAX_PARTS = 20_000


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Part(_Stored):
    """One field of a form, or a whole body."""

    name: str
    size: int
    is_file: bool = False
    """Whether the part came with a file's name."""
    file_name: str = ""
    """That name, which errors show. It never becomes a path."""
    content: bytes = b""
    file: str | None = None
    """The name of the file in the upload's folder that holds a large part, in place of `content`."""

    def read(self, folder: Path) -> bytes:
        return self.content if self.file is None else (folder / self.file).read_bytes()


class Upload(_Stored):
    """A request's body. It is stored as a job's `request.json`, so a change to it needs a migration."""

    format_version: int = 1
    encoding: Literal["multipart", "json", "urlencoded"]
    parts: tuple[Part, ...]
    """Every part but the model's files. If the body is not multipart, one part holds all of it."""
    model_files: dict[str, str] = {}
    """The SHA-256 of each file in `MODEL_FOLDER`."""
    model_name: str = ""
