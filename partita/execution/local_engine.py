"""Loads a bundle's pieces into this process."""

from itertools import chain, islice

from partita.basics.heap import trim_heap
from partita.bundles.bundle import Bundle
from partita.execution.engine import Engine, EngineOptions
from partita.execution.loaded_piece import LoadedPiece, load_pieces
from partita.execution.outsized_requests import OutsizedRequests
from partita.execution.piece_bindings import bindings_of, with_state_on_devices
from partita.execution.piece_settings import crowded_subgraphs, piece_settings, with_threads
from partita.execution.run_settings import check_compiled, instance_named
from partita.execution.scheduler import Scheduler
from partita.execution.tasks import tasks_of
from partita.runtime.runtime_settings import device_memory
from partita.runtime.sessions import usable_cores


def local_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    plan, cores = bundle.plan, usable_cores()
    check_compiled(plan.instances, options.runtimes)
    runtimes = with_threads(plan, options.runtimes, cores, options.in_flight, options.overlapped)
    crowded = crowded_subgraphs(plan, runtimes, cores, options.in_flight) if options.overlapped else set()
    settings = piece_settings(plan, crowded, options.is_seeded, options.keeps_limits)
    with_memory = {name for name, runtime in runtimes.items() if device_memory(runtime.provider)}
    lanes = {name: lane if options.overlapped else 0 for lane, name in enumerate(runtimes)}
    variants = plan.by_variant().values()
    by_variant = [with_state_on_devices(each, bindings_of(each, with_memory), with_memory) for each in variants]
    bindings, subgraphs = dict(enumerate(chain.from_iterable(by_variant))), plan.all_subgraphs
    pieces: dict[int, LoadedPiece] = {}
    for name, runtime in runtimes.items():
        instance = instance_named(plan, name)
        own = {number: each for number, each in enumerate(subgraphs) if each.device == name}
        pieces |= load_pieces(instance, own, bundle.folder, runtime, settings, options.custom_ops, bindings)
    # Loading frees each weight's parsed form, and every copy that an optimizer replaced.
    trim_heap()
    in_order = (pieces[number] for number in range(len(subgraphs)))
    tasks = [
        tasks_of(variant, list(islice(in_order, len(own))), own, lanes)
        for variant, own in zip(variants, by_variant, strict=True)
    ]
    return Scheduler(tasks, list(map(OutsizedRequests, variants)), len(plan.outputs), options.record, len(plan.state))
