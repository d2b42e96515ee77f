"""The plan: `plan.json` in a bundle, and the body of the HTTP reply."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from partita.basics.records import Record
from partita.devices.findings import AccuracyBasis
from partita.modelgraph.fixed_cache import FixedCache
from partita.planning.flow_graph import tensor_flow
from partita.planning.objective import Objective
from partita.runtime.runtime_settings import Runtime
from partita.runtime.stored_runtime import StoredRuntime

if TYPE_CHECKING:
    from networkx import DiGraph

FORMAT_VERSION = 1
PRICING_VERSION = 2
"""Raise it with each change that gives the same placement another predicted time."""
EXACT_DB = 300.0
"""The SQNR that a plan records for an output without any error, since JSON has no infinity."""

Basis = Literal["assumed", "stated", "measured"]
"""The weakest first."""
MoveReason = Literal["group", "out-of-memory", "below-minimum-size", "too-many-subgraphs"]


class PlannedSubgraph(Record):
    device: str
    """The instance that runs it."""
    file: str | None
    nodes: list[str]
    """In an order that runs."""
    ops: list[str] = []
    """Each node's operator."""
    contexts: list[str] = []
    """On the fallback: a short hash of each node's neighbourhood, by which a baseline knows it under another name."""
    weight_nodes: list[str] = []
    """Those of `nodes` that only compute weights. They are copies, which other subgraphs may have too."""
    input_names: list[str]
    input_indexes: list[int]
    """-i-1 is model input i. From 0 up: a tensor passed between subgraphs."""
    output_names: list[str]
    output_indexes: list[int]
    """-i-1 is model output i. From 0 up: a tensor passed between subgraphs."""
    data_files: list[str] = []
    """The external data that its file reads."""
    session_config: dict[str, str] | None = None
    """The entries that an onnxruntime session needs to run its file right. Null if the plan doesn't record them."""
    start_ms: float = 0.0
    end_ms: float = 0.0


class PlannedTensor(Record):
    role: Literal["input", "output", "internal"]
    index: int
    name: str
    kind: Literal["tensor", "sequence", "optional", "map"] = "tensor"
    dtype: str | None = None
    shape: list[int | str | None] | None = None
    """Null where the rank is unknown. A dimension is a size, a name, or null."""
    bytes: int = 0
    """Under the assumed dimensions, where the shape is not numeric."""
    scale: float | list[float] | None = None
    zero_point: int | list[int] | None = None
    quantized_axis: int | None = None
    writer: int | None = None
    """The subgraph that writes this index. Null for a model input."""
    readers: list[int] = []


class PlannedPart(Record):
    """Where the plan's part was cut out of its model."""

    start: list[str]
    end: list[str]
    model_inputs: list[PlannedTensor]
    """The whole model's inputs, from which the start tensors can be computed."""
    unneeded_inputs: list[str] = []
    """Those that neither the part nor the nodes before it read."""
    fixed_values: dict[str, Any] = {}
    """The values of those that were fixed."""


class PlannedState(Record):
    """An input that a sequence carries from one step to the next."""

    output: str | None
    """The output that is its next value. Null if it stays as it is first given, or is in the plan's `cache`."""
    input: str
    device: str | None
    """The instance that keeps it. Null if it passes through the host's memory at each step."""
    reason: str | None = None
    """Why no instance keeps it."""
    growing_axes: list[int] = []
    """It starts with size 0 along these."""
    unsized_axes: list[int] = []
    """The graph ties these to no size of a feed, as for a sliding window. Only a shared name can size them."""


class CompiledFor(Record):
    """What `partita compile` made an instance's pieces with. They load only with the same."""

    provider: str
    version: str
    """The provider's."""
    sdk: str | None = None
    """The version of the vendor's SDK, where the provider states it."""
    chip: dict[str, str] = {}
    """The provider's options that choose a chip. Without any, it is that of the machine which compiled them."""
    shares_weights: bool = False
    """Whether the variants of a piece are in one binary, which QNN's simulator can't load."""

    def __str__(self) -> str:
        chip = ", ".join(f"{key}={value}" for key, value in self.chip.items()) or "the default chip"
        return f"{chip} with {self.provider} {self.version}" + (f" (SDK {self.sdk})" if self.sdk else "")


