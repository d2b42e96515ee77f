"""The devices as format 1 of `problem.json` stores them: as in a devices file, with presets and files expanded.

A new field of a device needs no entry here. A bundle whose devices set it is written in format 2.
"""

from typing import Any, Literal

from partita.basics.stored_schemas import StoredSchema
from partita.runtime.stored_runtime import StoredRuntime

_Dtype = Literal[
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", "string",
    "int2", "int4", "int8", "int16", "int32", "int64", "uint2", "uint4", "uint8", "uint16", "uint32", "uint64",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn",
]  # fmt: skip


class StoredLink(StoredSchema):
    gb_per_s: float
    latency_ms: float = 0.0


class StoredOpRule(StoredSchema):
    op: str
    dtypes: list[_Dtype] | None = None
    max_rank: int | None = None
    attributes: dict[str, list[Any]] = {}
    constant_inputs: list[int] = []
    input_dtypes: dict[int, list[_Dtype]] = {}
    input_ranks: dict[int, list[int]] = {}
    input_sizes: dict[int, dict[int, list[int]]] = {}
    output_dtypes: list[_Dtype] | None = None
    max_dim: int | None = None
    max_fixed_dim: int | None = None
    min_dim: int | None = None
    static_shapes: bool = False
    axes: list[int] | None = None
    input_counts: list[int] | None = None
    output_counts: list[int] | None = None
    quantized: bool | None = None
    min_opset: int | None = None
    max_opset: int | None = None


class StoredAnswers(StoredSchema):
    provider: str
    version: str
    options: dict[str, str] = {}
    model_sha256: str
    accepted: list[str] = []
    refused: dict[str, str] = {}
    refused_nodes: dict[str, dict[str, str]] = {}
    pieces: list[str] = []


class StoredDevice(StoredSchema):
    name: str
    count: int = 1
    kind: str | None = None
    ops: Literal["*"] | list[str | StoredOpRule] = []
    nodes: list[str] = []
    ask_provider: bool = False
    ask_timeout_s: float = 600.0
    answers: StoredAnswers | None = None
    except_ops: list[str] = []
    require: list[StoredOpRule] = []
    static_shapes_only: bool = False
    opset: int | None = None
    max_ir_version: int | None = None
    last_resort: bool = False
    gflops: float | None = None
    tops: float | None = None
    memory_gb_per_s: float | None = None
    launch_ms: float | None = None
    link: StoredLink | None = None
    core_share: float | None = None
    max_weight_bytes: int | None = None
    max_memory_bytes: int | None = None
    min_subgraph_size: int | None = None
    max_subgraphs: int | None = None
    runtime: StoredRuntime = StoredRuntime()
    resources: dict[str, float] = {}
    caveats: list[str] = []


class StoredDeviceList(StoredSchema):
    devices: list[StoredDevice]
