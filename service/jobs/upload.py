"""A request's body as it arrived: small parts in memory, all else in a folder. A job stores it as it is."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

MODEL_FOLDER = "model"
MAX_PARTS = 20_000


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Part(_Stored):
    name: str
    size: int
    is_file: bool = False
    """Whether it came with a file's name."""
    content: bytes = b""
    file: str | None = None
    """In the upload's folder, in place of `content`."""

    def read(self, folder: Path) -> bytes:
        return self.content if self.file is None else (folder / self.file).read_bytes()


class Upload(_Stored):
    format_version: int = 1
    encoding: Literal["multipart", "json", "urlencoded"]
    parts: tuple[Part, ...]
    """All but the model's files. Unless it is multipart, one part holds the whole body."""
    model_files: dict[str, str] = {}
    """The SHA-256 of each file in `MODEL_FOLDER`."""
    model_name: str = ""
