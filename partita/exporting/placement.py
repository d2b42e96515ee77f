"""Makes one session keep the plan's placement, and checks that it does.

onnxruntime takes a layer annotation as a wish, and says nothing when it is not met:

- It drops a rule whose provider it doesn't find under that name, and a release before 1.25 drops them all.
- A node without an annotation goes to the first provider that takes it, and so may a node that an optimizer made.
- A node that its provider declines, or prefers to leave to the CPU as arithmetic on shapes, goes to the next.
- The basic optimizers run before nodes are assigned, and fuse, merge or move nodes of different providers.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto

from partita.basics.errors import printable, quoted
from partita.exporting.app_session import open_as_app
from partita.exporting.providers import CPU
from partita.exporting.session_file import SessionFile, SessionProvider
from partita.modelgraph.onnx_model.editable_model import EditableModel
from partita.modelgraph.onnx_model.protos import nested_nodes
from partita.runtime.assignments import AssignedNode, name_in_model, nodes_by_provider
from partita.runtime.runtime_settings import short_name

ANNOTATION_RULES = "session.layer_assignment_settings"
_ANNOTATION = "layer_ann"
_IR_WITH_NODE_METADATA = 10

BASIC_OPTIMIZERS = (
    *("MatMulAddFusion", "ConvBNFusion", "ConvAddFusion", "ConvMulFusion", "Pad_Fusion", "GemmSumFusion"),
    *("GemmTransposeFusion", "MatMul_BatchNormalization_Fusion", "FuseReluClip", "DivMulFusion", "NotWhereFusion"),
    *("EliminateIdentity", "EliminateSlice", "EliminateDropout", "ExpandElimination", "CastElimination"),
    *("NoopElimination", "UnsqueezeElimination", "PreShapeNodeElimination", "LabelEncoderFusion", "ReshapeFusion"),
    *("SliceConcatToSpaceToDepthFusion", "GeluFusionL1", "LayerNormFusionL1", "DoubleQDQPairsRemover"),
    *("QDQPropagationTransformer", "WeightBiasQuantization", "WhereDummyDq", "DQMatMulNBitsFusion"),
    *("CommonSubexpressionElimination", "TransposeOptimizer"),
)
"""The optimizers that may reach across a cut. Those that most often do, and that cost least to lose, come first."""


def annotate(model: ModelProto, providers: Mapping[str, str]) -> None:
    """Labels each node with its provider's name."""
    model.ir_version = max(model.ir_version, _IR_WITH_NODE_METADATA)
    for node in nested_nodes(model.graph.node):
        if node.name in providers:
            node.metadata_props.add(key=_ANNOTATION, value=providers[node.name])


def merging_optimizers(model: ModelProto, providers: Mapping[str, str]) -> list[str]:
    """The optimizer that merges equal nodes, if two providers have such. No cut need lie between the two.

    Equal tensors get one number, in one pass over the nodes. onnxruntime takes equal weights for one, too.
    """
    numbers: dict[object, int] = {}
    tensors: dict[str, object] = {}
    for weight in model.graph.initializer:
        unnamed = TensorProto()
        unnamed.CopyFrom(weight)
        unnamed.ClearField("name")
        tensors[weight.name] = numbers.setdefault(unnamed.SerializeToString(), len(numbers))
    owners: dict[int, str] = {}
    for node in model.graph.node:
        attributes = frozenset(each.SerializeToString() for each in node.attribute)
        key = (node.domain, node.op_type, attributes, tuple(tensors.get(name, name) for name in node.input))
        number = numbers.setdefault(key, len(numbers))
        tensors.update((name, (number, at)) for at, name in enumerate(node.output) if name)
        if node.name in providers and owners.setdefault(number, providers[node.name]) != providers[node.name]:
            return ["CommonSubexpressionElimination"]
    return []


