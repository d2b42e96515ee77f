"""Makes one session keep the plan's placement, with layer annotations and without some optimizers.

onnxruntime takes a layer annotation as a wish, and says nothing when it is not met:

- It drops a rule whose provider it doesn't find under that name, and a release before 1.25 drops them all.
- A node without an annotation goes to the first provider that takes it, and so may a node that an optimizer made.
- A node that its provider declines, or prefers to leave to the CPU as arithmetic on shapes, goes to the next.
- The basic optimizers run before nodes are assigned, and fuse, merge or move nodes of different providers.
"""

from collections.abc import Mapping, Sequence

from onnx import ModelProto, TensorProto

from partita.exporting.providers import CPU
from partita.exporting.session_file import SessionProvider
from partita.modelgraph.onnx_model.protos import nested_nodes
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
