"""Finds the shapes that loading one of onnxruntime's own operators doesn't show.

Those are a scalar's, and those of operators that only other providers run.
"""

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import open_session

_FIRST_EXPAND = 8


def with_fixed_shapes(model: ModelProto, types: dict[str, TypeProto]) -> dict[str, TypeProto]:
    """Fill in each fixed shape that `types` lacks. They are the types of the outputs of the model's one node."""
    for name, proto in types.items():
        if not proto.tensor_type.HasField("shape") and (shape := _folded_shape(model, name)) is not None:
            types[name] = helper.make_tensor_type_proto(proto.tensor_type.elem_type, shape)
    return types


def _folded_shape(model: ModelProto, output: str) -> list[int] | None:
    """Find an output's shape by having onnxruntime fold a Shape node after it.

    onnxruntime folds the Shape of a tensor whose sizes it inferred, and then drops the node, so this needs no kernel.
    An Expand shows the sizes, after a 1 that tells a scalar from an unknown rank.
    """
    probe = ModelProto()
    probe.CopyFrom(model)
    graph = probe.graph
    _add_kernel_shape(graph)
    sizes, one, longer, seed, shown = (f"{output}/{role}" for role in ("sizes", "one", "longer", "seed", "shown"))
    graph.input.append(helper.make_tensor_value_info(seed, TensorProto.FLOAT, [1]))
    graph.initializer.append(helper.make_tensor(one, TensorProto.INT64, [1], [1]))
    nodes: list[NodeProto] = [
        helper.make_node("Shape", [output], [sizes]),
        helper.make_node("Concat", [one, sizes], [longer], axis=0),
        helper.make_node("Expand", [seed, longer], [shown]),
    ]
    graph.node.extend(nodes)
    del graph.output[:]
    graph.output.add(name=shown)
    if all(opset.domain for opset in probe.opset_import):
        probe.opset_import.add(domain="", version=_FIRST_EXPAND)
    try:
        shape = open_session(probe.SerializeToString(), Runtime(threads=1, fuser="basic")).get_outputs()[0].shape
    except Exception:  # onnxruntime's errors share no narrower class.
        return None
    return shape[1:] if shape and all(isinstance(size, int) for size in shape) else None


def _add_kernel_shape(graph: GraphProto) -> None:
    """Add `kernel_shape`, without which inference reads a channels-last kernel's sizes from the wrong axes."""
    node = graph.node[0]
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if not node.op_type.startswith("Nhwc") or "kernel_shape" in attributes or len(node.input) < 2:
        return
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.input}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    image, kernel = (shapes.get(name, []) for name in node.input[:2])
    if len(kernel) > 2 and image[-1:] == [kernel[-1] * (attributes["group"].i if "group" in attributes else 1)]:
        node.attribute.append(helper.make_attribute("kernel_shape", kernel[1:-1]))
