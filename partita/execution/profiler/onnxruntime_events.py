"""Reads the events that onnxruntime's profiler writes.

A `Node` event times a kernel on the host. On a GPU that is only its launch, and other events time its work.
"""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any

from partita.execution.profiler.kernels import COPIES, Kernel, Run, checked_ms
from partita.runtime.runtime_settings import short_name

_SUFFIX = "_kernel_time"
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling")
_ASYNCHRONOUS = ("cuda", "rocm", "webgpu", "dml")


@dataclass(slots=True)
class _Launch:
    """A `Node` event, and the time of the work that it started on a device."""

    event: Any
    device_ms: float = 0.0

    @property
    def name(self) -> str:
        return str(self.event["name"].removesuffix(_SUFFIX))

    @property
    def op(self) -> str:
        return str(self.event["args"]["op_name"])

    @property
    def provider(self) -> str:
        return str(self.event["args"].get("provider", ""))

    @property
    def index(self) -> str:
        return str(self.event["args"].get("node_index"))


def runs_of(events: list[Any]) -> list[Run]:
    """The kernels of each run. A kernel of the main graph has one event in each."""
    # A trace viewer's copy has events that only name its threads.
    events = [event for event in events if event.get("ph") != "M"]
    launches = _outside_bodies(_launches(events))
    self_timed = {launch.provider for launch in launches if launch.device_ms}
    runs: list[Run] = []
    counts = Counter[tuple[str, str]]()
    for launch in launches:
        number = counts[launch.name, launch.index]
        counts[launch.name, launch.index] += 1
        if number == len(runs):
            runs.append([])
        runs[number].append(_kernel(launch, launch.provider in self_timed))
    totals = [_ms(event) for event in events if (event["cat"], event["name"]) == ("Session", "model_run")]
    if len(totals) != len(runs):
        return runs
    return [_with_wait(run, total_ms, self_timed) for run, total_ms in zip(runs, totals, strict=True)]


def _ms(event: Any) -> float:
    return checked_ms(event["dur"] / 1000)


def _kernel(launch: _Launch, is_timed_on_device: bool) -> Kernel:
    typed_shapes = launch.event["args"].get("input_type_shape", [])
    # onnxruntime calls a compiled partition after its provider. DirectML names its own.
    is_compiled = launch.name.startswith((f"{launch.provider}_", "DmlFusedNode_"))
    return Kernel(
        name=launch.name,
        op=launch.op,
        provider=launch.provider,
        ms=launch.device_ms if is_timed_on_device else _ms(launch.event),
        input_shapes=frozenset(tuple(shape) for typed in typed_shapes for shape in typed.values()),
        index=launch.index,
        is_compiled=is_compiled,
    )


def _launches(events: list[Any]) -> list[_Launch]:
    """The `Node` events, each with the time of its events on the device.

    CUDA's `Kernel` events follow their `Node` event. WebGPU's `Api` events come last, in the order of their launches,
    and are called "node&operator&program". Their clock is not always the host's, so only their order is used.
    """
    launches: list[_Launch] = []
    by_name: dict[str, list[_Launch]] = {}
    apart: dict[str, list[float]] = {}
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            launches.append(launch := _Launch(event))
            for name in _names_on_device(launch):
                by_name.setdefault(name, []).append(launch)
        elif event["cat"] == "Kernel":
            details = event.get("args", {})
            # One with no parent, such as the copy of a run's input, belongs to no node.
            parent = details.get("parent_name") or details.get("op_name", "")
            if launches and parent in _names_on_device(launches[-1]):
                launches[-1].device_ms += _ms(event)
            else:
                apart.setdefault(parent, []).append(_ms(event))
        elif event["cat"] == "Api":
            apart.setdefault(event["name"].rpartition("&")[0], []).append(_ms(event))
    for name, times in apart.items():
        if parents := by_name.get(name):
            for position, ms in enumerate(times):
                parents[position * len(parents) // len(times)].device_ms += ms
    return launches


def _names_on_device(launch: _Launch) -> Iterator[str]:
    """What the events of its work may call it."""
    if short_name(launch.provider) != "cpu":
        yield launch.event["name"]
        yield launch.op
        yield f"{launch.name}&{launch.op}"
        # Only the `Node` event makes up a name for a node that has none.
        if launch.name == f"{launch.op}_{launch.index}":
            yield f"&{launch.op}"


def _outside_bodies(launches: list[_Launch]) -> list[_Launch]:
    """Those of the main graph. A body's kernels lie within their control-flow node's time, on its thread."""
    kept = []
    last_control: dict[Any, _Launch] = {}
    for launch in sorted(launches, key=lambda launch: (launch.event["ts"], -launch.event["dur"])):
        thread = launch.event.get("tid")
        outer = last_control.get(thread)
        if outer and launch.event["ts"] < outer.event["ts"] + outer.event["dur"]:
            # A control-flow node on the CPU keeps its time on the host.
            outer.device_ms += launch.device_ms if outer.provider == launch.provider else 0
            continue
        kept.append(launch)
        if launch.op in _CONTROL_FLOW:
            last_control[thread] = launch
    return kept


def _with_wait(run: Run, total_ms: float, self_timed: Set[str]) -> Run:
    """Adds the time that the run waited for a GPU which has no events of its own. Copies are where it waits."""
    providers = {kernel.provider for kernel in run} - self_timed
    provider = min((name for name in providers if short_name(name) in _ASYNCHRONOUS), default=None)
    if provider is None:
        return run
    run = [replace(each, ms=0.0) if each.op in COPIES and each.provider == provider else each for each in run]
    wait_ms = max(0.0, total_ms - sum(kernel.ms for kernel in run))
    return [*run, Kernel("", "", provider, wait_ms, is_wait=True)]
