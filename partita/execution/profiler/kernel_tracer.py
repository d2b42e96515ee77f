"""Runs a whole model under onnxruntime's profiler."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from partita.execution.profiler.kernels import Kernel, median_run
from partita.execution.profiler.optimized_graph import save_optimized, saved_nodes, with_tensors
from partita.execution.profiler.profile_file import read_runs
from partita.execution.profiler.profiling_bundles import CustomOps, ProfilingBundle
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import run_options
from partita.runtime.values import for_session

# The first run is a warm-up, which leaves three for a median.
_FEWEST_RUNS = 4
# Reading the trace back takes about 10 microseconds and 2 KB an event.
_MOST_EVENTS = 50_000


def trace_kernels(
    bundle: ProfilingBundle, runtime: Runtime, feed: Mapping[str, Any], custom_ops: CustomOps, seconds: float
) -> list[Kernel]:
    """Runs a bundle that has one piece, and gives its kernels with their times."""
    (subgraph,) = bundle.plan.subgraphs
    with tempfile.TemporaryDirectory(dir=bundle.folder) as scratch:

        def profile(options: Any) -> None:
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(scratch, "trace"))

        def profile_and_save(options: Any) -> None:
            profile(options)
            save_optimized(Path(scratch), options)

        try:
            piece = bundle.load_whole(runtime, custom_ops, profile_and_save)
            nodes = saved_nodes(Path(scratch))
        except Exception:
            # A graph with parts that a provider compiled can't be saved. Any other fault comes again here.
            piece, nodes = bundle.load_whole(runtime, custom_ops, profile), []
        inputs = [for_session(feed[name]) for name in subgraph.input_names]
        end = time.perf_counter() + seconds
        for run in range(1, 1 + max(_FEWEST_RUNS, _MOST_EVENTS // (2 + len(nodes or subgraph.nodes)))):
            piece.run(inputs, run_options())
            if run >= _FEWEST_RUNS and time.perf_counter() > end:
                break
        runs = read_runs(Path(piece.session.end_profiling()).read_bytes())
    return with_tensors(median_run(runs[1:] or runs), nodes, {node.name for node in nodes if node.name})


def calibrated(kernels: list[Kernel], unprofiled_ms: float) -> list[Kernel]:
    """The kernels with times that add up to what they take without the profiler.

    The profiler adds about the same to each kernel, which is less than the quickest one shows. That comes off first,
    since scaling alone would overcharge small kernels. Scaling then covers the time between kernels.
    """
    excess = (sum(kernel.ms for kernel in kernels) - unprofiled_ms) / len(kernels)
    overhead = max(0.0, min(excess, 0.9 * min(kernel.ms for kernel in kernels)))
    # The profiler counts whole microseconds, rounding down.
    times = [kernel.ms - overhead + 0.0005 for kernel in kernels]
    scale = unprofiled_ms / sum(times)
    return [replace(kernel, ms=ms * scale) for kernel, ms in zip(kernels, times, strict=True)]
