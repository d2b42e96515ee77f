"""Loads a bundle's pieces into this process."""

from dataclasses import replace
from functools import partial
from typing import Any

from partita.bundles.bundle import Bundle
from partita.execution.engine import Engine, EngineOptions
from partita.execution.loaded_piece import LoadedPiece
from partita.execution.residence import keeping_state, wirings_of
from partita.execution.run_settings import (
    check_compiled,
    crowded_subgraphs,
    default_threads,
    instances_that_keep_memory,
    with_threads,
)
from partita.execution.scheduler import Scheduler
from partita.execution.tasks import Task, tasks_of
from partita.runtime.providers import device_memory
from partita.runtime.sessions import keep_memory, never_spin, usable_cores


def local_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    plan = bundle.plan
    check_compiled(plan.instances, options.runtimes)
    threads = default_threads(plan, usable_cores(), options.in_flight, options.overlapped)
    options = replace(options, runtimes=with_threads(options.runtimes, threads))
    keeping, variants = instances_that_keep_memory(plan), list[list[Task]]()
    for variant in bundle.by_variant().values():
        variants.append(_tasks(variant, sum(map(len, variants)), options, keeping))
    return Scheduler(variants, len(plan.outputs), options.record, len(plan.state))


def _tasks(bundle: Bundle, first: int, options: EngineOptions, keeping: set[str]) -> list[Task]:
    """For one variant, whose pieces are numbered from `first`."""
    plan, runtimes, libraries = bundle.plan, options.runtimes, options.custom_ops
    crowded = crowded_subgraphs(plan, runtimes, usable_cores(), options.in_flight) if options.overlapped else set()
    with_memory = {name for name, runtime in runtimes.items() if device_memory(runtime.provider)}
    wirings = keeping_state(plan, wirings_of(plan, with_memory), with_memory)

    def adjust(number: int, session_options: Any) -> None:
        if plan.subgraphs[number].device in keeping:
            keep_memory(session_options)
        if number in crowded:
            never_spin(session_options)

    pieces = [
        LoadedPiece(
            first + number,
            each,
            bundle.folder / str(each.file),
            runtimes[each.device],
            libraries,
            partial(adjust, number),
            wirings[number],
        )
        for number, each in enumerate(plan.subgraphs)
    ]
    lanes = {name: lane if options.overlapped else 0 for lane, name in enumerate(runtimes)}
    return tasks_of(plan, pieces, wirings, lanes)
