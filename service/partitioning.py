"""The main use case, behind both doors: read, plan, write."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from devices.cost_tables import CostLayers
from devices.loading import check_operators
from devices.pricing import price_graph
from devices.spec import DeviceList
from execution.plan_reading import PLAN_FILE
from modelgraph.errors import InputError
from modelgraph.graph import Graph
from modelgraph.model import MAX_NODES, Model, Piece
from modelgraph.progress import Progress, no_progress
from modelgraph.reading import read_model
from partitioners.contract import ModelPartitioner
from partitioners.plan import Plan
from partitioners.planning import Solution, plan_of, solve
from partitioners.problem import Problem
from partitioners.problem_file import PROBLEM_FILE, dump_problem
from partitioners.registry import find_strategy
from service.identity import request_id, result_id
from service.options import Options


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


@dataclass(frozen=True)
class Planned:
    model: Model
    """The one that `problem` is about: rewritten, if the request asked for that and it helped."""
    problem: Problem
    solution: Solution
    plan: Plan
    """It has no id or hashes yet."""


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
        from modelgraph.onnx_model.model import OnnxModel
        from service.rewriting.choosing import plan_with_rewrites

        assert isinstance(model, OnnxModel)
        return plan_with_rewrites(request, model, partitioner, progress)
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
