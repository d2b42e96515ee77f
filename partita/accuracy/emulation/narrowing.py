"""Rewrites a model so that the CPU computes it as a device that narrows numbers would."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, inliner, shape_inference

from partita.accuracy.emulation.fusions import find_fusions
from partita.accuracy.emulation.operators import SELECTING, narrowed_reads, write_in_steps
from partita.accuracy.emulation.rounding import NodeWriter, Precision
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.protos import graphs_of
from partita.modelgraph.onnx_model.quantized_units import find_units
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, from_type


def narrowed_model(model: ModelProto, computes_in: Iterable[str]) -> ModelProto:
    """Return a copy in which every node narrows. Its tensors keep their names, and its weights their values."""
    return _narrowed(model, Precision.of(computes_in), at_borders=True)


def narrowed_inside(model: ModelProto, precision: Precision) -> ModelProto:
    """Like `narrowed_model`, for a caller that narrows the model's inputs and outputs itself."""
    return _narrowed(model, precision, at_borders=False)


def _narrowed(model: ModelProto, precision: Precision, at_borders: bool) -> ModelProto:
    model = shape_inference.infer_shapes(inliner.inline_local_functions(model) if model.functions else model)
    opsets = ir.opsets_of(model)
    if "" not in opsets:
        opsets[""] = model.opset_import.add(domain="", version=13).version
    graph = ir.read_body(model.graph)
    narrower = _GraphNarrower(precision, opsets, ir.Names(ir.tensor_names(graph)))
    narrower.narrow(model.graph, {}, () if at_borders else {*graph.inputs, *graph.outputs})
    return model


class _GraphNarrower:
    def __init__(self, precision: Precision, opsets: Mapping[str, int], names: ir.Names) -> None:
        self._precision = precision
        self._opsets = opsets
        self._names = names

    def narrow(self, proto: GraphProto, outer: Mapping[str, TensorInfo], done: Collection[str]) -> None:
        """Narrow a graph and its bodies in place. `outer` describes the tensors around it. Those `done` are left."""
        graph = ir.read_body(proto)
        infos = ChainMap(_infos_of(graph, outer), dict(outer))
        in_units = {node for unit in find_units(graph, self._opsets, infos).values() for node in unit.nodes}
        fusions = find_fusions(graph, lambda name: infos[name].constant)
        wide = {node: fusion.wide for fusion in fusions for node in fusion.nodes}
        writer = NodeWriter(self._opsets[""], self._names)
        writer.nodes += [
            node for node in proto.node if node.op_type == "Constant" and node.output[0] in graph.constants
        ]
        narrow_forms = {name: name for name in done}
        for node in graph.nodes:
            if node in in_units:
                writer.nodes.append(node.proto)
            else:
                self._write(node, infos, wide.get(node, ()), narrow_forms, writer)
        nodes = GraphProto(node=writer.nodes).node
        del proto.node[:]
        proto.node.extend(nodes)

    def _write(
        self,
        node: ir.Node,
        infos: Mapping[str, TensorInfo],
        wide: Collection[str],
        narrow_forms: dict[str, str],
        writer: NodeWriter,
    ) -> None:
        """Write one node between the nodes that narrow its tensors. `narrow_forms` has those that are narrow so far."""
        precision = self._precision

        def is_wide(name: str) -> bool:
            info = infos.get(name, UNKNOWN)
            return (
                name not in narrow_forms and name not in wide and not info.container and precision.narrows(info.dtype)
            )

        reads = narrowed_reads(node, self._opsets, infos) - set(wide)
        is_selecting = node.op in SELECTING
        for name in () if is_selecting else filter(is_wide, node.inputs):
            if name in reads:
                narrow_forms[name] = writer.narrowed(name, infos[name].dtype, precision)
        inputs = [narrow_forms.get(name, name) if name in reads else name for name in node.inputs]
        for body in graphs_of(node.proto):
            self.narrow(body, infos, [name for name in node.reads if narrow_forms.get(name) == name])
        stays_narrow = is_selecting and not any(map(is_wide, reads))
        results = [
            self._names.fresh("narrowed/wide") if is_wide(name) and not stays_narrow else name for name in node.outputs
        ]
        if not wide and write_in_steps(node, inputs, infos, precision, writer):
            writer.nodes[-1].output[:] = results
        else:
            copy = NodeProto()
            copy.CopyFrom(node.proto)
            copy.input[:], copy.output[:] = inputs, results
            writer.nodes.append(copy)
        for name, result in zip(node.outputs, results, strict=True):
            if result != name:
                writer.narrowed(result, infos[name].dtype, precision)
                writer.nodes[-1].output[0] = name
            if name not in wide:
                narrow_forms[name] = name


def _infos_of(graph: ir.Graph, outer: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """The types of a graph's own tensors, and which of them follow from constants alone."""
    infos = {name: from_type(graph.declared[name]) if name in graph.declared else UNKNOWN for name in graph.inputs}
    for name, constant in graph.constants.items():
        info = TensorInfo(constant.data_type, tuple(constant.dims)) if isinstance(constant, TensorProto) else UNKNOWN
        infos[name] = info._replace(constant=True)
    known = ChainMap(infos, dict(outer))
    for node in graph.nodes:
        is_constant = bool(node.reads) and all(known[name].constant for name in node.reads)
        for name in filter(None, node.outputs):
            info = from_type(graph.declared[name]) if name in graph.declared else UNKNOWN
            infos[name] = info._replace(constant=is_constant)
    return infos