class PlannedInstance(Record):
    name: str
    device: str
    fallback: bool = False
    runtime: Annotated[Runtime, StoredRuntime.serializer()] = Runtime()
    provider_options: dict[str, str] | None = None
    """What an app gives the provider: the harmless options of `runtime`, and those that Partita fills in. Null if the
    plan doesn't record them."""
    compiled: CompiledFor | None = None
    computes_in: list[str] = []
    """What its device narrows floats and integers to."""
    resources: dict[str, float] = {}
    """Ray's custom resources, which its actor needs."""
    nodes: int = 0
    subgraphs: int = 0
    flops: float = 0.0
    """Its nodes' arithmetic operations in one request, under the assumed dimensions."""
    busy_ms: float = 0.0
    moved_tensors: int = 0
    """Tensors that it takes from or hands to other instances or the caller, in one request."""
    moved_bytes: int = 0
    weight_bytes: int = 0
    """Each weight once. `max_weight_bytes` limits it."""
    peak_bytes: int = 0
    """Weights once a subgraph, and live tensors for `in_flight` requests. `max_memory_bytes` limits it."""
    state_bytes: int = 0
    """The old and new state of one sequence. `peak_bytes` has it for each request in flight. State that the host keeps
    counts on the fallback, unless that has a link."""
    max_weight_bytes: int | None = None
    max_memory_bytes: int | None = None


class Predicted(Record):
    latency_ms: float
    period_ms: float
    lower_bound_ms: float
    """No valid plan's objective is below it."""
    fallback_alone_ms: float | None = None
    """The objective with the model, before any rewrite, on one fallback instance. Null where that can't run it."""
    pricing_version: int = 0
    """Times can be compared only between plans with the same one. It is 0 in a plan that doesn't record it."""
    basis: Basis | None = None
    """The weakest source of any of the plan's times: cost tables (measured), the devices file or `cost_ms` (stated), or
    Partita's own defaults (assumed). It is null if the plan doesn't record it, and assumed no speeds."""


class Assumptions(Record):
    dimensions: dict[str, int] = {}
    stated: list[str] = []
    """Those of `dimensions` that `assume` or `up_to` gave. Partita chose the others."""
    speeds: dict[str, dict[str, float]] = {}
    """By device."""


class Move(Record):
    """Nodes that a constraint kept off the instance that the strategy chose."""

    nodes: list[str]
    instance: str
    reason: MoveReason


class Rewrite(Record):
    rule: str
    nodes: list[str]
    """The user's nodes that were replaced."""
    ops: list[str]
    new_nodes: list[str]
    max_error: float | None = None
    """For an approximation: its largest absolute error."""


class SkippedRewrite(Record):
    node: str
    reason: str


class PlanFigures(Record):
    """The figures by which a plan is set against others for the same model and devices."""

    ms: float
    """Its latency, or its period if the objective is throughput."""
    subgraphs: int
    fallback_nodes: int
    offloaded: float
    """The share of its arithmetic that is not on the fallback, or of its nodes if they have no arithmetic."""

    @classmethod
    def of(cls, plan: "Plan") -> Self:
        by_flops = any(each.flops for each in plan.instances)
        work = [(each.flops if by_flops else each.nodes, each.fallback) for each in plan.instances]
        total = sum(amount for amount, _ in work)
        return cls(
            ms=plan.objective.ms(plan.predicted),
            subgraphs=len(plan.subgraphs),
            fallback_nodes=sum(each.nodes for each in plan.instances if each.fallback),
            offloaded=sum(amount for amount, is_fallback in work if not is_fallback) / total if total else 0.0,
        )

    def beats(self, other: Self) -> bool:
        """Whether it is better in its time, its subgraphs or its offloading."""
        return self.ms < other.ms or self.subgraphs < other.subgraphs or self.offloaded > other.offloaded


class Accuracy(Record):
    """How near the outputs come to those of the whole model on the CPU, and what that cost."""

    basis: AccuracyBasis
    """Whether the pieces ran on the devices that narrow, or on an emulation of any of them."""
    samples: int
    """How many samples were given. It is 0 if the inputs were made up."""
    min_sqnr_db: float
    """What each output had to reach."""
    sqnr_db: dict[str, float]
    """The worst for each output, over all samples, steps and variants. An output without any error has 300."""
    kept_off: dict[str, int] = {}
    """By device: how many nodes it would take but for accuracy."""
    unconstrained: PlanFigures | None = None
    """The plan without regard to accuracy. Null if that is no better."""
    with_rewrite: PlanFigures | None = None
    """An unchecked estimate of the plan once `rewrite` has rescaled it. Null if that is on, or would gain nothing."""

    @property
    def worst_db(self) -> float | None:
        return min(self.sqnr_db.values(), default=None)


class PlannedVariant(Record):
    """The pieces for one set of sizes. Its other fields stand in for the plan's of the same name."""

    name: str
    dims: dict[str, int]
    file_prefix: str = ""
    """What the names of its pieces and its `problem.json` start with."""
    up_to: dict[str, int] = {}
    part: PlannedPart | None = None
    subgraphs: list[PlannedSubgraph]
    tensors: list[PlannedTensor] = []
    instances: list[PlannedInstance] = []
    predicted: Predicted
    assumptions: Assumptions = Assumptions()
    priced_by: dict[str, dict[str, int]] = {}
    moves: list[Move] = []
    rewrites: list[Rewrite] = []
    skipped_rewrites: list[SkippedRewrite] = []
    unknown_ranks: list[str] = []
    accuracy: Accuracy | None = None

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(f'{name}={size}' for name, size in self.dims.items())})"


