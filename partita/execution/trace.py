"""What the profiling executor saw: a Chrome trace, and predicted against measured times."""

import json
import statistics
from collections import deque
from pathlib import Path
from typing import Any

from partita.basics.output_files import atomic_file
from partita.basics.text_tables import text_table
from partita.planning.plan import Plan

# More events make a longer trace, and take more memory.
MAX_EVENTS = 200_000


class Trace:
    """Keeps the latest `MAX_EVENTS` runs of subgraphs."""

    def __init__(self, plan: Plan) -> None:
        self._subgraphs = plan.all_subgraphs
        self._events: deque[tuple[int, int, float, float]] = deque(maxlen=MAX_EVENTS)

    def record(self, request: int, subgraph: int, start: float, end: float) -> None:
        self._events.append((request, subgraph, start, end))

    def table(self) -> str:
        """A table of each subgraph's predicted and median measured time. It is empty if none has run."""
        spans: dict[int, list[float]] = {}
        for _, number, start, end in list(self._events):
            spans.setdefault(number, []).append(1e3 * (end - start))
        rows = [["subgraph", "device", "nodes", "predicted ms", "measured ms", "runs"]]
        for number, ms in sorted(spans.items()):
            each = self._subgraphs[number]
            times = f"{each.end_ms - each.start_ms:.3f}", f"{statistics.median(ms):.3f}"
            rows.append([str(number), each.device, str(len(each.nodes)), *times, str(len(ms))])
        return text_table(rows, text_columns=2) if spans else ""

    def write(self, path: Path) -> None:
        """Writes the Trace Event Format, which counts in microseconds. Each instance is shown as a thread."""
        subgraphs, seen = self._subgraphs, list(self._events)
        lanes = {name: lane for lane, name in enumerate(dict.fromkeys(each.device for each in subgraphs), 1)}
        events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "partita"}}]
        events += [
            {"ph": "M", "pid": 1, "tid": lane, "name": "thread_name", "args": {"name": name}}
            for name, lane in lanes.items()
        ]
        origin = min((start for _, _, start, _ in seen), default=0.0)
        for request, number, start, end in seen:
            each = subgraphs[number]
            details = {"request": request, "nodes": len(each.nodes), "predicted_ms": each.end_ms - each.start_ms}
            span = {"ts": round(1e6 * (start - origin), 3), "dur": round(1e6 * (end - start), 3)}
            name = f"subgraph {number}"
            events.append({"ph": "X", "pid": 1, "tid": lanes[each.device], "name": name, **span, "args": details})
        with atomic_file(path) as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())
