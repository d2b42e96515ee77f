"""The main use case, behind both doors: read, plan, write."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from partita.api.options import Options
from partita.api.plan_id import request_id, result_id
from partita.basics.errors import InputError
from partita.basics.progress import Progress, no_progress
from partita.bundles.plan_file import PLAN_FILE
from partita.bundles.problem_file import PROBLEM_FILE, dump_problem
from partita.devices.cost_tables import CostLayers
from partita.devices.devices_file import check_operators
from partita.devices.node_prices import price_graph
from partita.devices.spec import DeviceList
from partita.modelgraph.graph import Graph
from partita.modelgraph.model import MAX_NODES, Model, Piece
from partita.modelgraph.model_reader import read_model
from partita.partitioners.registry import find_strategy
from partita.planning.contract import ModelPartitioner
from partita.planning.plan import Plan
from partita.planning.planner import Planned, plan_of, solve
from partita.planning.problem import Problem


@dataclass(frozen=True)
class PartitionRequest:
    model: Path
    devices: DeviceList
    options: Options = field(default_factory=Options)
    costs: CostLayers = field(default_factory=CostLayers)
    trusted: bool = False
    """True on the command line, where links are followed and a partitioner may be a file."""
    max_nodes: int = MAX_NODES

    def read(self, progress: Progress = no_progress) -> Model:
        progress("reading", None)
        model = read_model(self.model, self.options.for_reading(self.devices, self.max_nodes, self.trusted), progress)
        if (known := model.known_operators()) is not None:
            check_operators(self.devices, known)
        return model

    def problem(self, graph: Graph, progress: Progress = no_progress) -> Problem:
        return Problem(graph, self.devices, price_graph(graph, self.devices, self.costs), self.options, progress)

    def partitioner(self) -> ModelPartitioner:
        return find_strategy(self.options.partitioner, self.trusted).create(self.options.partitioner_option)


def partition_into(request: PartitionRequest, folder: Path, progress: Progress = no_progress) -> Plan:
    """Fill the empty `folder` with the request's bundle."""
    partitioner = request.partitioner()
    model = request.read(progress)
    planned = plan_model(request, model, partitioner, progress)
    plan = _write_files(planned, folder, progress)
    identity = request_id(model.digest, request.devices, request.options, request.costs, request.trusted)
    plan = plan.model_copy(update={"id": result_id(identity, plan) if request.options.deadline_s else identity})
    (folder / PLAN_FILE).write_bytes(plan.to_json())
    return plan


def plan_model(
    request: PartitionRequest, model: Model, partitioner: ModelPartitioner, progress: Progress = no_progress
) -> Planned:
    options = request.options
    if options.approximate and not options.rewrite:
        raise InputError("bad-option", "--approximate only widens --rewrite. Add that, or remove it.", "approximate")
    if options.rewrite and model.graph.runnable:
        # Imported here, since a JSON graph is planned without onnx.
        from partita.modelgraph.onnx_model.loaded_model import OnnxModel
        from partita.rewrites.choice.chooser import plan_with_rewrites

        assert isinstance(model, OnnxModel)
        return plan_with_rewrites(model, request.devices, request.costs, options, partitioner, progress)
    progress("planning", None)
    problem = request.problem(model.graph, progress)
    solution = solve(problem, partitioner)
    plan = plan_of(problem, partitioner.name, solution)
    if options.rewrite:
        warning = "--rewrite did nothing: the nodes of a JSON graph are never rewritten."
        plan = plan.model_copy(update={"warnings": [*plan.warnings, warning]})
    return Planned(model, problem, solution, plan)


def _write_files(planned: Planned, folder: Path, progress: Progress) -> Plan:
    """Write all but `plan.json`, and give the plan with what it must say of them."""
    progress("writing", None)
    problem, plan = planned.problem, planned.plan
    pieces = [
        Piece(
            file=subgraph.file,
            nodes=tuple(problem.nodes[node].name for node in nodes),
            inputs=tuple(dict.fromkeys(subgraph.input_names)),
            outputs=tuple(dict.fromkeys(subgraph.output_names)),
            target=problem.instances[instance].device.target,
        )
        for subgraph, (instance, nodes) in zip(plan.subgraphs, planned.solution.layout, strict=True)
        if subgraph.file
    ]
    written = planned.model.write_pieces(pieces, folder, progress)
    record = dump_problem(problem)
    (folder / PROBLEM_FILE).write_bytes(record)
    return plan.model_copy(
        update={
            "subgraphs": [
                subgraph.model_copy(update={"data_files": list(names)})
                if (names := written.data_files.get(subgraph.file or ""))
                else subgraph
                for subgraph in plan.subgraphs
            ],
            "data_files": sorted({name for names in written.data_files.values() for name in names}),
            "sha256": dict(sorted({**written.sha256, PROBLEM_FILE: hashlib.sha256(record).hexdigest()}.items())),
            "warnings": [*plan.warnings, *written.warnings],
        }
    )
