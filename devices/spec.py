"""The devices file, as data. The fields' docstrings are the published schema's descriptions."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, TypeAdapter, field_validator, model_validator

from partita.basics.errors import did_you_mean, quoted
from partita.basics.field_types import (
    Count,
    Milliseconds,
    Name,
    NodeName,
    NotBoolean,
    Operator,
    Positive,
    Size,
    Spec,
    Speed,
)
from partita.devices.answers import Answers
from partita.devices.findings import Findings
from partita.devices.number_types import ComputesIn, narrowed_types
from partita.devices.rules import OpRule, operator_of
from partita.modelgraph.model import Target
from partita.runtime.runtime_settings import Runtime, short_name

Share = Annotated[float, Field(ge=0, le=1), NotBoolean]
MAX_INSTANCES = 1024
MAX_CAVEATS = 16
PRESET_FOLDER = Path(__file__).with_name("preset_files")
_SECOND_NAMES = ("nnapi-strict", "coreml-mlprogram-strict", "coreml-neuralnetwork-strict")
"""Each means the preset without "-strict"."""
PRESET_NAMES = tuple(sorted([*(path.stem for path in PRESET_FOLDER.glob("*.yaml")), *_SECOND_NAMES]))

_OPERATOR = TypeAdapter[str](Operator)


def _op_entry(value: Any) -> str | OpRule:
    return OpRule.model_validate(value) if isinstance(value, dict | OpRule) else _OPERATOR.validate_python(value)


_OP_ENTRIES = TypeAdapter(list[Annotated[Any, PlainValidator(_op_entry)]])


NUMERIC_FIELDS: dict[str, Literal["lower", "higher"] | None] = {
    **dict.fromkeys(("count", "gflops", "tops", "memory_gb_per_s", "link.gb_per_s"), "lower"),
    **dict.fromkeys(("max_weight_bytes", "max_memory_bytes", "max_subgraphs"), "lower"),
    **dict.fromkeys(("launch_ms", "link.latency_ms", "min_subgraph_size", "core_share"), "higher"),
    **dict.fromkeys(("opset", "max_ir_version", "runtime.threads", "ask_timeout_s")),
}
"""The fields that a sweep can vary, each with the values that mean less hardware, if any do."""
_HARDWARE_FIELDS = (
    *("preset", "ops", "ops_file", "nodes", "ask_provider", "answers", "findings", "except_ops", "require"),
    *("static_shapes_only", "opset", "max_ir_version", "computes_in"),
    *("gflops", "tops", "memory_gb_per_s"),
)
"""What tells two kinds of hardware apart: what they support, and their speeds. No limit, overhead or setting does."""
_PLACEMENT_FIELDS = ("last_resort", "launch_ms", "link", "core_share", "min_subgraph_size", "max_subgraphs", "runtime")
"""What else can make one of two such devices the better place for a node, apart from its room."""


class Link(Spec):
    """The connection between a device and host memory."""

    gb_per_s: Speed
    """Its speed, in 10^9 bytes a second."""
    latency_ms: Milliseconds = 0.0
    """The time that each tensor takes besides."""

    def transfer_ms(self, size: float, tensors: int = 1) -> float:
        """The time that some tensors, of `size` bytes in all, take to cross it."""
        return tensors * self.latency_ms + size * (1e-6 / self.gb_per_s)


class Device(Spec):
    """What a device supports, what it costs and what limits it."""

    name: Name
    """What plans, pins and gates call it."""
    count: Annotated[int, Field(ge=1, le=MAX_INSTANCES), NotBoolean] = 1
    """How many identical instances there are: NAME:0, NAME:1 and so on. A single one is called NAME."""
    kind: Name | None = None
    """What cost tables call it. The default is its name."""
    preset: str | None = Field(None, json_schema_extra={"enum": [*PRESET_NAMES, None]})
    """A list of operators to start from, which the other fields extend."""
    ops: Literal["*"] | list[str | OpRule] = Field([])
    """The operators that it supports, or "*" for all. One of an operator's entries must match."""
    ops_file: str | None = None
    """A file of more operators, relative to this one: one a line, or a table in Markdown or CSV. Command line only."""
    ops_from_file: list[Operator] = Field([])
    """The names under ops that came from the ops_file, where an unknown one gets only a warning. Partita writes it."""
    nodes: list[NodeName] = Field([])
    """Nodes that it supports by name, whatever their operator."""
    ask_provider: bool = False
    """Whether it supports what its runtime's provider takes of the model, in place of ops."""
    ask_timeout_s: Annotated[float, Field(gt=0, le=86400), NotBoolean] = 600.0
    """How long the provider may take to load the model, or a piece, when it is asked."""
    answers: Answers | None = None
    """What the provider said, in place of ops. `partita probe` writes it."""
    findings: Findings | None = None
    """The nodes that it would get wrong, and so does not run. `partita probe` writes it."""
    except_ops: list[Operator] = Field([])
    """Operators to take out of ops, ops_file and the preset."""
    require: list[OpRule] = Field([])
    """Conditions on top of whatever grants support. A node must meet every rule for its operator, and for "*"."""
    static_shapes_only: bool = False
    """Whether it needs every size of a node's inputs and outputs to be fixed. A preset may make true the default."""
    opset: Positive | None = None
    """The ONNX opset that its pieces are converted to."""
    max_ir_version: Annotated[int, Field(ge=3, le=2**31), NotBoolean] | None = None
    """The newest ONNX IR version that its pieces may have."""
    computes_in: ComputesIn | None = None
    """What it narrows floats and integers to, or [] if nothing. The default is its provider's, or else its preset's."""
    last_resort: bool = False
    """Whether it takes only the nodes that no other device supports."""
    gflops: Speed | None = None
    """Its arithmetic speed, in 10^9 operations a second."""
    tops: Speed | None = None
    """Its speed on 8-bit integers, in 10^12 operations a second. Without it, gflops prices quantized nodes too."""
    memory_gb_per_s: Speed | None = None
    """Its memory's speed, in 10^9 bytes a second."""
    launch_ms: Milliseconds | None = None
    """The time to start a subgraph. The default is a cost table's, or else 0."""
    link: Link | None = None
    """Its connection to host memory. Without one, it shares host memory."""
    core_share: Share | None = None
    """The share of the host's cores that a running instance takes. The default is a cost table's, or else 0."""
    max_weight_bytes: Size | None = None
    """The most weights that an instance holds: bytes, or a size such as 8MiB."""
    max_memory_bytes: Size | None = None
    """The most that an instance holds in weights and live tensors together."""
    min_subgraph_size: Positive | None = None
    """The fewest nodes that a subgraph on it may have."""
    max_subgraphs: Count | None = None
    """The most subgraphs that an instance may have."""
    runtime: Runtime = Runtime()
    """How onnxruntime runs its pieces."""
    resources: dict[Name, Annotated[float, Field(ge=0), NotBoolean]] = Field({})
    """The Ray resources that each instance needs."""
    caveats: list[Annotated[str, Field(max_length=2000)]] = Field([], max_length=MAX_CAVEATS)
    """Warnings for every plan with this device. Partita adds what it ignored in the ops_file."""

    @field_validator("ops", mode="before")
    @classmethod
    def _read_ops(cls, value: Any) -> Any:
        # Each entry is judged as the one thing that it looks like, so a fault is told once.
        if isinstance(value, str) and value.strip() == "*":
            return "*"
        if not isinstance(value, list | tuple):
            raise ValueError('should be a list of operators, such as [Conv, Relu], or "*" in plain quotes for all.')
        entries = _OP_ENTRIES.validate_python(value)
        if any(isinstance(entry, OpRule) and entry.op == "*" for entry in entries):
            raise ValueError('a rule is for one operator, so its op can\'t be "*". Put it under require.')
        return "*" if "*" in entries else entries

    @field_validator("require")
    @classmethod
    def _narrowing(cls, rules: list[OpRule]) -> list[OpRule]:
        for rule in rules:
            if rule == OpRule(op=rule.op):
                raise ValueError(f"the rule for {quoted(rule.op)} has no condition. Add one, or list it under ops.")
        return rules

    @field_validator("preset")
    @classmethod
    def _known_preset(cls, value: str | None) -> str | None:
        if value is None:
            return None
        if (name := value.strip().lower()) not in PRESET_NAMES:
            raise ValueError(f"unknown preset {quoted(value)}.{preset_hint(value)}")
        return name

    @model_validator(mode="after")
    def _options_for_each_instance(self) -> Self:
        if (given := len(self.runtime.instance_options)) not in (0, self.count):
            raise ValueError(f"count is {self.count}, but runtime.instance_options lists {given}. Give one for each.")
        return self

    @model_validator(mode="after")
    def _one_source_of_support(self) -> Self:
        given = [name for name in ("preset", "ops", "ops_file", "nodes") if getattr(self, name)]
        if given and self.is_answered:
            source = "ask_provider" if self.ask_provider else "answers"
            raise ValueError(f"{source} stands in place of {given[0]}. Remove one: except_ops and require narrow it.")
        return self

    @property
    def is_answered(self) -> bool:
        """Whether its support is what a provider says, or has said."""
        return self.ask_provider or self.answers is not None

    @property
    def narrows(self) -> bool:
        """Whether it computes some floats or integers in fewer bits than a model may state."""
        return bool(narrowed_types(self.computes_in or ()))

    @property
    def instance_names(self) -> list[str]:
        return [self.name] if self.count == 1 else [f"{self.name}:{index}" for index in range(self.count)]

    @property
    def named_operators(self) -> list[str]:
        """Each operator that ops, except_ops or require names, once."""
        entries = [*([] if self.ops == "*" else self.ops), *self.except_ops]
        return list(dict.fromkeys([*map(operator_of, entries), *(rule.op for rule in self.require if rule.op != "*")]))

    @property
    def target(self) -> Target:
        return Target(self.opset, self.max_ir_version, self.static_shapes_only or self.is_answered)

    @property
    def cost_kind(self) -> str:
        return self.kind or self.name

    @property
    def is_called_cpu(self) -> bool:
        return self.cost_kind.lower().startswith("cpu")

    def is_same_hardware(self, other: "Device") -> bool:
        """Whether nothing that is stated shows the two to be different processors, such as a CPU and an NPU.

        Besides the listed fields, a link shows that, and so does a provider, whose options may choose its processor.
        """
        return (
            all(getattr(self, name) == getattr(other, name) for name in _HARDWARE_FIELDS)
            and (self.link is None) == (other.link is None)
            and short_name(self.runtime.provider) == short_name(other.runtime.provider)
            and self.runtime.options == other.runtime.options
        )

    def is_interchangeable(self, other: "Device") -> bool:
        """Whether a node that fits on both is as well placed on one as on the other."""
        return self.is_same_hardware(other) and all(
            getattr(self, name) == getattr(other, name) for name in _PLACEMENT_FIELDS
        )


