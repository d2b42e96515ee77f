"""A worker's executors, of which it keeps the most recently used. Only workers import this."""

from pathlib import Path

from partita.basics.errors import InputError
from partita.bundles.bundle import read_plan
from partita.execution.executor import Executor
from partita.planning.plan import Plan

MAX_THREADS = 4096

# By bundle, the least recently used first: its executor and its size.
_loaded: dict[Path, tuple[Executor, int]] = {}


def executor_for(bundle: Path, size: int, most_plans: int, most_bytes: int) -> Executor:
    """Makes room before it loads. A bundle's size stands for its memory."""
    if bundle not in _loaded:
        _check_threads(read_plan(bundle))
        while _loaded and (len(_loaded) >= most_plans or size + sum(each for _, each in _loaded.values()) > most_bytes):
            _loaded.pop(next(iter(_loaded)))[0].close()
    _loaded[bundle] = _loaded.pop(bundle) if bundle in _loaded else (Executor.open(bundle), size)
    return _loaded[bundle][0]


def _check_threads(plan: Plan) -> None:
    """Each piece has its own pool, so a devices file could use up the threads of the whole machine."""
    asked = {instance.name: instance.runtime.threads or 1 for instance in plan.instances}
    threads = sum(asked[subgraph.device] - 1 for subgraph in plan.subgraphs)
    if threads > MAX_THREADS:
        message = f"The plan's pieces ask for {threads:,} threads in all, and the server allows {MAX_THREADS:,}."
        raise InputError("too-many-threads", f"{message} Lower runtime.threads.", "devices")
