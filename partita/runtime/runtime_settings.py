"""The `runtime` of a device. It imports no onnxruntime, so that planning can read it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from partita.basics.field_types import Name, NotBoolean, Spec

Fuser = Literal["none", "basic", "extended", "all", "default"]
# What IO binding calls the memory of each provider that has its own, and takes values that are in it.
_MEMORY = {"webgpu": "webgpu", "cuda": "cuda", "tensorrt": "cuda", "nvtensorrtrtx": "cuda"}


def _as_text(value: Any) -> Any:
    """Providers take only text, and YAML reads 57 and true as a number and a boolean."""
    return str(int(value) if isinstance(value, bool) else value) if isinstance(value, int | float) else value


OptionValue = Annotated[
    str, Field(max_length=4096), BeforeValidator(_as_text, json_schema_input_type=str | float | bool)
]


class Runtime(Spec):
    """How onnxruntime runs a device's pieces."""

    provider: Name = "cpu"
    """The execution provider: one that onnxruntime was built with, or an installed plug-in."""
    threads: Annotated[int, Field(ge=1, le=1024), NotBoolean] | None = None
    """The threads that each instance may use."""
    fuser: Fuser = "default"
    """onnxruntime's optimization level."""
    options: dict[Name, OptionValue] = Field({})
    """The provider's own options. One that isn't known to be harmless must come from --provider-option instead."""
    instance_options: list[dict[Name, OptionValue]] = Field([])
    """More options for each instance in turn, such as its device_id."""
    strict: bool | None = None
    """Whether a node that the provider declines is an error. The default is true under ask_provider, else false."""

    def __hash__(self) -> int:
        return hash((self.provider, self.threads, self.fuser))

    @property
    def is_cpu(self) -> bool:
        return short_name(self.provider) == "cpu"

    def of_instance(self, index: int) -> Self:
        """The settings of one instance, with its own options merged in."""
        if not self.instance_options:
            return self
        options = self.options | self.instance_options[index]
        return self.model_copy(update={"options": options, "instance_options": []})

    def runs_like(self, other: "Runtime") -> bool:
        """Whether times taken under one hold under the other."""
        return self.model_copy(update={"strict": other.strict}) == other


class TrustedRuntime(Runtime):
    """A runtime with options from whoever started this process. No file or request is ever parsed into one."""

    trusted_options: dict[str, str]


AS_WRITTEN = Runtime(threads=1, fuser="none")
"""The settings for running a few nodes: each runs its own kernel, and no thread is started."""


def short_name(provider: str) -> str:
    """A provider's short name: `cuda` for `CUDAExecutionProvider`. Underscores go, since a package's name has them."""
    return provider.strip().lower().replace("_", "").removesuffix("executionprovider")


def device_memory(provider: str) -> str | None:
    """IO binding's name for the provider's own memory, or None if its inputs and outputs are in the host's."""
    return _MEMORY.get(short_name(provider))
