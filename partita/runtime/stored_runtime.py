"""A device's runtime as bundles and cost tables store it. Released versions refuse any other key."""

from typing import Literal

from partita.basics.stored_schemas import StoredSchema


class StoredRuntime(StoredSchema):
    """How onnxruntime runs a device's pieces. The fields are those of `runtime` in a devices file."""

    provider: str = "cpu"
    threads: int | None = None
    fuser: Literal["none", "basic", "extended", "all", "default"] = "default"
    options: dict[str, str] = {}
    instance_options: list[dict[str, str]] = []
    strict: bool | None = None