def takes_only_contexts(provider: SessionProvider) -> bool:
    """Whether it needs no annotations. In a model with EPContext nodes, QNN takes no others."""
    return provider.compiled_for is not None and short_name(provider.name) == "qnn"


def annotation_rules(providers: Sequence[SessionProvider]) -> str:
    """Which labels go to which provider. Names are in full, since `npu` or even `cpu` may match another, or none.

    A provider sees only its own nodes and those without a rule, and QNN fails on such a part of a graph. So QNN must
    be last: the first provider's nodes then get no rule, and the CPU's go to QNN, which leaves them.
    """
    labels = {name: [name] for name in (*(each.name for each in providers), CPU)}
    if takes_only_contexts(providers[-1]):
        labels[providers[-1].name] += labels.pop(CPU)
        del labels[providers[0].name]
    return ";".join(f"{name}({','.join(own)})" for name, own in labels.items())


class _Placed(NamedTuple):
    provider: str
    node: str | None
    """The exported node that it is, or was made from. None if its name doesn't tell."""
    op: str


@dataclass(frozen=True)
class PlannedModel:
    """An exported file, with where its nodes must run."""

    path: Path
    providers: Mapping[str, str]
    """By node."""
    cuts: set[str]
    declined: frozenset[str] = frozenset()
    """The nodes that may run on the CPU instead, as they do in the bundle."""
    added: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By provider and operator: the nodes that onnxruntime adds to the bundle's own pieces."""


def misplaced(model: PlannedModel, settings: SessionFile, custom_ops: Sequence[Path]) -> list[str]:
    """A sentence for each way in which a session's assignment is not the plan's.

    A node that kept its name is looked up. A fusion across a cut may leave no trace but that a node is gone, as nodes
    also are after a fusion within a piece. So the model is loaded again with the tensors at its cuts as outputs, which
    no optimizer may remove, and both must have the same nodes. Nodes with new names must be those of the pieces.
    """
    placed = _placed(model, open_as_app(model.path, settings, custom_ops))
    faults = [
        f"{_title(each)} runs on {each.provider}, and not on {model.providers[each.node]}."
        for each in placed
        if each.node and each.provider != model.providers[each.node]
        if not (each.provider == CPU and each.node in model.declined)
    ]
    unused = set(model.providers.values()) - {CPU, *(each.provider for each in placed)}
    faults += [f"No node runs on {provider}." for provider in sorted(unused)]
    if faults or ANNOTATION_RULES not in settings.session_config:
        return faults
    added = Counter((each.provider, each.op) for each in placed if not each.node and each.provider != CPU)
    faults = [f"onnxruntime adds a {printable(op)} node on {provider}." for provider, op in added - model.added]
    if faults or not model.cuts:
        return faults
    exposed = EditableModel(model.path)
    exposed.expose(model.cuts)
    apart = _placed(model, open_as_app(exposed, settings, custom_ops))
    # onnxruntime always copies a DequantizeLinear for each reader, and an output counts as one.
    changed = [each for each in (apart - placed) + (placed - apart) if not (each.node and placed[each] and apart[each])]
    # For a provider that wants channels last, it always adds, moves and cancels Transposes.
    changed = [each for each in changed if each.op != "Transpose"]
    return [f"{_title(each)} is changed by an optimizer across a cut." for each in changed]


def _placed(model: PlannedModel, session: Any) -> Counter[_Placed]:
    return Counter(
        _Placed(provider, origin_of(node, model.providers), node.op)
        for provider, nodes in nodes_by_provider(session).items()
        for node in nodes
    )


def origin_of(node: AssignedNode, known: Mapping[str, str] | set[str]) -> str | None:
    """The one of the `known` nodes that this one is named after."""
    return next((name for name in (node.name, name_in_model(node.name)) if name in known), None)


def _title(placed: _Placed) -> str:
    op = printable(placed.op)
    return f"Node {quoted(placed.node)} ({op})" if placed.node else f"A new {op} node"
