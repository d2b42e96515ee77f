"""How much of the machine an instance on the CPU takes.

Its threads over the cores is the least. Cores may be two threads of one physical core, or share a cache, memory or a
host with others, so it is measured where that can matter: copies of the model that fill the machine run at once.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from partita.devices.spec import DeviceList
from partita.devices.table_builder import rounded
from partita.execution.profiler.stopwatch import slowdown_at_once
from partita.execution.profiler.trial_bundles import CustomOps, TrialBundle
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import usable_cores

_MOST_BYTES_OF_COPIES = 2**30
# Separate cores give up to this, since the slower of two times is above their median.
_NOTICEABLE = 1.2


def could_crowd(devices: DeviceList, runtimes: Mapping[str, Runtime]) -> bool:
    """Whether several instances on the CPU have threads for over half of the cores."""
    on_cpu = [(device.count, runtime) for device in devices.devices if (runtime := runtimes[device.name]).is_cpu]
    threads = sum(count * (runtime.threads or 1) for count, runtime in on_cpu)
    return sum(count for count, _ in on_cpu) > 1 and 2 * threads > usable_cores()


def least_share(runtime: Runtime) -> float:
    return min(1.0, (runtime.threads or 1) / usable_cores())


def measured_share(
    runtime: Runtime, uncut: TrialBundle, feed: Mapping[str, Any], custom_ops: CustomOps, seconds: float
) -> float:
    """The share at which the simulator slows the copies down as much as the machine did."""
    copies = usable_cores() // (runtime.threads or 1)
    if copies < 2 or copies * uncut.plan.instances[0].peak_bytes > _MOST_BYTES_OF_COPIES:
        return least_share(runtime)
    with ExitStack() as stack:
        executors = [stack.enter_context(uncut.open(runtime, custom_ops)) for _ in range(copies)]
        slowdown = slowdown_at_once([partial(each.run, feed) for each in executors], seconds)
    return min(1.0, rounded(slowdown / copies)) if slowdown > _NOTICEABLE else least_share(runtime)
