"""An ONNX model after its passes, with the analyses that planning, rewriting and writing need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto, TypeProto

from partita.modelgraph.graph import Graph
from partita.modelgraph.onnx_model.diagnoses import unfit_inputs_error
from partita.modelgraph.onnx_model.node_signatures import operators_in
from partita.modelgraph.onnx_model.op_schemas import standard_operators
from partita.modelgraph.onnx_model.opsets.converter import OpsetConverter
from partita.modelgraph.onnx_model.passes.pipeline import CLEANUP_PASSES, READING_PASSES, Pass, run_passes
from partita.modelgraph.onnx_model.passes.replace_nodes import Replacement, replace_nodes
from partita.modelgraph.onnx_model.piece_extractor import PieceExtractor
from partita.modelgraph.onnx_model.planning_graph import planning_graph
from partita.modelgraph.onnx_model.quantized_units import find_units
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.shapes.tensor_info import Array, to_type
from partita.modelgraph.onnx_model.typed_model import TypedModel
from partita.modelgraph.onnx_model.weights.weight_values import WeightValues
from partita.modelgraph.open_sizes import check_stated_sizes


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """The `Model` of an ONNX file. `load_model` makes one."""

    original: TypedModel
    """The model before any pass."""
    ir: TypedModel
    """The model after the passes."""
    graph: Graph
    values: WeightValues
    extractor: PieceExtractor
    wait_for_digest: Callable[[], str]

    @property
    def digest(self) -> str:
        return self.wait_for_digest()

    def known_operators(self) -> frozenset[str]:
        own = {inner.op for node in self.ir.graph.nodes for inner in node.nested()}
        return standard_operators() | own | {op for op, _ in self.ir.functions}

    def with_dims(self, dims: Mapping[str, int]) -> "OnnxModel":
        """Run the passes on the original again, with these dimensions fixed too. The file isn't read again."""
        return load_model(replace(self.original.with_dims(dims), schemas=SchemaInference()), self.wait_for_digest)

    def replaced(self, replacements: Sequence[Replacement], *last_passes: Pass) -> "OnnxModel":
        """Return the model with some nodes replaced. It keeps the digest, and no large weight is read."""
        return self.after(replace_nodes(self.ir, replacements), *last_passes)

    def after(self, changed: TypedModel, *last_passes: Pass) -> "OnnxModel":
        """Return the model whose `ir` is what a pass made of this one's, cleaned up. It keeps the digest."""
        return _analyzed(self.original, run_passes(changed, (*CLEANUP_PASSES, *last_passes)), self.wait_for_digest)

    @property
    def failures(self) -> Mapping[str, str]:
        """The nodes whose inputs don't fit them, each with the reason."""
        return self.ir.failures

    def node_proto(self, name: str) -> NodeProto:
        """Return a planning node, or a member of a quantized unit, as ONNX has it. Don't change it."""
        return self.ir.nodes_by_name[name].proto

    def operators_in(self, name: str) -> set[str]:
        """Return a planning node's operator, and those in its bodies and in the functions that it calls."""
        return set(operators_in([self.node_proto(name)], self.ir))

    def type_of(self, tensor: str) -> TypeProto:
        """Return the type and shape that a tensor has for every input."""
        return to_type(self.ir.shapes.infos[tensor])

    def value_of(self, tensor: str) -> Array | None:
        """Return a dense weight's value, read from the disk or computed if need be, or one that inference found."""
        return self.values.find(tensor)


def load_model(original: TypedModel, wait_for_digest: Callable[[], str] = str) -> OnnxModel:
    """Run the passes and the analyses, and check the user's options against the result.

    Only a model that has a file of its own has a digest.
    """
    model = _analyzed(original, run_passes(original, READING_PASSES), wait_for_digest)
    _check_fixed_inputs(model)
    around = model.ir.surroundings
    check_stated_sizes(model.graph, model.ir.options, around.assumed_sizes if around else ())
    return model


def _analyzed(original: TypedModel, model: TypedModel, wait_for_digest: Callable[[], str]) -> OnnxModel:
    units = find_units(model.graph, model.opsets, model.shapes.infos)
    values = WeightValues(model, model.shapes)
    converters = {target.key: OpsetConverter(model, model.shapes, target) for target in model.options.targets}
    graph = planning_graph(model, units, values, converters)
    return OnnxModel(original, model, graph, values, PieceExtractor(model, units, converters), wait_for_digest)


def _check_fixed_inputs(model: OnnxModel) -> None:
    """Refuse shapes, dimensions or values that a node can't take, unless it fails without them too."""
    if not (model.ir.failures and model.ir.has_fixed_inputs):
        return
    options = model.original.options
    open_inputs = options.inputs | {"shape": {}, "dim": {}, "value": {}}
    unfixed = replace(model.original, options=replace(options, inputs=open_inputs))
    failing_anyway = run_passes(unfixed, READING_PASSES).shapes.failing_nodes()
    for name, failure in model.ir.failures.items():
        if name not in failing_anyway:
            raise unfit_inputs_error(model.graph, name, failure, options)
