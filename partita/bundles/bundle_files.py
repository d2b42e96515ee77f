"""Writes a plan's pieces and its `problem.json`."""

import hashlib
from pathlib import Path

from partita.basics.progress import Progress
from partita.bundles.problem_file import PROBLEM_FILE, dump_problem
from partita.planning.plan import Plan
from partita.planning.planner import Planned
from partita.planning.ports import pieces_of


def write_files(planned: Planned, folder: Path, progress: Progress) -> Plan:
    """Write all but `plan.json`, and give the plan with what it must say of them."""
    progress("writing", None)
    problem, plan = planned.problem, planned.plan
    pieces = pieces_of(problem, planned.solution.layout, plan)
    written = planned.model.write_pieces(pieces, folder, progress)
    record = dump_problem(problem)
    (folder / PROBLEM_FILE).write_bytes(record)
    data = {file: list(names) for file, names in written.data_files.items()}
    update = {
        "subgraphs": [each.model_copy(update={"data_files": data.get(each.file or "", [])}) for each in plan.subgraphs],
        "data_files": sorted({name for names in data.values() for name in names}),
        "sha256": dict(sorted({**written.sha256, PROBLEM_FILE: hashlib.sha256(record).hexdigest()}.items())),
        "warnings": [*plan.warnings, *written.warnings],
    }
    return plan.model_copy(update=update)
