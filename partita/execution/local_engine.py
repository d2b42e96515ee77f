"""Loads a bundle's pieces into this process."""

from partita.bundles.bundle import Bundle
from partita.execution.engine import Engine, EngineOptions
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.piece_bindings import bindings_of, with_state_on_devices
from partita.execution.piece_settings import crowded_subgraphs, piece_settings, with_threads
from partita.execution.run_settings import check_compiled
from partita.execution.scheduler import Scheduler
from partita.execution.tasks import Task, tasks_of
from partita.runtime.providers import device_memory
from partita.runtime.sessions import usable_cores


def local_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    plan, cores = bundle.plan, usable_cores()
    check_compiled(plan.instances, options.runtimes)
    runtimes = with_threads(plan, options.runtimes, cores, options.in_flight, options.overlapped)
    crowded = crowded_subgraphs(plan, runtimes, cores, options.in_flight) if options.overlapped else set()
    settings = piece_settings(plan, crowded, options.is_seeded)
    with_memory = {name for name, runtime in runtimes.items() if device_memory(runtime.provider)}
    lanes = {name: lane if options.overlapped else 0 for lane, name in enumerate(runtimes)}
    variants: list[list[Task]] = []
    for variant in plan.by_variant().values():
        bindings = with_state_on_devices(variant, bindings_of(variant, with_memory), with_memory)
        first = sum(map(len, variants))
        pieces = [
            LoadedPiece(number, each, bundle.folder, runtimes[each.device], settings[number], options.custom_ops, own)
            for number, (each, own) in enumerate(zip(variant.subgraphs, bindings, strict=True), first)
        ]
        variants.append(tasks_of(variant, pieces, bindings, lanes))
    return Scheduler(variants, len(plan.outputs), options.record, len(plan.state))
