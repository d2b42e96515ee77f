"""Applies `--tensor-type`, which states the types of tensors that custom operators make."""

import re
from dataclasses import replace

from partita.basics.errors import InputError, did_you_mean, quoted
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.dtypes import CODES
from partita.modelgraph.onnx_model.shapes.tensor_info import TensorInfo
from partita.modelgraph.onnx_model.typed_model import TypedModel

_TYPE = re.compile(r"(\w+)\s*(?:\[(.*)\])?")
_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16"}


def state_types(model: TypedModel) -> TypedModel:
    """Parse the types that the user stated for tensors, such as "float32[1x?x3]".

    Requires: the tensors still have the names that they have in the file.
    Ensures: `stated_infos` has the types, from which inference fills its gaps. The graph is unchanged.
    """
    types = model.options.types
    known = list(filter(None, ir.tensor_names(model.graph))) if types else []
    infos = {}
    for name, written in types.items():
        if name not in known:
            message = f"The model has no tensor named {quoted(name)}.{did_you_mean(name, known[:5000])}"
            raise InputError("bad-tensor-type", message, "tensor_type")
        match = _TYPE.fullmatch(written.strip().lower())
        dtype = CODES.get(_TYPE_ALIASES.get(match[1], match[1])) if match else None
        sizes = [size.strip() for size in re.split("[x,]", match[2])] if match and match[2] else []
        if not match or not dtype or not all(re.fullmatch(r"[0-9]{1,12}|\?|-1", size) for size in sizes):
            hint = "" if dtype else did_you_mean(written.partition("[")[0], CODES)
            message = (
                f"Can't read the type {quoted(written)} for tensor {quoted(name)}.{hint} "
                "Write it like float32 or float32[1x?x3]."
            )
            raise InputError("bad-tensor-type", message, "tensor_type")
        shape = None if match[2] is None else tuple(int(size) if size.isdigit() else None for size in sizes)
        infos[name] = TensorInfo(dtype, shape)
    return replace(model, stated_infos={**model.stated_infos, **infos})
