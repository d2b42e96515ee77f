"""Writes a plan's pieces and its `problem.json`."""

import hashlib
from pathlib import Path

from partita.basics.progress import Progress
from partita.bundles.problem_file import dump_problem, problem_file_of
from partita.modelgraph.model import Written
from partita.modelgraph.model_writer import write_pieces
from partita.planning.plan import Plan, PlannedSubgraph, joined_variants
from partita.planning.ports import pieces_of
from partita.planning.variants.variant import Planned, PlannedModel
from partita.runtime.runtime_settings import Runtime
from partita.runtime.session_config import session_config


def write_files(planned: Planned, folder: Path, progress: Progress) -> Plan:
    """Write all but `plan.json`, and give the plan with what it must say of them."""
    progress("writing", None)
    models = [(each.model, pieces_of(each.problem, each.solution.layout, each.plan)) for each in planned.variants]
    written = write_pieces(models, folder, progress)
    plan = joined_variants([_with_files(each, written, folder) for each in planned.variants])
    return plan.model_copy(update={"warnings": [*plan.warnings, *written.warnings]})


def _with_files(planned: PlannedModel, written: Written, folder: Path) -> Plan:
    plan, record = planned.plan, dump_problem(planned.problem)
    (folder / problem_file_of(plan)).write_bytes(record)
    runtimes = {instance.name: instance.runtime for instance in plan.instances}
    update = {
        "subgraphs": [_with_piece(each, runtimes[each.device], written) for each in plan.subgraphs],
        "data_files": [name for names in written.data_files.values() for name in names],
        "sha256": {**written.sha256, problem_file_of(plan): hashlib.sha256(record).hexdigest()},
    }
    return plan.model_copy(update=update)


def _with_piece(subgraph: PlannedSubgraph, runtime: Runtime, written: Written) -> PlannedSubgraph:
    if subgraph.file is None:
        return subgraph
    update = {
        "data_files": list(written.data_files.get(subgraph.file, ())),
        "session_config": session_config(runtime, written.faulty_optimizers[subgraph.file]),
    }
    return subgraph.model_copy(update=update)
