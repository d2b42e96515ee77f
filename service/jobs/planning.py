"""What a planning worker does with an order, and what the server keeps about the result."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from execution.plan_reading import files_of
from partitioners.options import Objective
from partitioners.plan import Predicted
from service.jobs.orders import Order
from service.jobs.worker import report_progress
from service.partitioning import partition_into

WARM_MODULES = (__name__, "modelgraph.onnx_model.reading")


class PlanOutline(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    model_name: str
    """The uploaded file's name, if it had one."""
    partitioner: str
    objective: Objective
    instances: list[str]
    subgraphs: int
    predicted: Predicted
    runnable: bool
    """False for a JSON graph."""


class PlanFacts(BaseModel):
    """Kept in the index, so that listing and downloading never read a plan."""

    outline: PlanOutline
    subgraph_files: list[str | None]
    files: list[str]


def plan_order(order: Order, folder: Path) -> tuple[str, str]:
    """Makes `folder`, with the bundle in it. Gives the plan's id, and its `PlanFacts` as JSON."""
    folder.mkdir()
    plan = partition_into(order.request(), folder, report_progress)
    outline = PlanOutline(
        model_name=order.model_name,
        partitioner=plan.partitioner,
        objective=plan.objective,
        instances=[instance.name for instance in plan.instances],
        subgraphs=len(plan.subgraphs),
        predicted=plan.predicted,
        runnable=all(subgraph.file for subgraph in plan.subgraphs),
    )
    pieces = [subgraph.file for subgraph in plan.subgraphs]
    return plan.id, PlanFacts(outline=outline, subgraph_files=pieces, files=files_of(plan)).model_dump_json()
