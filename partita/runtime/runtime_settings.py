"""The `runtime` of a device. It imports no onnxruntime, so that planning can read it."""

from typing import Annotated, Literal

from pydantic import Field

from partita.basics.field_types import Name, NotBoolean, Spec

Fuser = Literal["none", "basic", "extended", "all", "default"]


class Runtime(Spec):
    """How onnxruntime runs a device's pieces."""

    provider: Name = "cpu"
    """The execution provider."""
    threads: Annotated[int, Field(ge=1, le=1024), NotBoolean] | None = None
    """The threads that each instance may use."""
    fuser: Fuser = "default"
    """onnxruntime's optimization level."""
