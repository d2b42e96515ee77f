"""How much of the machine an instance on the CPU takes.

It takes at least its threads divided by the cores. It can take more, since cores may be two threads of one physical
core, or share a cache, memory or a host. Where that can matter, copies of the model that fill the machine are timed.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from partita.devices.table_builder import rounded
from partita.execution.profiler.profiling_bundles import CustomOps, ProfilingBundle
from partita.execution.profiler.stopwatch import slowdown_at_once
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import usable_cores

# Copies that need more memory than this are not loaded, and the share is then not measured.
_MOST_BYTES_OF_COPIES = 2**30
# A smaller slowdown may be a passing state of the machine, which the table should not keep.
_NOTICEABLE = 1.2


def core_share(
    runtime: Runtime,
    instances: int,
    uncut: ProfilingBundle,
    feed: Mapping[str, Any],
    custom_ops: CustomOps,
    seconds: float,
) -> float | None:
    """The share at which the simulator slows copies down as much as the machine does."""
    if not runtime.is_cpu:
        return None
    threads, cores = runtime.threads or 1, usable_cores()
    least, copies = min(1.0, threads / cores), cores // threads
    could_crowd = min(instances, copies) > 1 and 2 * instances * threads > cores
    if not could_crowd or copies * uncut.plan.instances[0].peak_bytes > _MOST_BYTES_OF_COPIES:
        return least
    with ExitStack() as stack:
        executors = [stack.enter_context(uncut.open(runtime, custom_ops)) for _ in range(copies)]
        slowdown = slowdown_at_once([partial(each.run, feed) for each in executors], seconds)
    return min(1.0, rounded(slowdown / copies)) if slowdown > _NOTICEABLE else least
