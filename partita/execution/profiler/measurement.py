"""Measures a model under each device's runtime settings, and makes a cost table of it."""

import platform
import statistics
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from partita.basics.errors import InputError
from partita.basics.progress import Progress, no_progress
from partita.devices.cost_tables import CostTable, KindCosts, StandIn
from partita.devices.spec import Device, DeviceList
from partita.devices.table_builder import node_costs, rounded
from partita.execution.declined_nodes import Declined, check_strict
from partita.execution.profiler import profiling_bundles
from partita.execution.profiler.attribution import attribute
from partita.execution.profiler.core_share import core_share
from partita.execution.profiler.kernel_tracer import calibrated, trace_kernels
from partita.execution.profiler.overheads import OverheadProbe, Overheads
from partita.execution.profiler.profile_inputs import working_feed
from partita.execution.profiler.provider_coverage import coverage_of
from partita.execution.profiler.stopwatch import median_gap, timed_in_turns, wake_ms
from partita.modelgraph.graph import Graph
from partita.modelgraph.model import Model
from partita.runtime.provider_options import ProviderOption, TrustedOptions
from partita.runtime.providers import find_provider
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import ort, usable_cores

DEFAULT_SECONDS = 3.0

# With fewer pieces, what the cuts cost is lost in the noise; with more, loading them takes too long.
_FEWEST_PIECES = 8
_SLICES = 64
_MOST_PIECES = 1000


@dataclass(frozen=True)
class Measured:
    """What was measured of the model under one runtime."""

    runtime: Runtime
    whole_ms: float
    spread: float
    """The interquartile range of the rounds' times, as a share of `whole_ms`."""
    cut_ms: float
    pieces: int
    kernels: int
    overheads: Overheads
    node_ms: list[float]
    wake_ms: float
    core_share: float | None
    divided_by_estimates: bool
    """Whether the provider timed only its launches, so that estimates divide the wait for its device."""
    declined: Sequence[Declined] = ()
    """The nodes that the device is said to support, and that its provider left to the CPU."""
    stand_in: StandIn | None = None


def measure_costs(
    model: Model,
    devices: DeviceList,
    feed: Mapping[str, Any] | None = None,
    custom_ops: profiling_bundles.CustomOps = (),
    seconds: float = DEFAULT_SECONDS,
    progress: Progress = no_progress,
    provider_option: ProviderOption = (),
) -> tuple[CostTable, dict[str, Measured]]:
    """Measures for about `seconds` under each distinct runtime. Without a `feed`, it makes one up."""
    graph = model.graph
    check_measurable(graph)
    last = devices.devices[-1]
    names = {name for device in devices.devices for name in (device.name, *device.instance_names)}
    trusted = TrustedOptions.parse(provider_option, names)
    runtimes = {each.name: trusted.onto(_as_run(each), each.name, each.instance_names[0]) for each in devices.devices}
    measured: dict[Runtime, Measured] = {}
    with tempfile.TemporaryDirectory(prefix="partita-profile-") as scratch:
        progress("writing", None)
        uncut = profiling_bundles.write_cut(model, profiling_bundles.whole(graph), Path(scratch, "whole"))
        feed = working_feed(graph, uncut, runtimes[last.name], custom_ops, feed)
        coverage = {
            device.name: coverage_of(device, runtimes[device.name], graph, uncut, custom_ops, device is last)
            for device in devices.devices
        }
        check_strict([node for each in coverage.values() for node in each.declined])
        cut = profiling_bundles.write_cut(model, _trial_cut(model, devices), Path(scratch, "cut"))
        profiler = _Profiler(graph, uncut, cut, OverheadProbe(Path(scratch)), feed, custom_ops)
        instances = Counter(runtimes[device.name] for device in devices.devices for _ in device.instance_names)
        for runtime, count in instances.items():
            progress("measuring", len(measured) / len(instances))
            measured[runtime] = profiler.measure(runtime, count, seconds)
    by_device = {name: replace(measured[runtime], **vars(coverage[name])) for name, runtime in runtimes.items()}
    source = f"onnxruntime {ort.__version__} on {platform.machine()} with {usable_cores()} cores"
    kinds = {
        (device.cost_kind, device.runtime): KindCosts(
            kind=device.cost_kind,
            runtime=device.runtime,
            source=source,
            stand_in=by_device[device.name].stand_in,
            launch_ms=by_device[device.name].overheads.launch_ms,
            link=by_device[device.name].overheads.link,
            core_share=by_device[device.name].core_share,
            wake_ms=by_device[device.name].wake_ms,
            nodes=node_costs(zip(graph.nodes, by_device[device.name].node_ms, strict=True)),
        )
        for device in devices.devices
    }
    return CostTable(format_version=1, kinds=list(kinds.values())), by_device


