"""What a planning worker does with a request, and what the server keeps about the plan."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from partita.api.request import partition_into
from partita.bundles.plan_file import files_of
from partita.planning.objective import Objective
from partita.planning.plan import Predicted
from partita.service.jobs.checked_requests import CheckedRequest
from partita.service.jobs.plan_sizes import PlanSizes, sizes_of
from partita.service.workers.worker import report_progress


class PlanOutline(BaseModel):
    """What the list of plans shows about each."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    model_name: str
    """The uploaded file's name, if it had one."""
    partitioner: str
    objective: Objective
    instances: list[str]
    subgraphs: int
    predicted: Predicted
    runnable: bool
    """Whether the plan can be run. One of a JSON graph can't."""
    sizes: PlanSizes | None
    """The sizes that the plan was made for. It is null only if the plan's file couldn't be read."""


class PlanMetadata(BaseModel):
    """What the index keeps about a plan, so that listing and downloading never parse one.

    A change needs a migration.
    """

    outline: PlanOutline
    subgraph_files: list[str | None]
    files: list[str]
    has_state: bool


def prepare_to_plan() -> None:
    """A planning worker's first call, so that no request waits for an import."""
    import partita.modelgraph.onnx_model.onnx_reader  # noqa: F401


def plan_request(checked: CheckedRequest, folder: Path) -> tuple[str, str]:
    """Creates `folder` and writes the bundle into it. It returns the plan's id, and its `PlanMetadata` as JSON."""
    folder.mkdir()
    plan = partition_into(checked.request(), folder, report_progress)
    outline = PlanOutline(
        model_name=checked.model_name,
        partitioner=plan.partitioner,
        objective=plan.objective,
        instances=[instance.name for instance in plan.instances],
        subgraphs=len(plan.subgraphs),
        predicted=plan.predicted,
        runnable=all(subgraph.file for subgraph in plan.subgraphs),
        sizes=sizes_of(plan),
    )
    pieces = [subgraph.file for subgraph in plan.subgraphs]
    return plan.id, PlanMetadata(
        outline=outline, subgraph_files=pieces, files=files_of(plan), has_state=bool(plan.state)
    ).model_dump_json()
