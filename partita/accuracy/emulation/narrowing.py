"""Rewrites a model so that the CPU computes it as a device that narrows numbers would."""

from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy

from onnx import GraphProto, ModelProto, TensorProto, inliner, shape_inference

from partita.accuracy.emulation.approximations import write_approximated, write_unit_operator
from partita.accuracy.emulation.fusions import find_fusions
from partita.accuracy.emulation.modes import Mode, node_modes
from partita.accuracy.emulation.operators import SELECTING, narrowed_reads
from partita.accuracy.emulation.rounding import NodeWriter, Precision
from partita.modelgraph.onnx_model import ir
from partita.modelgraph.onnx_model.protos import graphs_of
from partita.modelgraph.onnx_model.quantized_units import find_units
from partita.modelgraph.onnx_model.shapes.tensor_info import UNKNOWN, TensorInfo, from_type

_OPSET = 13
"""For the new nodes of a model that has none of ONNX's own operators."""


def narrowed_model(model: ModelProto, computes_in: Iterable[str]) -> ModelProto:
    """Return a copy in which every node narrows. Its tensors keep their names, and its weights their values."""
    model = _typed(model)
    _narrower_of(model, Precision.of(computes_in)).narrow(model.graph, {})
    return model


def narrowed_inside(model: ModelProto, mode: Mode, weights: Collection[str]) -> ModelProto:
    """Like `narrowed_model`, for one planning node whose caller narrows its inputs and outputs.

    `weights` are the inputs that are constant.
    """
    model = _typed(model)
    done = {value.name for value in (*model.graph.input, *model.graph.output)}
    _narrower_of(model, mode.precision).narrow(model.graph, {}, done, weights, mode if mode.uses_table else None)
    return model


def _typed(model: ModelProto) -> ModelProto:
    """Return a copy that has no functions, and declares the types that ONNX infers."""
    model = shape_inference.infer_shapes(inliner.inline_local_functions(model) if model.functions else model)
    if "" not in ir.opsets_of(model):
        model.opset_import.add(domain="", version=_OPSET)
    return model


def _narrower_of(model: ModelProto, precision: Precision) -> "_Narrower":
    return _Narrower(precision, ir.opsets_of(model), ir.Names(ir.tensor_names(ir.read_body(model.graph))))


class _Narrower:
    """Narrows the graphs of one model in place."""

    def __init__(self, precision: Precision, opsets: Mapping[str, int], names: ir.Names) -> None:
        self._precision = precision
        self._opsets = opsets
        self._names = names

    def narrow(
        self,
        proto: GraphProto,
        outer: Mapping[str, TensorInfo],
        done: Collection[str] = (),
        weights: Collection[str] = (),
        mode: Mode | None = None,
    ) -> None:
        """Narrow a graph and its bodies, but for the tensors that are `done`.

        `outer` describes the tensors around it. A `mode` stands in for those that the graph's own fusions give.
        """
        graph = ir.read_body(proto)
        infos = _infos_of(graph, outer, weights)
        units = find_units(graph, self._opsets, infos)
        in_units = {node for unit in units.values() for node in unit.nodes}
        precisions = {node.name: self._precision for node in graph.nodes if node not in in_units}
        modes = node_modes(precisions, find_fusions(graph, infos))
        writer = NodeWriter(self._opsets[""], self._names, self._precision)
        writer.nodes += [node for node in proto.node if not graph.constants.keys().isdisjoint(node.output)]
        narrow_forms = {name: name for name in done}
        for node in graph.nodes:
            if node.name in units:
                write_unit_operator(units[node.name], infos, writer)
            elif node in in_units:
                writer.nodes.append(node.proto)
            else:
                self._write(node, mode or modes[node.name], infos, narrow_forms, writer)
        nodes = deepcopy(writer.nodes)
        del proto.node[:]
        proto.node.extend(nodes)

    def _write(
        self,
        node: ir.Node,
        mode: Mode,
        infos: Mapping[str, TensorInfo],
        narrow_forms: dict[str, str],
        writer: NodeWriter,
    ) -> None:
        """Write one node between those that narrow its tensors. `narrow_forms` has the tensors narrowed so far."""

        def needs_narrowing(name: str) -> bool:
            info = infos.get(name, UNKNOWN)
            is_done = name in narrow_forms or name in mode.wide
            return not is_done and not info.container and self._precision.narrows(info.dtype)

        reads = narrowed_reads(node, self._opsets, infos) - mode.wide
        for name in () if node.op in SELECTING else node.inputs:
            if name in reads and needs_narrowing(name):
                narrow_forms[name] = writer.narrowed(name, infos[name].dtype)
        inputs = [narrow_forms.get(name, name) if name in reads else name for name in node.inputs]
        for body in graphs_of(node.proto):
            self.narrow(body, infos, [name for name in node.reads if narrow_forms.get(name) == name])
        if not write_approximated(node, inputs, infos, mode, writer):
            writer.nodes.append(deepcopy(node.proto))
            writer.nodes[-1].input[:] = inputs
        last = writer.nodes[-1]
        last.output[:] = node.outputs
        stays_narrow = node.op in SELECTING and not any(map(needs_narrowing, reads))
        for position, name in enumerate(node.outputs):
            if needs_narrowing(name) and not stays_narrow:
                last.output[position] = self._names.fresh("narrowed/wide")
                writer.narrowed(last.output[position], infos[name].dtype)
                writer.nodes[-1].output[0] = name
            if name not in mode.wide:
                narrow_forms[name] = name


def _infos_of(graph: ir.Graph, outer: Mapping[str, TensorInfo], weights: Collection[str]) -> Mapping[str, TensorInfo]:
    """Return the types of the tensors that a graph sees, and which of them follow from constants alone."""
    infos = {name: outer.get(name, UNKNOWN) for name in graph.captures}

    def declare(name: str, is_constant: bool) -> None:
        info = from_type(graph.declared[name]) if name in graph.declared else UNKNOWN
        infos[name] = info._replace(constant=is_constant)

    for name in graph.inputs:
        declare(name, name in weights)
    for name, constant in graph.constants.items():
        declare(name, True)
        if isinstance(constant, TensorProto):
            infos[name] = TensorInfo(constant.data_type, tuple(constant.dims), constant=True)
    for node in graph.nodes:
        for name in filter(None, node.outputs):
            declare(name, bool(node.reads) and all(infos[read].constant for read in node.reads))
    return infos