class Plan(Record):
    format_version: int = FORMAT_VERSION
    id: str = ""
    partitioner: str
    objective: Objective
    inputs: list[str]
    outputs: list[str]
    input_tree: Any = None
    output_tree: Any = None
    frozen_inputs: list[str] = []
    """ONNX inputs that have an initializer. They are weights, and can't be fed."""
    fixed_values: dict[str, Any] = {}
    """Inputs whose value the pieces have built in."""
    up_to: dict[str, int] = {}
    """The largest size of open dimensions, by name or as "input[axis]". Memory is counted at these sizes."""
    part: PlannedPart | None = None
    """Null for a whole model. Otherwise `inputs` and `outputs` are those of the part."""
    state: list[PlannedState] = []
    cache: FixedCache | None = None
    """How to feed a decoder whose cache was fixed."""
    subgraphs: list[PlannedSubgraph]
    tensors: list[PlannedTensor] = []
    instances: list[PlannedInstance] = []
    data_files: list[str] = []
    sha256: dict[str, str] = {}
    """By file name."""
    predicted: Predicted
    in_flight: int = 1
    """How many requests at once reach the period."""
    assumptions: Assumptions = Assumptions()
    priced_by: dict[str, dict[str, int]] = {}
    """By device: how many nodes each source of costs priced."""
    moves: list[Move] = []
    rewrites: list[Rewrite] = []
    skipped_rewrites: list[SkippedRewrite] = []
    unknown_ranks: list[str] = []
    """Tensors at a cut whose rank can't be known. `onnx.checker` refuses the pieces that declare them."""
    accuracy: Accuracy | None = None
    """Null if no device narrows, or if `min_sqnr_db` is none."""
    metadata: dict[str, str] = {}
    warnings: list[str] = []
    variants: list[PlannedVariant] = []
    """Every variant, if the plan has any. The other fields then describe the first."""

    def by_variant(self) -> dict[str, "Plan"]:
        """Each variant as a plan of its own, by name. A plan without variants stands under the name ""."""
        plans = {}
        for variant in self.variants:
            own = {name: getattr(variant, name) for name in _VARYING}
            data_files = sorted({name for subgraph in variant.subgraphs for name in subgraph.data_files})
            plans[variant.name] = self.model_copy(update={**own, "data_files": data_files, "variants": [variant]})
        return plans or {"": self}

    @property
    def variant(self) -> PlannedVariant:
        """The variant that the plan's own fields describe: the first, or one without a name, dims or file prefix."""
        if self.variants:
            return self.variants[0]
        return PlannedVariant.model_construct(name="", dims={}, **{name: getattr(self, name) for name in _VARYING})

    @property
    def all_subgraphs(self) -> list[PlannedSubgraph]:
        """The subgraphs of each variant in turn. The executor and `compile` number them so."""
        return [subgraph for each in self.variants or [self.variant] for subgraph in each.subgraphs]

    @property
    def has_assumed_times(self) -> bool:
        return self.predicted.basis == "assumed"

    def to_json(self) -> bytes:
        """The bytes of `plan.json`."""
        return self.model_dump_json(indent=1).encode() + b"\n"

    def to_networkx(self) -> "DiGraph[int]":
        """Keyed by position in `subgraphs`, with their fields. An edge has its `tensors` and their `bytes`."""
        return tensor_flow(
            {position: dict(subgraph) for position, subgraph in enumerate(self.subgraphs)},
            (
                (each.writer, reader, each.name, each.bytes)
                for each in self.tensors
                if each.writer is not None
                for reader in each.readers
            ),
        )


_VARYING = [name for name in PlannedVariant.model_fields if name in Plan.model_fields]


def joined_variants(plans: Sequence[Plan]) -> Plan:
    """The reverse of `Plan.by_variant`, with what has changed in each since."""
    variants = [
        variant.model_copy(update={name: getattr(plan, name) for name in _VARYING})
        for plan in plans
        for variant in plan.variants
    ]
    data_files = sorted({name for plan in plans for name in plan.data_files})
    sha256 = dict(sorted({name: digest for plan in plans for name, digest in plan.sha256.items()}.items()))
    joined = {"variants": variants, "data_files": data_files, "sha256": sha256, "warnings": list(_warnings(plans))}
    return plans[0].model_copy(update=joined)


def _warnings(plans: Sequence[Plan]) -> Iterator[str]:
    """First the warnings that every variant has, then the others, each with its variant's name."""
    counts = Counter(warning for plan in plans for warning in set(plan.warnings))
    yield from (each for each in plans[0].warnings if counts[each] == len(plans))
    for plan in plans:
        yield from (f"Variant {plan.variant.name}: {each}" for each in plan.warnings if counts[each] < len(plans))