class DeviceList(Spec):
    """The devices in priority order. The last is the fallback."""

    devices: list[Device] = Field(min_length=1, max_length=MAX_INSTANCES)

    def without_findings(self) -> Self:
        return self.model_copy(
            update={"devices": [each.model_copy(update={"findings": None}) for each in self.devices]}
        )

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        if (total := sum(device.count for device in self.devices)) > MAX_INSTANCES:
            raise ValueError(f"there are {total:,} instances, over the limit of {MAX_INSTANCES:,}. Lower a count.")
        owners: dict[str, Device] = {}
        for device in self.devices:
            for name in dict.fromkeys([device.name, *device.instance_names]):
                if name not in owners:
                    owners[name] = device
                elif owners[name].name == device.name:
                    raise ValueError(f"two devices are named {quoted(name)}. Rename one, or list it once with a count.")
                else:
                    counted = device if name != device.name else owners[name]
                    raise ValueError(
                        f"{quoted(name)} is both a device and an instance of {quoted(counted.name)}. Rename one."
                    )
        return self


def preset_hint(word: str) -> str:
    """Sentences, with a leading space, for someone who wrote `word` for a preset."""
    return f"{did_you_mean(word, PRESET_NAMES)} The presets are {', '.join(PRESET_NAMES)}."
