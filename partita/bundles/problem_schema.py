"""The schema of `problem.json`. These keys and defaults are stored in users' bundles, so none may ever change."""

from typing import Any, Literal

from pydantic import BaseModel, Field, RootModel

from partita.basics.stored_schemas import StoredSchema
from partita.devices.stored_devices import StoredDeviceList, StoredLink

_Number = int | float


class StoredTensor(BaseModel):
    name: str
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None
    assumed_shape: tuple[int, ...] | None = None
    bytes: int = 0
    constant: bool = False
    kind: Literal["tensor", "sequence", "optional", "map"] = "tensor"
    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None
    quantized_axis: int | None = None
    largest_bytes: int = 0
    value: float | None = None


class StoredNode(BaseModel):
    """`operands` and `results` are positions in the file's `tensors`. A member is a name and an operator."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: tuple[str, ...] = ()
    weight_bytes: int = 0
    operands: tuple[int | None, ...] = ()
    results: tuple[int | None, ...] = ()
    data_operands: tuple[int, ...] = ()
    attributes: dict[str, _Number | str | tuple[_Number | str, ...]] = Field(default_factory=dict)
    body: tuple["StoredNode", ...] = ()
    flops: _Number = 0.0
    accessed_bytes: int = 0
    cost_ms: dict[str, float] | None = None
    group: str | None = None
    members: tuple[tuple[str, str], ...] = ()
    origins: tuple[str, ...] = ()
    obstacles: dict[str, str] = Field(default_factory=dict)
    opset: int | None = None
    signature: str = ""


class StoredGraph(BaseModel):
    """A planning graph as it is stored. Its `tensors` are positions in the file's `tensors`."""

    nodes: tuple[StoredNode, ...]
    tensors: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    input_tree: Any
    output_tree: Any
    runnable: bool = False
    frozen_inputs: tuple[str, ...] = ()
    fixed_values: dict[str, Any] = {}
    assumed_dimensions: dict[str, int] = {}
    stated_dimensions: tuple[str, ...] = ()
    size_limits: dict[str, int] = {}
    removed_nodes: dict[str, str] = {}
    metadata: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    weight_nodes: tuple[StoredNode, ...] = ()


class StoredCosts(BaseModel):
    node_ms: tuple[float, ...]
    launch_ms: float
    link: StoredLink | None
    priced_by: dict[str, int]
    assumed: dict[str, float]
    warnings: tuple[str, ...] = ()
    measured: tuple[int, ...] = ()
    simulated: bool = False
    core_share: float = 0.0
    wake_ms: float = 0.0


class StoredOptions(StoredSchema):
    """The planning options of format 1, as in a JSON request. A new option needs no entry here."""

    partitioner: str = "greedy-first-support"
    objective: Literal["latency", "throughput"] = "latency"
    effort: float = 1.0
    deadline_s: float | None = None
    pin: list[str] = []
    partition_config: str = ""
    min_subgraph_size: int = 1
    state: list[str] = []
    partitioner_option: list[str] = []
    rewrite: bool = False
    approximate: bool = False


class _StoredProblem(BaseModel):
    """`costs` has an entry for each device. Each tensor stands once, and a field at its default is left out."""

    costs: list[StoredCosts]
    graph: StoredGraph
    tensors: list[StoredTensor]


class StoredProblem1(_StoredProblem):
    """Format 1, which has only the device fields and the options that are listed here."""

    format_version: Literal[1]
    devices: StoredDeviceList
    options: StoredOptions


class StoredProblem2(_StoredProblem):
    """Format 2, whose devices and options may hold whatever those of a JSON request can."""

    format_version: Literal[2]
    devices: dict[str, Any]
    options: dict[str, Any]


class StoredProblem(RootModel[StoredProblem1 | StoredProblem2]):
    """All that planning knew about a model and its devices."""

    root: StoredProblem1 | StoredProblem2 = Field(discriminator="format_version")
