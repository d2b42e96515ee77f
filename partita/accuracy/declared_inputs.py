"""What the maker of inputs needs to know of a model that is in memory."""

from collections.abc import Sequence

from onnx import TensorProto, TypeProto

from partita.modelgraph.onnx_model.dependencies import table_rows
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.runtime.made_up_inputs import DeclaredInput


def declared_inputs(model: OnnxModel, names: Sequence[str]) -> tuple[list[DeclaredInput], dict[str, int]]:
    """The inputs' types, and the number of rows of the table that an input's ids are for."""
    integers = [name for name in names if "int" in (model.graph.tensors[name].dtype or "")]
    declared = [DeclaredInput(name, type_name(model.type_of(name))) for name in names]
    return declared, table_rows(model.ir.graph, integers)


def type_name(declared: TypeProto) -> str:
    """onnxruntime's name for a type, such as `seq(tensor(float))`."""

    def element(number: int) -> str:
        return str(TensorProto.DataType.Name(number)).lower()

    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(declared.map_type.key_type)},{type_name(declared.map_type.value_type)})"
    return f"tensor({element(declared.tensor_type.elem_type or TensorProto.FLOAT)})"
