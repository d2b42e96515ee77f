"""How much of a profiled model a device's provider runs, and whether the CPU or a simulator stands in for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from partita.devices.cost_tables import StandIn
from partita.devices.spec import Device
from partita.devices.support import Support
from partita.execution.declined_nodes import Declined
from partita.execution.profiler.profiling_bundles import CustomOps, ProfilingBundle
from partita.modelgraph.graph import Graph
from partita.runtime.providers import is_simulated
from partita.runtime.runtime_settings import Runtime


@dataclass(frozen=True)
class ProviderCoverage:
    declined: Sequence[Declined] = ()
    stand_in: StandIn | None = None


def coverage_of(
    device: Device, runtime: Runtime, graph: Graph, uncut: ProfilingBundle, custom_ops: CustomOps, is_fallback: bool
) -> ProviderCoverage:
    if runtime.is_cpu:
        is_meant = "provider" in device.runtime.model_fields_set or device.is_called_cpu
        return ProviderCoverage(stand_in=None if is_meant or is_fallback else "cpu")
    piece = uncut.load_whole(runtime, custom_ops)
    # The rest of the model is here only to be timed, and no plan gives it to this device.
    support = Support(device)
    claimed = [node for node in graph.nodes if support.refusal(node) is None]
    names = {node.name for node in claimed} | {member.name for node in claimed for member in node.members}
    others, ops = set(uncut.plan.subgraphs[0].nodes), {node.op for node in claimed}
    declined = [
        each.model_copy(update={"device": device.name, "subgraph": None})
        for each in piece.declined
        # A node that optimization made has a name of its own.
        if each.node in names or (each.node not in others and (each.op in ops or device.ops == "*"))
    ]
    if not piece.uses_provider:
        return ProviderCoverage(declined, "cpu")
    return ProviderCoverage(declined, "simulator" if is_simulated(runtime) else None)
