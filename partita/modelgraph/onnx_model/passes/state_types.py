"""Applies `--tensor-type`, which states the types of tensors that custom operators make."""

from dataclasses import replace

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.modelgraph.input_options import bad_tensor_type
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.typed_model import TypedModel

_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16"}


def state_types(model: TypedModel) -> TypedModel:
    """Apply the types that the user stated for tensors, such as "float32[1x?x3]".

    Requires: the tensors still have the names that they have in the file.
    Ensures: `stated_infos` has the types, from which inference fills its gaps. The graph is unchanged.
    """
    types = model.options.inputs["tensor_type"]
    known = list(filter(None, ir.tensor_names(model.graph))) if types else []
    infos = {}
    for name, stated in types.items():
        if name not in known:
            message = f"The model has no tensor named {quoted(name)}.{did_you_mean(name, known[:5000])}"
            raise InputError("bad-tensor-type", message, "tensor_type")
        if not (dtype := CODES.get(_TYPE_ALIASES.get(stated.dtype, stated.dtype))):
            raise bad_tensor_type(name, str(stated), did_you_mean(stated.dtype, CODES))
        infos[name] = TensorInfo(dtype, stated.shape)
    return replace(model, stated_infos={**model.stated_infos, **infos})
