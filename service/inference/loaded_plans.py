"""A worker's executors, of which it keeps the most recently used. Only workers import this."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from partita.basics.errors import InputError, PartitaError
from partita.bundles.bundle import read_plan
from partita.execution.context_nodes import context_files
from partita.execution.executor import Executor
from partita.execution.piece_settings import piece_settings
from partita.execution.run_settings import device_names, planned_runtimes, steps_in_flight
from partita.planning.plan import Plan, PlannedSubgraph
from partita.runtime.provider_options import options_for

# The most threads that one plan may start. It is far above any useful number, and below the usual limits of a process.
MAX_THREADS = 4096


@dataclass(frozen=True, slots=True)
class LoadedPlan:
    executor: Executor
    size: int
    max_calls: int
    """How many requests to overlap. A pipeline gets one more than it runs, so it stays full while a reply is sent."""
    last_request: float = 0
    """When its latest request started, by `time.monotonic`."""


# The loaded plans by bundle, least recently used first. This needs no lock: a worker's calls overlap only if they are
# for one plan, and only its main thread loads any.
_loaded: dict[Path, LoadedPlan] = {}


def loaded_plan(
    bundle: Path,
    size: int,
    max_plans: int,
    max_bytes: int,
    provider_option: Sequence[str],
    in_use: Collection[Path] = (),
) -> LoadedPlan:
    """Returns the bundle's executor, and loads it if need be, after unloading the least recently used to make room.

    A bundle's `size` on disk is the estimate of its memory. Bundles that sequences have `in_use` are not unloaded.
    """
    if bundle not in _loaded:
        plan = read_plan(bundle)
        check_threads(plan)
        runtimes = planned_runtimes(plan, None)
        check_not_compiled(bundle, [each for each in plan.all_subgraphs if not runtimes[each.device].is_cpu])
        room = max_bytes - size
        while _loaded and (len(_loaded) >= max_plans or sum(each.size for each in _loaded.values()) > room):
            if (unused := next((each for each in _loaded if each not in in_use), None)) is None:
                message = "Other plans have open sequences, and leave no room to load this one. Try again later."
                raise PartitaError("sequences-full", f"{message} --loaded-plans and --worker-memory set the room.")
            close_plan(unused)
        options = options_for(device_names(plan), provider_option)
        # Warnings are not logged here, since each reply carries them.
        executor = Executor.open(bundle, provider_option=options, on_warning=lambda text: None)
        running = steps_in_flight(plan) if plan.state else executor.in_flight
        _loaded[bundle] = LoadedPlan(executor, size, running + (running > 1))
    _loaded[bundle] = replace(_loaded.pop(bundle), last_request=time.monotonic())
    return _loaded[bundle]


def last_request(bundle: Path) -> float:
    """When the latest request for a loaded plan started."""
    return _loaded[bundle].last_request


def close_plan(bundle: Path) -> None:
    if bundle in _loaded:
        _loaded.pop(bundle).executor.close()


def check_not_compiled(bundle: Path, subgraphs: Sequence[PlannedSubgraph]) -> None:
    """Refuses EPContext nodes in these. Every model here was uploaded, and a provider would run their binaries."""
    for subgraph in subgraphs:
        if subgraph.file and context_files(bundle / subgraph.file) is not None:
            message = (
                "The model has an EPContext node, and a server runs no uploaded binary on a provider. "
                "Upload the model as it was before it was compiled."
            )
            raise InputError("untrusted-context", message, "model")


def check_threads(plan: Plan) -> None:
    """Refuses too many threads. Pieces have their own pools, so a devices file could use up all of the machine's."""
    asked = {instance.name: instance.runtime.threads or 1 for instance in plan.instances}
    pieces = zip(plan.all_subgraphs, piece_settings(plan), strict=True)
    threads = sum(asked[subgraph.device] - 1 for subgraph, settings in pieces if settings.has_pool)
    if threads > MAX_THREADS:
        message = f"The plan's pieces ask for {threads:,} threads in all, and the server allows {MAX_THREADS:,}."
        raise InputError("too-many-threads", f"{message} Lower runtime.threads.", "devices")
