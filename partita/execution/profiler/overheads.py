"""What a subgraph costs besides its nodes, in the simulator's terms: a launch, and a move for each tensor.

A probe model whose nodes do next to nothing gives the fixed costs. Cutting the user's model costs more than those:
fusions break, blocked layouts are undone and redone, and caches go cold. All of that is passes over the tensors at the
cut, so it becomes the link's speed.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from partita.basics.progress import no_progress
from partita.devices.spec import Link
from partita.devices.table_builder import rounded
from partita.execution.profiler.profiling_bundles import Cut, ProfilingBundle, slices, whole, write_cut
from partita.execution.profiler.stopwatch import median_gap, timed_in_turns
from partita.modelgraph.model import ReadOptions
from partita.modelgraph.onnx_model.onnx_reader import read_onnx
from partita.runtime.runtime_settings import Runtime

# More nodes lift the fixed costs further above the noise, and take longer to load.
_PROBE_NODES = 24
# The speed of a link whose cost was too small to measure.
_FREE_GB_PER_S = 1000.0


@dataclass(frozen=True)
class Overheads:
    launch_ms: float
    link: Link

    def of(self, bundle: ProfilingBundle) -> float:
        """What the simulator adds to the times of a bundle's nodes."""
        moves_ms = self.link.transfer_ms(bundle.moved_bytes, bundle.moves)
        return bundle.launches * self.launch_ms + moves_ms

    def fitted_to(self, excess_ms: float, uncut: ProfilingBundle, cut: ProfilingBundle) -> "Overheads":
        """These fixed costs, and the link speed at which `cut` takes `excess_ms` longer than `uncut`."""
        left_ms = excess_ms - (self.of(cut) - self.of(uncut))
        more_bytes = cut.moved_bytes - uncut.moved_bytes
        if left_ms <= 0 or more_bytes <= 0:
            return self
        gb_per_s = 1 / (1e6 * left_ms / more_bytes + 1 / self.link.gb_per_s)
        return Overheads(self.launch_ms, Link(gb_per_s=rounded(gb_per_s), latency_ms=self.link.latency_ms))


class OverheadProbe:
    """Measures the fixed costs on a chain of one-element nodes, all of which the last node reads."""

    def __init__(self, folder: Path) -> None:
        names = ["x", *(f"t{index}" for index in range(_PROBE_NODES))]
        nodes = [helper.make_node("Neg", [names[index]], [names[index + 1]]) for index in range(_PROBE_NODES)]
        nodes.append(helper.make_node("Sum", names[1:], ["y"]))
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
        graph = helper.make_graph(nodes, "probe", [x], [y])
        path = folder / "probe.onnx"
        onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
        model = read_onnx(path, ReadOptions(), no_progress)
        cuts = [whole(model.graph), Cut([0] * _PROBE_NODES + [1]), slices(model.graph, len(nodes))]
        self._bundles = [write_cut(model, cut, folder / f"probe-{index}") for index, cut in enumerate(cuts)]

    def measure(self, runtime: Runtime, seconds: float) -> Overheads:
        """One cut has many tensors and one has many pieces, which gives two equations for the two costs."""
        uncut, wide, long = self._bundles
        feed = {"x": np.ones(1, np.float32)}
        with uncut.open(runtime) as first, wide.open(runtime) as second, long.open(runtime) as third:
            times = timed_in_turns(
                [lambda: first.run(feed), lambda: second.run(feed), lambda: third.run(feed)], seconds
            )
        counts = [[bundle.launches - uncut.launches, bundle.moves - uncut.moves] for bundle in (wide, long)]
        gaps = [median_gap(times[1], times[0]), median_gap(times[2], times[0])]
        launch_ms, move_ms = np.linalg.solve(np.array(counts, float), np.array(gaps)).clip(min=0)
        return Overheads(rounded(launch_ms), Link(gb_per_s=_FREE_GB_PER_S, latency_ms=rounded(move_ms)))
