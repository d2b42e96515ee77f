"""The protocol's JSON objects, and what the server and a worker tell each other about an inference."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr

from partita.bundles.bundle import read_plan
from partita.planning.plan import Plan, PlannedTensor

DTYPE_BY_DATATYPE = {
    "BOOL": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "string",
}
DATATYPE_BY_DTYPE = {dtype: datatype for datatype, dtype in DTYPE_BY_DATATYPE.items()}
VERSION = "1"

_Size = Annotated[StrictInt, Field(ge=0, le=2**40)]


class TensorParameters(BaseModel):
    model_config = ConfigDict(extra="allow")

    binary_data_size: _Size | None = None
    binary_data: StrictBool | None = None


class InferTensor(BaseModel):
    name: str
    shape: list[_Size] = Field(max_length=32)
    datatype: str = Field(json_schema_extra={"enum": list(DTYPE_BY_DATATYPE)})
    parameters: TensorParameters | None = None
    data: list[Any] | None = None


class WantedOutput(BaseModel):
    name: str
    parameters: TensorParameters | None = None


class SequenceParameters(BaseModel):
    """The parameters of Triton's sequence extension. An id of 0 or "" means that there is no sequence."""

    sequence_id: Annotated[StrictInt, Field(ge=0, lt=2**64)] | Annotated[StrictStr, Field(max_length=256)] = 0
    sequence_start: StrictBool = False
    sequence_end: StrictBool = False


class InferRequest(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[InferTensor]
    outputs: list[WantedOutput] | None = None


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str] | None = Field(None, description="`warning` names the nodes that a provider declined.")
    outputs: list[InferTensor]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = [VERSION]
    platform: str = "partita"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


@dataclass(frozen=True, slots=True)
class SequenceLimits:
    """The most sequences that a worker keeps open, the memory for their state, and how long one may be idle."""

    count: int
    state_bytes: int
    idle_s: float


@dataclass(frozen=True, slots=True)
class InferenceTask:
    """An inference request as the server passes it to a worker: still unparsed, and with the limits that apply."""

    bundle: Path
    bundle_bytes: int
    body: bytes | Path
    json_bytes: int | None
    """How much of the decompressed body is JSON, if tensors follow it."""
    coding: str
    """The body's content coding."""
    json_reply_coding: str
    binary_reply_coding: str
    spill: Path
    """A folder in which the worker can write a large reply."""
    max_bytes: int
    max_plans: int
    max_plan_bytes: int
    provider_option: tuple[str, ...]
    sequence_limits: SequenceLimits
    received: float
    """When the server received the request, by `time.monotonic`, which all processes share."""


@dataclass(frozen=True, slots=True)
class InferenceReply:
    """The encoded reply that a worker hands back, in memory or in a file."""

    body: bytes | Path
    json_bytes: int | None
    coding: str


def model_metadata(bundle: Path) -> ModelMetadata:
    # It loads onnxruntime, which only a worker may.
    from partita.feeds.original_form import original_form

    plan = original_form(read_plan(bundle))
    renewed = {each.input: each.output for each in plan.state if each.output}
    inputs = [name for name in plan.inputs if name not in plan.fixed_values and name not in renewed]
    outputs = [name for name in plan.outputs if name not in renewed.values()]
    return ModelMetadata(
        name=plan.id, inputs=_tensors(plan, "input", inputs), outputs=_tensors(plan, "output", outputs)
    )


def _tensors(plan: Plan, role: str, names: list[str]) -> list[TensorMetadata]:
    tables = [{t.name: t for t in each.tensors if t.role == role} for each in plan.by_variant().values()]
    return [_tensor_metadata(*(known[name] for known in tables)) for name in dict.fromkeys(names)]


def _tensor_metadata(tensor: PlannedTensor, *in_other_variants: PlannedTensor) -> TensorMetadata:
    datatype = DATATYPE_BY_DTYPE.get(tensor.dtype or "") if tensor.kind in ("tensor", "optional") else None
    # The protocol has no way to write an unknown rank.
    shape = [-1] if tensor.shape is None else [size if isinstance(size, int) else -1 for size in tensor.shape]
    for other in in_other_variants:
        shape = [size if (other.shape or [])[axis : axis + 1] == [size] else -1 for axis, size in enumerate(shape)]
    return TensorMetadata(name=tensor.name, datatype=datatype or "INVALID", shape=shape)
