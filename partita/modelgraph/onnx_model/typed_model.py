"""The model that passes take and return: its IR, the user's options, and the types of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from partita.modelgraph.fixed_cache import FixedCache
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.shapes.inference import Inference
from partita.modelgraph.onnx_model.shapes.schema_inference import SchemaInference
from partita.modelgraph.onnx_model.shapes.scope import Scope
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.weights.weight_nodes import mark_weights


@dataclass(frozen=True, eq=False)
class Surroundings:
    """What a part keeps of the model that it was cut from."""

    start: tuple[str, ...]
    end: tuple[str, ...]
    before: "TypedModel"
    """The nodes that compute the start tensors. Its inputs are fixed, and it is not simplified."""
    assumed_sizes: Mapping[str, int]
    """The sizes that were assumed up to the start, and those that the start tensors then have."""
    model_inputs: Mapping[str, TensorInfo] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class TypedModel(ir.Model):
    """A model with all that shape inference needs.

    A changed copy, as `with_nodes` or `dataclasses.replace` makes it, infers its shapes anew when they are first asked
    for. So they are never stale, and a pass that doesn't need them doesn't pay for them.
    """

    options: ReadOptions
    schemas: SchemaInference
    """The cache of inference on single nodes, which the models that are derived from this one share."""
    input_infos: Mapping[str, TensorInfo] = field(default_factory=dict)
    """The type and shape of each input. The `fix_inputs` pass sets them."""
    stated_infos: Mapping[str, TensorInfo] = field(default_factory=dict)
    """Types and shapes that inference can't find: those that the user stated, and those of measured weights."""
    surroundings: Surroundings | None = None
    """None unless the model is a part. The `cut_part` pass sets it."""
    cache: FixedCache | None = None
    """How the model is fed, once the `fix_cache` pass has run."""

    @staticmethod
    def of(model: ir.Model, options: ReadOptions, schemas: SchemaInference | None = None) -> "TypedModel":
        """Wrap a model that has just been read, and that no pass has run on."""
        return TypedModel(**vars(model), options=options, schemas=schemas or SchemaInference())

    @cached_property
    def shapes(self) -> Scope:
        """The type and shape of every tensor, for any input, and whether the tensor is a weight."""
        scope = self.new_inference().run(self.graph, self.opsets, self.variable_inputs)
        mark_weights(scope)
        return scope

    def with_shapes(self, scope: Scope) -> "TypedModel":
        """Return a copy that has the scope's graph, for a pass that kept the shapes up to date as it made that."""
        model = replace(self, graph=scope.graph)
        vars(model)["shapes"] = scope  # This is where `cached_property` looks first.
        return model

    def with_dims(self, dims: Mapping[str, int]) -> "TypedModel":
        """Return a copy in which the `fix_inputs` pass fixes these dimensions too."""
        inputs = self.options.inputs
        return replace(self, options=replace(self.options, inputs=inputs | {"dim": {**inputs["dim"], **dims}}))

    def new_inference(self) -> Inference:
        return Inference(self, self.options.max_nodes, self.stated_infos, self.schemas)

    @property
    def variable_inputs(self) -> dict[str, TensorInfo]:
        """The inputs whose values the user didn't fix."""
        return {name: info for name, info in self.input_infos.items() if name not in self.graph.constants}

    @property
    def has_fixed_inputs(self) -> bool:
        """Whether the user fixed a shape, a dimension or a value."""
        return bool(self.options.inputs["shape"] or self.options.inputs["dim"] or self.options.inputs["value"])

    @cached_property
    def nodes_by_name(self) -> Mapping[str, ir.Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def failures(self) -> Mapping[str, str]:
        """The nodes whose inputs don't fit them, each with the reason."""
        return {name: why for name, why in self.shapes.failures.items() if name in self.nodes_by_name}
