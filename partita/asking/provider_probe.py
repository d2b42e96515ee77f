"""Finds which of some nodes a device's provider declines, by writing them as a model and loading that."""

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from partita.asking.failing_patterns import Cut, Pattern, find_failure
from partita.asking.fingerprints import fingerprint
from partita.basics.errors import printable
from partita.basics.progress import no_progress
from partita.devices.answers import MAX_REASON
from partita.devices.spec import Device
from partita.modelgraph.graph import Graph, Node
from partita.modelgraph.model import Piece, Target
from partita.modelgraph.model_writer import write_pieces
from partita.modelgraph.onnx_model.loaded_model import OnnxModel
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE, QUANTIZE
from partita.runtime.assignments import name_in_model
from partita.runtime.load_reports import DeclinedNode, LoadReport
from partita.runtime.provider_options import TrustedOptions
from partita.runtime.provider_process import ProviderProcess
from partita.runtime.reference import SessionError
from partita.runtime.runtime_settings import Runtime, short_name

_PIECE_FILE = "subgraph.onnx"


class ProviderProbe:
    """Asks one device's provider about one model and its rewrites. It never loads the same nodes twice."""

    def __init__(self, device: Device, trusted: TrustedOptions, process: ProviderProcess, folder: Path) -> None:
        self.device = device
        self.process, self.folder = process, folder
        self._runtimes = [
            trusted.onto(device.runtime.of_instance(index), device.name, name)
            for index, name in enumerate(device.instance_names)
        ]
        self._reports: dict[tuple[str, str, bool], LoadReport] = {}
        self._patterns: list[Pattern] = []
        """The patterns that have failed to load."""
        self.provider_info = process.info(self._runtimes[0], _write_sample_model(folder))

    def runtime_of(self, instance: str) -> Runtime:
        return self._runtimes[self.device.instance_names.index(instance)]

    def only_compiles(self) -> bool:
        """Whether the provider can run nothing on this machine, though it loads models."""
        try:
            with self.process.session(self._runtimes[0], _write_sample_model(self.folder)) as run:
                run({"x": np.ones((1, 4), np.float32)})
        except SessionError:
            return True
        return False

    def ask_about(self, model: OnnxModel, nodes: Sequence[Node]) -> dict[str, str]:
        """The reason for each of `nodes` that the provider declines."""
        unasked = {node.name: why for node in nodes if (why := _why_not_asked(model, node, self.device))}
        askable = [node for node in nodes if node.name not in unasked]
        declined = self._find_declined(model, askable, self._runtimes[0], must_take_all=False)
        for node in _lone_conversions(askable, declined):
            del declined[node.name]
        return unasked | declined

    def check_piece(self, model: OnnxModel, nodes: Sequence[Node], piece: Piece, instance: int) -> dict[str, str]:
        """Loads a piece as it will be run, with the CPU forbidden.

        If that fails, it returns the nodes to blame, and why.
        """
        return self._find_declined(model, nodes, self._runtimes[instance], must_take_all=True, piece=piece)

    def _find_declined(
        self, model: OnnxModel, nodes: Sequence[Node], runtime: Runtime, must_take_all: bool, piece: Piece | None = None
    ) -> dict[str, str]:
        """Loads `nodes` as one model, and returns the reason for each that the provider declines.

        onnxruntime usually names the nodes that it leaves on the CPU, and then one load is enough. If loading fails, or
        the node that is left is one that an optimization made, a search finds the pattern at fault. One node of each
        of its copies is declined, here and in later models, and the others are loaded again.
        """

        def report_on(some: Sequence[Node], settings: Runtime = runtime) -> LoadReport:
            own = piece if piece and len(some) == len(nodes) else _piece_of(model.graph, some, self.device.target)
            return self._report(model, some, own, settings, must_take_all)

        def fault_of(some: Sequence[Node]) -> str | None:
            return _fault(some, report_on(some), must_take_all)

        declined: dict[str, str] = {}
        left, patterns = list(nodes), list(self._patterns)
        while True:
            for pattern in patterns:
                declined |= {node.name: _one_line(pattern.reason) for node in pattern.culprits_in(left)}
            if not (left := [node for node in left if node.name not in declined]):
                return declined
            if not must_take_all:
                # Without optimization, nodes keep their names. But some patterns compile only with it, as they will be
                # run: on QNN, an RMS norm with `x * (1 / s)`.
                report = report_on(left, runtime.model_copy(update={"fuser": "none"}))
                if not _fault(left, report, must_take_all):
                    return declined | _reasons_by_node(left, report)
            if not fault_of(left):
                return declined | _reasons_by_node(left, report_on(left))
            failure = find_failure(left, fault_of)
            patterns = [failure] if isinstance(failure, Pattern) else []
            self._patterns += patterns
            if isinstance(failure, Cut):
                declined[left[failure.position].name] = _one_line(failure.reason)
                left = left[failure.position :]

    def _report(
        self, model: OnnxModel, nodes: Sequence[Node], piece: Piece, runtime: Runtime, must_take_all: bool
    ) -> LoadReport:
        key = (fingerprint(piece, nodes), runtime.model_dump_json(), must_take_all)
        if key not in self._reports:
            self._reports[key] = self._load(model, piece, runtime, must_take_all)
        return self._reports[key]

    def _load(self, model: OnnxModel, piece: Piece, runtime: Runtime, must_take_all: bool) -> LoadReport:
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as folder:
            write_pieces([(model, [piece])], Path(folder), no_progress)
            return self.process.load(runtime, Path(folder, piece.file), must_take_all)


