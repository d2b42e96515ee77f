"""Reads the trace that onnxruntime's profiler writes. A kernel is a node of the optimized graph that it ran."""

import json
import statistics
from dataclasses import dataclass
from typing import Any

from partita.basics.errors import InputError
from partita.basics.field_types import MAX_MS
from partita.basics.text_files import decode

MAX_TRACE_BYTES = 2**30

_SUFFIX = "_kernel_time"
_INSERTED = ("ReorderInput", "ReorderOutput", "MemcpyFromHost", "MemcpyToHost", "Transpose", "Cast")
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling")


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    op: str
    """Its operator, without the domain."""
    provider: str
    ms: float
    """Its median time in one run, which includes that of its bodies."""
    input_shapes: frozenset[tuple[int, ...]] = frozenset()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """Its tensors' names, where the optimized graph is at hand."""

    @property
    def may_be_inserted(self) -> bool:
        """Whether onnxruntime adds such kernels itself, to change a layout, a type or a device."""
        return self.op in _INSERTED

    @property
    def is_compiled(self) -> bool:
        return self.name.startswith(f"{self.provider}_")


def read_kernels(data: bytes) -> list[Kernel]:
    """The kernels of the main graph, in running order. The first run is a warm-up, unless it is the only one."""
    try:
        events = json.loads(decode(data, "profile"))
        kernels = _kernels(events["traceEvents"] if isinstance(events, dict) else events)
    except json.JSONDecodeError as error:
        raise _bad(f"is malformed or cut short at line {error.lineno}. Did the program end profiling?") from None
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        raise _bad("is not one that onnxruntime wrote. Set enable_profiling in its session options.") from None
    if not kernels:
        raise _bad("holds no node times. Run the model a few times before profiling ends.")
    return kernels


def _bad(problem: str) -> InputError:
    return InputError("bad-profile", f"The profile {problem}", "profile")


def _kernels(events: list[Any]) -> list[Kernel]:
    timed = [event for event in events if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX)]
    runs: dict[tuple[str, str], list[float]] = {}
    last: dict[tuple[str, str], Any] = {}
    for event in _outside_bodies(timed):
        key = event["name"].removesuffix(_SUFFIX), str(event["args"].get("node_index"))
        if not 0 <= (ms := event["dur"] / 1000) <= MAX_MS:
            raise ValueError(ms)
        runs.setdefault(key, []).append(ms)
        last[key] = event["args"]
    return [
        Kernel(
            name=key[0],
            op=str(last[key]["op_name"]),
            provider=str(last[key].get("provider", "")),
            ms=statistics.median(times[1:] or times),
            input_shapes=frozenset(
                tuple(shape) for typed in last[key].get("input_type_shape", []) for shape in typed.values()
            ),
        )
        for key, times in runs.items()
    ]


def _outside_bodies(events: list[Any]) -> list[Any]:
    """The events of the main graph. A body's kernels lie within their control-flow node's time, on its thread."""
    kept = []
    covered_until: dict[Any, float] = {}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] < covered_until.get(event.get("tid"), 0):
            continue
        kept.append(event)
        if event["args"]["op_name"] in _CONTROL_FLOW:
            covered_until[event.get("tid")] = event["ts"] + event["dur"]
    return kept
