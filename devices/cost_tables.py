"""Cost tables: measured times, keyed so that they serve any model with the same nodes."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from partita.basics.errors import InputError, quoted
from partita.basics.field_types import Milliseconds, Name, Spec
from partita.basics.text_files import decode, parse_json
from partita.basics.validation import validated
from partita.devices.spec import Device, Link, Share
from partita.devices.stored_devices import StoredLink
from partita.modelgraph.graph import Node, Tensor
from partita.runtime.runtime_settings import Runtime
from partita.runtime.stored_runtime import StoredRuntime

FORMAT_VERSION = 1
StandIn = Literal["cpu", "simulator"]
MAX_TABLE_BYTES = 64 * 2**20
_LONGEST_ATTRIBUTE = 64
"""A longer attribute is keyed by its hash. Stored tables hold such keys, so this must not change."""
_TENSOR_TYPE = re.compile(r"(const )?(\w+|\?)\[(\?|\d+(x\d+)*)?\]")

NodeKey = tuple[str, tuple[tuple[str, Any], ...], tuple[str, ...], tuple[str, ...]]
"""The operator, its attributes in order of name, and its inputs' and outputs' types."""


def _attribute(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float | str) for item in items):
        raise ValueError("should be a number, a string, or a list of them.")
    return tuple(value) if isinstance(value, list) else value


def _tensor_type(text: str) -> str:
    if text and not _TENSOR_TYPE.fullmatch(text):
        raise ValueError(f'should be a type and shape such as "float32[1x3]", not {quoted(text)}.')
    return text


TensorType = Annotated[str, AfterValidator(_tensor_type)]


class NodeCost(Spec):
    """The time of every node with this operator, attributes, shapes and data types."""

    op: str
    """The operator, after its domain unless that is ONNX's own."""
    attributes: dict[str, Annotated[Any, BeforeValidator(_attribute)]] = Field({})
    """Its numbers, strings and lists of them, with the operator's defaults filled in."""
    inputs: list[TensorType] = Field([])
    """Each input's type and shape: "float32[1x3]", "const int64[2]", or "" where one is left out."""
    outputs: list[TensorType] = Field([])
    """Each output's type and shape."""
    ms: Milliseconds
    """Its time."""

    @property
    def key(self) -> NodeKey:
        return self.op, tuple(sorted(self.attributes.items())), tuple(self.inputs), tuple(self.outputs)


class KindCosts(Spec):
    """What was measured on one kind of device."""

    kind: Name
    """It prices the devices with this kind, or with this name and no kind."""
    runtime: Annotated[Runtime, StoredRuntime.serializer()] | None = None
    """It prices only devices with these runtime settings. Without them, any."""
    source: str = ""
    """Where the figures come from, for people."""
    stand_in: StandIn | None = None
    """What ran in the device's place, if anything did. Such times were not measured on the device."""
    launch_ms: Milliseconds | None = None
    """The time to start a subgraph, for devices that state none."""
    link: Annotated[Link, StoredLink.serializer()] | None = None
    """What handing a tensor over at a cut costs, for devices that state no link."""
    core_share: Share | None = None
    """The share of the machine's cores that an instance ran on, for devices that state none."""
    wake_ms: Milliseconds | None = None
    """How much later a subgraph starts if another starts with it, so that a thread must be woken."""
    nodes: list[NodeCost] = Field([])
    """The nodes' times."""

    def prices(self, device: Device) -> bool:
        return self.kind == device.cost_kind and (self.runtime is None or self.runtime.runs_like(device.runtime))


class CostTable(Spec):
    """Times of nodes, launches and transfers, by kind of device."""

    format_version: Literal[1]
    """The version of this format."""
    kinds: list[KindCosts]
    """One entry for each kind of device and its runtime settings."""


@dataclass(frozen=True)
class CostLayers:
    """A time comes from `preferred`; else the fastest of `tables`; else `fallback`; else the roofline."""

    preferred: CostTable | None = None
    tables: tuple[CostTable, ...] = ()
    fallback: CostTable | None = None

    @property
    def all_tables(self) -> list[CostTable]:
        return [table for table in (self.preferred, *self.tables, self.fallback) if table]


def parse_cost_table(data: bytes, field: str) -> CostTable:
    """A table from a file's bytes. `field` names the flag or form field that gave it."""
    if len(data) > MAX_TABLE_BYTES:
        message = f"The {field} file is over the limit of {MAX_TABLE_BYTES:,} bytes. Is it the right file?"
        raise InputError("too-large", message, field)
    return cost_table_from(parse_json(decode(data, field), field), field)


def cost_table_from(data: Any, field: str) -> CostTable:
    """A table from parsed JSON."""
    if isinstance(data, list):
        message = f"The {field} file is a list, not a cost table. If onnxruntime's profiler wrote it,"
        raise InputError(f"bad-{field}", f"{message} convert it with `partita costs import`.", field)
    if not isinstance(data, dict) or "format_version" not in data:
        message = f"The {field} file is not a cost table: it has no format_version. Make one with `partita profile`."
        raise InputError(f"bad-{field}", message, field)
    version = data["format_version"]
    if type(version) is int and version > FORMAT_VERSION:
        message = f"The {field} table has format_version {version}, and this Partita reads {FORMAT_VERSION}."
        raise InputError(f"bad-{field}", f"{message} Upgrade Partita, or profile again.", field)
    fields = {key: value for key, value in data.items() if key != "$schema"}
    return validated(CostTable, fields, field, f"The {field} table")


def fastest(kinds: Sequence[KindCosts]) -> KindCosts:
    """The least of each cost among several measurements of a kind, and the earlier on a tie."""
    nodes: dict[NodeKey, NodeCost] = {}
    for kind in kinds:
        for cost in kind.nodes:
            if cost.ms < nodes.setdefault(key := cost.key, cost).ms:
                nodes[key] = cost
    links = [kind.link for kind in kinds if kind.link]
    best = {
        "source": "; ".join(dict.fromkeys(kind.source for kind in kinds if kind.source)),
        "stand_in": next((kind.stand_in for kind in kinds if kind.stand_in), None),
        **{name: _least(getattr(kind, name) for kind in kinds) for name in ("launch_ms", "core_share", "wake_ms")},
        "link": min(links, key=lambda link: (-link.gb_per_s, link.latency_ms), default=None),
        "nodes": list(nodes.values()),
    }
    return kinds[0].model_copy(update=best)


def _least(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)


def node_key(node: Node) -> NodeKey:
    attributes = tuple(sorted((name, _key_value(value)) for name, value in node.attributes.items()))
    return node.op, attributes, _types(node.operands), _types(node.results)


def _key_value(value: Any) -> Any:
    """An attribute as JSON can hold it. A tree ensemble's are as big as weights, so a long one is its hash."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, tuple | str) and len(value) > _LONGEST_ATTRIBUTE:
        return f"sha256:{hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}"
    return tuple(map(_key_value, value)) if isinstance(value, tuple) else value


def _types(tensors: tuple[Tensor | None, ...]) -> tuple[str, ...]:
    return tuple("" if tensor is None else _type(tensor) for tensor in tensors)


def _type(tensor: Tensor) -> str:
    shape = "?" if tensor.assumed_shape is None else "x".join(map(str, tensor.assumed_shape))
    return f"{'const ' if tensor.constant else ''}{tensor.dtype or '?'}[{shape}]"
