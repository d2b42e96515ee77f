"""JSON graphs: for curl, and for frameworks other than ONNX. They can be planned, not run."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from partita.basics.errors import InputError, did_you_mean, listed, quoted
from partita.basics.field_docs import describe_fields
from partita.basics.options.declaration import default_options
from partita.basics.text_files import decode, parse_json, read_bytes
from partita.basics.validation import validated
from partita.modelgraph.graph import Graph, Node, Tensor
from partita.modelgraph.input_options import InputOptions
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.running_order import running_order
from partita.modelgraph.trees import flatten

MAX_FILE_BYTES = 2**29


def _tree(value: Any) -> Any:
    if isinstance(value, list | dict):
        for branch in value.values() if isinstance(value, dict) else value:
            _tree(branch)
    elif not isinstance(value, str) or not value:
        raise ValueError("should hold only tensor names, and lists and objects of them.")
    return value


_Tree = Annotated[Any, AfterValidator(_tree), Field(json_schema_extra={"type": ["array", "object", "string"]})]
_Name = Annotated[str, Field(min_length=1)]
_Bytes = Annotated[int, Field(ge=0, le=2**53)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, json_schema_extra=describe_fields)


class JsonNode(_Part):
    # Factories, since pydantic would deep-copy a default for each node.
    name: _Name
    op: _Name
    inputs: list[str] = Field(default_factory=list)
    outputs: list[str] = Field(default_factory=list)
    cost_ms: dict[str, Annotated[float, Field(ge=0, le=1e12, strict=True)]] = Field(default_factory=dict)
    """By device name. 1 ms where absent."""
    weight_bytes: _Bytes = 0
    group: str | int | None = None
    """A group's members share an instance."""
    attributes: dict[str, int | float | str | list[int | float | str]] = Field(default_factory=dict)


class JsonTensor(_Part):
    bytes: _Bytes = 0
    dtype: str | None = None
    shape: list[Annotated[int, Field(ge=0)] | str | None] | None = None


class JsonGraph(_Part):
    inputs: _Tree
    """Tensor names. Lists and objects may nest; indexes count the leaves, depth first."""
    outputs: _Tree
    nodes: list[JsonNode]
    """In any order."""
    tensors: dict[str, JsonTensor] = {}


@dataclass(frozen=True)
class JsonModel:
    graph: Graph
    digest: str

    def known_operators(self) -> None:
        return None

    def with_dims(self, dims: Mapping[str, int]) -> "JsonModel":
        raise InputError(
            "bad-option", "The variant option is for ONNX models, not JSON graphs. Leave it out.", "variant"
        )


def read_json_graph(source: Path | dict[str, Any], options: ReadOptions) -> JsonModel:
    data = (
        parse_json(decode(read_bytes(source, "model", MAX_FILE_BYTES), "model"), "model")
        if isinstance(source, Path)
        else source
    )
    for name, default in default_options(InputOptions).items():
        if options.inputs.get(name) != default:
            raise InputError(
                "bad-option", f"The {name} option is for ONNX models, not JSON graphs. Leave it out.", name
            )
    if isinstance(data, dict) and isinstance(data.get("nodes"), list) and len(data["nodes"]) > options.max_nodes:
        message = f"The graph has {len(data['nodes']):,} nodes, over the limit of {options.max_nodes:,}. Split it."
        raise InputError("too-many-nodes", message, "model")
    return JsonModel(_planning_graph(validated(JsonGraph, data, "model", "The graph")), _digest(data))


def _digest(data: Any) -> str:
    """Hash the parsed graph, so that spacing and encoding don't change a plan's id."""
    return hashlib.sha256(json.dumps(data, separators=(",", ":")).encode()).hexdigest()


def _planning_graph(source: JsonGraph) -> Graph:
    inputs, outputs = flatten(source.inputs), flatten(source.outputs)
    names = [node.name for node in source.nodes]
    for what, given in (("node", names), ("model input", inputs)):
        if len(set(given)) < len(given):
            repeated = Counter(given).most_common(1)[0][0]
            raise InputError("repeated-name", f"More than one {what} is named {quoted(repeated)}. Rename one.", "model")
    # As in ONNX, the empty name is an optional input or output that was left out.
    reads = [tuple({name: None for name in node.inputs if name}) for node in source.nodes]
    writes = [tuple([name for name in node.outputs if name]) for node in source.nodes]
    order = running_order(names, reads, writes, set(inputs), outputs)
    tensors = {
        name: _tensor(name, source.tensors.get(name)) for name in (*inputs, *(name for made in writes for name in made))
    }
    nodes = tuple(_node(source.nodes[position], reads[position], writes[position], tensors) for position in order)
    stray = [name for name in source.tensors if name not in tensors]
    hint = did_you_mean(stray[0], list(tensors)[:5000]) if stray else ""
    warnings = (f"`tensors` has sizes for {listed(stray)}, which the graph never uses.{hint}",) if stray else ()
    return Graph(nodes, tensors, tuple(inputs), tuple(outputs), source.inputs, source.outputs, warnings=warnings)


def _tensor(name: str, source: JsonTensor | None) -> Tensor:
    if source is None:
        return Tensor(name)
    return Tensor(name, source.dtype, None if source.shape is None else tuple(source.shape), bytes=source.bytes)


def _node(source: JsonNode, reads: tuple[str, ...], writes: tuple[str, ...], tensors: dict[str, Tensor]) -> Node:
    return Node(
        name=source.name,
        op=source.op,
        inputs=reads,
        outputs=writes,
        weight_bytes=source.weight_bytes,
        operands=tuple([tensors.get(name) for name in source.inputs]),
        results=tuple([tensors.get(name) for name in source.outputs]),
        data_operands=tuple([position for position, name in enumerate(source.inputs) if name]),
        attributes={key: tuple(each) if isinstance(each, list) else each for key, each in source.attributes.items()},
        cost_ms=source.cost_ms,
        group=None if source.group is None else str(source.group),
    )
