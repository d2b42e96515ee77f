"""Strings, sequences and maps as `OrtValue`s. Python can neither make nor read those, and a tiny model can."""

import re
from typing import Any

from onnx import GraphProto, TensorProto, helper, numpy_helper, parser

from partita.runtime.runtime_settings import AS_WRITTEN
from partita.runtime.sessions import open_session


def wrapped(value: Any, element: str) -> Any:
    """The value as an `OrtValue`. `element` is onnxruntime's name for the type of its tensors."""
    arrays = value if isinstance(value, list) else [value]
    constants = [numpy_helper.from_array(array, str(position)) for position, array in enumerate(arrays)]
    if constants:
        op = "SequenceConstruct" if isinstance(value, list) else "Identity"
        node = helper.make_node(op, [constant.name for constant in constants], ["value"])
    else:
        node = helper.make_node("SequenceEmpty", [], ["value"], dtype=getattr(TensorProto, element.upper()))
    graph = helper.make_graph([node], "wrap", [], [helper.make_empty_tensor_value_info("value")], constants)
    return _session_of(graph).run_with_ort_values(["value"], {})[0]


def unwrapped(value: Any) -> Any:
    kind = re.sub(r"tensor\((\w+)\)", r"\1[]", value.data_type())
    return _session_of(parser.parse_graph(f"g ({kind} value) => ({kind} value) {{}}")).run(None, {"value": value})[0]


def _session_of(graph: GraphProto) -> Any:
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    return open_session(model.SerializeToString(), AS_WRITTEN)