def _write_sample_model(folder: Path) -> Path:
    """Writes a model of one Relu, which is enough to start a provider."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "sample", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    (path := folder / "sample.onnx").write_bytes(model.SerializeToString())
    return path


def _why_not_asked(model: OnnxModel, node: Node, device: Device) -> str | None:
    # Providers know such a node by its name alone, so a function of that name in any domain passes for one.
    if any(op.rpartition(":")[2] == "EPContext" for op in model.operators_in(node.name)):
        return "it was not asked, since an EPContext node makes a provider load a file or a binary"
    inputs = [model.graph.tensors[name] for name in node.inputs]
    if any(tensor.kind == "tensor" and not tensor.dtype for tensor in inputs):
        return "it was not asked, since the type of an input is unknown: give it with --tensor-type"
    if short_name(device.runtime.provider) == "qnn" and any(0 in (tensor.shape or ()) for tensor in inputs):
        return "it was not asked, since QNN loads a piece that has an empty input, and then fails to run it"
    return None


def _piece_of(graph: Graph, nodes: Sequence[Node], target: Target) -> Piece:
    """A piece of any set of nodes, which need not be connected."""
    names = dict.fromkeys(node.name for node in nodes)
    made = dict.fromkeys(name for node in nodes for name in node.outputs)
    read = dict.fromkeys(name for node in nodes for name in node.inputs)
    wanted = {*graph.outputs, *(name for node in graph.nodes if node.name not in names for name in node.inputs)}
    inputs, outputs = (name for name in read if name not in made), filter(wanted.__contains__, made)
    return Piece(_PIECE_FILE, tuple(names), tuple(inputs), tuple(outputs), target)


def _fault(nodes: Sequence[Node], report: LoadReport, must_take_all: bool) -> str | None:
    """What went wrong, if the report names no node for it."""
    if report.failure:
        return f"loading fails: {report.failure}"
    if report.declined and (must_take_all or not report.took_any) and not _reasons_by_node(nodes, report):
        made = report.declined[0]
        return f"onnxruntime turns it into other nodes, and {made.op} stays on the CPU. {_reason(made)}"
    return None


def _lone_conversions(nodes: Sequence[Node], declined: Mapping[str, str]) -> list[Node]:
    """The Q and DQ nodes that may have been declined only because no node beside them was taken.

    QNN drops such a partition. A rewrite may give them a neighbour, so the check of the pieces decides.
    """
    if len(declined) == len(nodes):
        return []
    taken = {name for node in nodes if node.name not in declined for name in (*node.inputs, *node.outputs)}
    return [
        node
        for node in nodes
        if node.op in QUANTIZE + DEQUANTIZE
        and declined.get(node.name) == ""
        and taken.isdisjoint((*node.inputs, *node.outputs))
    ]


def _reasons_by_node(nodes: Sequence[Node], report: LoadReport) -> dict[str, str]:
    """The reason for each planning node that the report names, by itself or by a member of its quantized unit.

    A DequantizeLinear that several units share is declined if any one of them is, so it counts against none.
    """
    uses = Counter(member.name for node in nodes for member in node.members)
    owners = {(each.name, each.op): node for node in nodes for each in node.members if uses[each.name] == 1}
    owners |= {(node.name, node.op): node for node in nodes}
    blamed: dict[str, str] = {}
    for declined in report.declined:
        node = owners.get((declined.name, declined.op)) or owners.get((name_in_model(declined.name), declined.op))
        # A unit's own operator has the best reason.
        if node and (declined.op == node.op or not blamed.get(node.name)):
            blamed[node.name] = _reason(declined)
    return blamed if report.took_any or len(nodes) == 1 else {node.name: "" for node in nodes} | blamed


def _reason(declined: DeclinedNode) -> str:
    """The provider's reason without the node's name, so that equal reasons can be grouped."""
    return _one_line(declined.reason.replace(f" `{declined.name}`", ""))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))[:MAX_REASON].rstrip(".")
