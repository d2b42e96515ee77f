"""Changes to the devices under which a problem that had no plan has one. Each is tried before it is offered."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from partita.basics.errors import PartitaError, printable
from partita.devices.spec import MAX_INSTANCES, DeviceList
from partita.planning.inputs.indexed_problem import IndexedProblem
from partita.planning.layout import Layout
from partita.planning.limits.repair import fit
from partita.planning.limits.violations import caps_of, peak_usage

# More devices or instances would find a remedy for rarer cases, and delay every error.
_MOST_DEVICES_TRIED = 3
_MOST_COUNT = 256
# An error should come quickly, so a search for one figure may pack the graph only so often. Then it is less tight.
_NODES_A_SEARCH = 100_000
_FEWEST_ROUNDS, _MOST_ROUNDS = 16, 500


def remedies(problem: IndexedProblem) -> list[str]:
    """The changes that make the problem fit, each worded like "count: 3 on npu"."""
    problem.progress("looking for limits that fit", None)
    devices = problem.devices.devices
    limited = [index for index, device in enumerate(devices) if caps_of(device)]
    found = [remedy for index in limited[:_MOST_DEVICES_TRIED] for remedy in _for_device(problem, index)]
    found += [
        f"no last_resort on {printable(devices[index].name)}"
        for index in [index for index, device in enumerate(devices) if device.last_resort][-_MOST_DEVICES_TRIED:]
        if _ChangeTester(problem).fitted({index: {"last_resort": False}})
    ]
    if found:
        return found
    no_minimum = {"min_subgraph_size": 1}
    no_limits = {name: None for device in devices for name in caps_of(device)}
    for remedy, change in (
        ("no minimum subgraph size", no_minimum),
        ("none of these limits", no_limits),
        ("none of these limits and no minimum subgraph size", no_limits | no_minimum),
    ):
        if _ChangeTester(problem).fitted(dict.fromkeys(range(len(devices)), change)):
            return [remedy]
    return []


def _for_device(problem: IndexedProblem, index: int) -> Iterator[str]:
    device = problem.devices.devices[index]
    name = printable(device.name)
    for limit, cap in caps_of(device).items():
        tester = _ChangeTester(problem)
        # What the device takes without the limit is a figure to start from.
        if unlimited := tester.fitted({index: {limit: None}}):
            works = partial(tester.works, index, limit)
            if value := _least(cap, peak_usage(*unlimited, index, limit), works):
                yield f"{limit}: {value} on {name}"
    most = min(_MOST_COUNT, device.count + MAX_INSTANCES - len(problem.instances))
    works, failing = partial(_ChangeTester(problem).works, index, "count"), device.count
    while failing < most:
        if count := _least(failing, min(most, 4 * failing), works):
            yield f"count: {count} on {name}"
            return
        failing *= 4


class _ChangeTester:
    """Tries changes with greedy-first-support, which the other strategies fall back on, until its rounds are spent."""

    def __init__(self, problem: IndexedProblem) -> None:
        self._problem = problem
        self._rounds = min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, _NODES_A_SEARCH // (len(problem.nodes) + 1)))

    def works(self, index: int, field: str, value: int) -> bool:
        return self.fitted({index: {field: value}}) is not None

    def fitted(self, changes: Mapping[int, Mapping[str, Any]]) -> tuple[IndexedProblem, Layout] | None:
        if not self._spend():
            return None
        listed = enumerate(self._problem.devices.devices)
        devices = [device.model_copy(update=changes[at]) if at in changes else device for at, device in listed]
        try:
            changed = self._problem.with_devices(DeviceList.model_construct(devices=devices))
            return changed, fit(changed, [allowed[0] for allowed in changed.allowed], self._spend).layout
        except PartitaError:
            return None

    def _spend(self) -> bool:
        self._rounds -= 1
        return self._rounds >= 0


def _least(failing: int, most: int, works: Callable[[int], bool]) -> int | None:
    """The least value above `failing` that works, to within 1%, by geometric bisection. None if `most` doesn't."""
    if most <= failing or not works(most):
        return None
    while most - failing > max(1, most // 100):
        middle = max(failing + 1, math.isqrt(failing * most))
        failing, most = (failing, middle) if works(middle) else (middle, most)
    return most
