"""Saves what the devices' providers answer about a model, and what the check of accuracy finds, as a devices file."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Unpack

from pydantic import Field

from partita.analysis.accuracy_text import accuracy_lines
from partita.api.argument_types import AnyDevices, AnyModel, AnyPath
from partita.api.arguments import as_path, job, known_keywords, paths_among
from partita.api.keywords import AnyPartitioner, PlanningKeywords, request_of
from partita.api.request import planner_for
from partita.asking.saved_answers import devices_yaml, with_saved_answers
from partita.basics.errors import InputError, printable
from partita.basics.output_files import atomic_file, check_out
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Record, Result
from partita.basics.text_tables import text_table
from partita.devices.answers import Answers
from partita.devices.spec import Device, DeviceList
from partita.planning.plan import Accuracy
from partita.planning.variants.variant import Planned


class Probed(Record):
    provider: str
    version: str
    accepted_nodes: int
    refused_nodes: int
    pieces: int
    """The plan's subgraphs on the device, each of which loaded with the CPU forbidden."""


class ProbeResult(Result):
    devices: list[dict[str, Any]] = Field(exclude=True)
    """The devices with their answers and findings, as the file holds them. `partition` takes them as its `devices`."""
    out: str | None
    answers: dict[str, Probed]
    """A summary of each device's answers, by the device's name."""
    accuracy: Accuracy | None = None
    """That of the plan that was made while asking."""
    accuracy_notes: list[str] = Field([], exclude=True)
    warnings: list[str]
    """The warnings of the plan that was made while asking."""

    def text(self) -> str:
        rows = [["device", "provider", "accepted nodes", "refused nodes", "pieces loaded"]]
        for name, each in self.answers.items():
            counts = (each.accepted_nodes, each.refused_nodes, each.pieces)
            rows.append([name, f"{each.provider} {each.version}", *(f"{count:,}" for count in counts)])
        table = [text_table(rows)] if self.answers else []
        wrote = [f"Wrote {printable(self.out)}. Plan with it by --devices."] if self.out else []
        return "".join(f"{line}\n" for line in (*table, *self.accuracy_notes, *wrote))


@job
def probe(
    model: AnyModel,
    devices: AnyDevices,
    *,
    out: AnyPath | None = None,
    partitioner: AnyPartitioner | None = None,
    progress: Progress = no_progress,
    **options: Unpack[PlanningKeywords],
) -> ProbeResult:
    """Plans as `partition` does, and keeps the providers' answers and the findings on accuracy.

    A device is asked if it has `ask_provider`, or the answers of an earlier probe. The devices file goes to `out`,
    if given.
    """
    if target := None if out is None else as_path(out, "out"):
        check_out(target, paths_among(model, devices))
    with (
        request_of(model, devices, known_keywords(options, PlanningKeywords), partitioner) as given,
        atomic_file(target) if target else nullcontext() as file,
    ):
        asked = [each.model_copy(update={"ask_provider": each.is_answered}) for each in given.devices.devices]
        checks_accuracy = given.options["min_sqnr_db"] is not None and any(device.narrows for device in asked)
        if not (checks_accuracy or any(device.ask_provider for device in asked)):
            message = (
                "No device has a provider to ask, or accuracy to check. Give one ask_provider: true in place of its "
                "ops, or give it computes_in and leave --min-sqnr-db at a number."
            )
            raise InputError("bad-devices", message, "devices")
        request = replace(given, devices=DeviceList(devices=asked).without_findings())
        strategy, read = request.partitioner(), request.read(progress)
        if not read.graph.runnable:
            raise InputError("not-runnable", "A JSON graph can't be probed. Give an ONNX model.", "model")
        with planner_for(request, read, progress, by_signature=True) as plan:
            planned = plan(request, strategy, progress)
        listed = with_saved_answers(planned.devices)
        if file:
            file.write(devices_yaml(listed))
    probed = {each.name: _probed(planned, each, each.answers) for each in planned.devices.devices if each.answers}
    return ProbeResult(
        devices=listed,
        out=str(target) if target else None,
        answers=probed,
        accuracy=planned.plan.accuracy,
        accuracy_notes=list(accuracy_lines(planned.plan)),
        warnings=planned.plan.warnings,
    )


def _probed(planned: Planned, device: Device, answers: Answers) -> Probed:
    accepted, nodes = set(answers.accepted), [node for part in planned.variants for node in part.problem.nodes]
    return Probed(
        provider=answers.provider,
        version=answers.version,
        accepted_nodes=sum(node.signature in accepted for node in nodes),
        refused_nodes=sum(node.signature in answers.refused for node in nodes),
        pieces=sum(
            each.subgraphs for part in planned.variants for each in part.plan.instances if each.device == device.name
        ),
    )
