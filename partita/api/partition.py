"""Splits a model between devices."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Unpack

from pydantic import Field

from partita.analysis.gates.gate_checks import GateResult, check_gates, refuse_bad_gates
from partita.analysis.gates.gate_options import Gates
from partita.analysis.gates.gate_reports import junit_without_plan, junit_xml, markdown_summary, markdown_without_plan
from partita.analysis.summary import summary
from partita.api.argument_types import AnyDevices, AnyModel, AnyPath
from partita.api.arguments import as_path, job, known_keywords
from partita.api.keywords import AnyPartitioner, PartitionKeywords, parse_keywords, request_of
from partita.api.request import PartitionRequest, partition_into
from partita.basics.errors import InputError, PartitaError
from partita.basics.output_files import atomic_file
from partita.basics.progress import Progress, no_progress
from partita.basics.records import Result
from partita.bundles.bundle import read_plan
from partita.bundles.staged_output import staged_bundle
from partita.planning.plan import Plan


class PlanResult(Plan, Result):
    def text(self, with_warnings: bool = True) -> str:
        return summary(self, with_warnings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.model_dump() == other.model_dump()


class GatedPlan(PlanResult):
    """A plan with its gates' results. They are no part of `plan.json`, so it equals the stored plan."""

    gates: list[GateResult] = Field([], exclude=True)

    @property
    def ok(self) -> bool:
        return all(gate.passed for gate in self.gates)


@job
def partition(
    model: AnyModel,
    devices: AnyDevices,
    *,
    partitioner: AnyPartitioner | None = None,
    out: AnyPath | None = None,
    junit: AnyPath | None = None,
    markdown: AnyPath | None = None,
    server: str | None = None,
    progress: Progress = no_progress,
    **options: Unpack[PartitionKeywords],
) -> GatedPlan:
    """Plans `model` on `devices`, and writes the bundle to `out`, a folder or a .zip, if that is given.

    The options are the flags of `partita partition`: `dim={"batch": 1}` is `--dim batch=1`. A failed gate makes the
    result's `ok` false.
    """
    try:
        keywords = known_keywords(options, PartitionKeywords)
        with request_of(model, devices, keywords, partitioner) as request:
            # Read before planning, since the baseline may be the plan that this one replaces.
            gates = parse_keywords(Gates, keywords, "The gates")
            check_gates_fit(gates, request)
            plan = _plan(request, None if out is None else as_path(out, "out"), server, progress)
        results = check_gates(plan, gates)
    except PartitaError as error:
        # Otherwise CI would show the reports of an earlier run that passed.
        with suppress(PartitaError, OSError):
            _write(junit, "junit", partial(junit_without_plan, error))
            _write(markdown, "markdown", partial(markdown_without_plan, error))
        raise
    _write(junit, "junit", partial(junit_xml, plan, results))
    _write(markdown, "markdown", partial(markdown_summary, plan, results))
    return GatedPlan(**dict(plan), gates=results)


@job
def load_plan(bundle: AnyPath) -> PlanResult:
    """The plan in a bundle's folder or .zip, or in a `plan.json`."""
    return PlanResult(**dict(read_plan(as_path(bundle, "bundle"))))


def check_gates_fit(gates: Gates, request: PartitionRequest) -> None:
    """Refuses, before any planning, gates that don't fit the request's devices or each other."""
    names = {name for device in request.devices.devices for name in (device.name, *device.instance_names)}
    refuse_bad_gates(gates, names)


def _plan(request: PartitionRequest, out: Path | None, server: str | None, progress: Progress) -> Plan:
    if not server:
        with staged_bundle(out) if out else nullcontext() as folder:
            return partition_into(request, folder, progress)
    if request.own_strategy:
        raise InputError("bad-option", "A server runs only the strategies installed on it. Give a name.", "partitioner")
    if request.provider_options.by_device:
        message = "A server takes provider options only from its own command line. Give them to `partita serve`."
        raise InputError("bad-option", message, "provider_option")
    # httpx takes as long to import as a small graph takes to plan.
    from partita.api.client.remote_job import partition_on_server

    with staged_bundle(out) if out else tempfile.TemporaryDirectory(prefix="partita-") as target:
        return partition_on_server(server, request, Path(str(target)), progress)


def _write(path: AnyPath | None, field: str, render: Callable[[], str]) -> None:
    if path is not None:
        with atomic_file(as_path(path, field)) as file:
            file.write(render().encode())
