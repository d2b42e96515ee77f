"""The devices file, as data."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from modelgraph.model import Target

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(value: Any) -> Any:
    """Bytes from "8MiB" or "1.5 GB". Anything but text is left for pydantic to judge."""
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError("should be a size such as 8MiB, 1.5GB or 4096.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index((prefix or " ").lower())))


Size = Annotated[int, Field(ge=0), BeforeValidator(parse_size, json_schema_input_type=int | str)]
Fuser = Literal["none", "basic", "extended", "all", "default"]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class OpRule(Spec):
    """An operator that is supported only in some forms."""

    op: str
    dtypes: list[str] | None = None
    max_rank: int | None = Field(None, ge=0)
    attributes: dict[str, list[Any]] = {}
    constant_inputs: list[int] = []


class Link(Spec):
    """The connection between a device and host memory."""

    gb_per_s: float = Field(gt=0)
    latency_ms: float = Field(0, ge=0)


class Runtime(Spec):
    """How onnxruntime runs a device's pieces."""

    provider: str = "cpu"
    threads: int | None = Field(None, ge=1)
    fuser: Fuser = "default"


class Device(Spec):
    name: str
    count: int = Field(1, ge=1)
    preset: str | None = None
    ops: Literal["*"] | list[str | OpRule] = []
    ops_file: str | None = None
    nodes: list[str] = []
    except_ops: list[str] = []
    static_shapes_only: bool = False
    opset: int | None = Field(None, ge=1)
    max_ir_version: int | None = Field(None, ge=3)
    last_resort: bool = False
    gflops: float | None = Field(None, gt=0)
    memory_gb_per_s: float | None = Field(None, gt=0)
    launch_ms: float | None = Field(None, ge=0)
    link: Link | None = None
    max_weight_bytes: Size | None = None
    max_memory_bytes: Size | None = None
    min_subgraph_size: int | None = Field(None, ge=1)
    max_subgraphs: int | None = Field(None, ge=0)
    runtime: Runtime = Runtime()
    resources: dict[str, float] = {}

    @property
    def instance_names(self) -> list[str]:
        return [self.name] if self.count == 1 else [f"{self.name}:{index}" for index in range(self.count)]

    @property
    def target(self) -> Target:
        return Target(self.opset, self.max_ir_version, self.static_shapes_only)


class DeviceList(Spec):
    """The devices in priority order. The last is the fallback."""

    devices: list[Device] = Field(min_length=1)
