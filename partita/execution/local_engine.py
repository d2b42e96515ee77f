"""Loads a bundle's pieces into this process."""

from collections.abc import Sequence
from dataclasses import replace

from partita.bundles.bundle import Bundle
from partita.execution.engine import Engine, EngineOptions
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_settings import PieceSettings, crowded_subgraphs, piece_settings, with_threads
from partita.execution.residence import keeping_state, wirings_of
from partita.execution.run_settings import check_compiled
from partita.execution.scheduler import Scheduler
from partita.execution.tasks import Task, tasks_of
from partita.runtime.providers import device_memory
from partita.runtime.sessions import usable_cores


def local_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    plan, cores = bundle.plan, usable_cores()
    check_compiled(plan.instances, options.runtimes)
    runtimes = with_threads(plan, options.runtimes, cores, options.in_flight, options.overlapped)
    crowded = {
        position: crowded_subgraphs(variant, runtimes, cores, options.in_flight)
        for position, variant in enumerate(plan.by_variant().values())
        if options.overlapped
    }
    settings, variants = piece_settings(plan, crowded), list[list[Task]]()
    for variant in bundle.by_variant().values():
        variants.append(_tasks(variant, sum(map(len, variants)), replace(options, runtimes=runtimes), settings))
    return Scheduler(variants, len(plan.outputs), options.record, len(plan.state))


def _tasks(bundle: Bundle, first: int, options: EngineOptions, settings: Sequence[PieceSettings]) -> list[Task]:
    """For one variant, whose pieces are numbered from `first`."""
    plan, runtimes = bundle.plan, options.runtimes
    with_memory = {name for name, runtime in runtimes.items() if device_memory(runtime.provider)}
    wirings = keeping_state(plan, wirings_of(plan, with_memory), with_memory)
    pieces = [
        LoadedPiece(
            number,
            each,
            bundle.folder / str(each.file),
            runtimes[each.device],
            options.custom_ops,
            settings[number].adjust,
            wiring,
            settings[number].slow_fusions,
        )
        for number, (each, wiring) in enumerate(zip(plan.subgraphs, wirings, strict=True), first)
    ]
    lanes = {name: lane if options.overlapped else 0 for lane, name in enumerate(runtimes)}
    return tasks_of(plan, pieces, wirings, lanes)