def check_measurable(graph: Graph) -> None:
    if not graph.runnable:
        message = "A JSON graph can't be run, so it has no times to measure. Give its nodes cost_ms, or use ONNX."
        raise InputError("not-runnable", message, "model")
    if not graph.nodes:
        raise InputError("bad-model", "The model computes nothing from its inputs, so it has no times.", "model")


def _as_run(device: Device) -> Runtime:
    """The device's runtime with its defaults filled in. Its first instance stands for all."""
    runtime = device.runtime
    settled = {"provider": find_provider(runtime.provider).name, "threads": runtime.threads or usable_cores()}
    return runtime.of_instance(0).model_copy(update=settled)


def _trial_cut(model: Model, devices: DeviceList) -> profiling_bundles.Cut:
    """The cut to time: the one that the devices' support forces, if it has a useful size, or else equal slices."""
    forced = profiling_bundles.by_support(model.graph, devices)
    plan = profiling_bundles.plan_cut(model, forced).plan
    typed = all(tensor.dtype for tensor in plan.tensors if tensor.role == "internal")
    return (
        forced
        if typed and _FEWEST_PIECES <= len(plan.subgraphs) <= _MOST_PIECES
        else profiling_bundles.slices(model.graph, _SLICES)
    )


@dataclass(frozen=True)
class _Profiler:
    graph: Graph
    uncut: profiling_bundles.ProfilingBundle
    cut: profiling_bundles.ProfilingBundle
    probe: OverheadProbe
    feed: Mapping[str, Any]
    custom_ops: profiling_bundles.CustomOps

    def measure(self, runtime: Runtime, instances: int, seconds: float) -> Measured:
        """Most of the time goes to the whole and the cut model, whose small difference is the noisiest figure."""
        with self.uncut.open(runtime, self.custom_ops) as first, self.cut.open(runtime, self.custom_ops) as second:
            wholes, cuts = timed_in_turns([lambda: first.run(self.feed), lambda: second.run(self.feed)], 0.6 * seconds)
            waking = rounded(wake_ms(lambda: first.run(self.feed), 0.1 * seconds))
        share = core_share(runtime, instances, self.uncut, self.feed, self.custom_ops, 0.2 * seconds)
        whole_ms, excess_ms = statistics.median(wholes), median_gap(cuts, wholes)
        overheads = self.probe.measure(runtime, 0.1 * seconds).fitted_to(excess_ms, self.uncut, self.cut)
        kernels = trace_kernels(self.uncut, runtime, self.feed, self.custom_ops, 0.2 * seconds)
        nodes_ms = max(whole_ms - overheads.of(self.uncut), whole_ms / 2)
        node_ms = attribute(self.graph, calibrated(kernels, nodes_ms)).node_ms
        low, _, high = statistics.quantiles(wholes)
        spread, cut_ms = (high - low) / whole_ms, whole_ms + excess_ms
        waits = any(kernel.is_wait for kernel in kernels)
        return Measured(
            runtime, whole_ms, spread, cut_ms, self.cut.launches, len(kernels), overheads, node_ms, waking, share, waits
        )
