"""How much of a model a plan offloads, which is known even when the devices' speeds, and so the times, are not."""

from partita.basics.quantities import counted, percent, size
from partita.planning.plan import Plan, PlanFigures


def bytes_at_cuts(plan: Plan) -> int:
    """The bytes that pass between subgraphs on different instances in one request."""
    devices = [subgraph.device for subgraph in plan.subgraphs]
    return sum(
        tensor.bytes * len({devices[reader] for reader in tensor.readers} - {devices[tensor.writer]})
        for tensor in plan.tensors
        if tensor.role == "internal" and tensor.writer is not None
    )


def offloaded_share(plan: Plan, figures: PlanFigures | None = None) -> str:
    """The share of the arithmetic that is off the fallback, in words: the plan's, or that of `figures`."""
    noun = "arithmetic" if any(each.flops for each in plan.instances) else "nodes"
    return f"{percent((figures or PlanFigures.of(plan)).offloaded, 1)} of the {noun}"


def offloading_text(plan: Plan) -> str:
    pieces = counted(sum(each.subgraphs for each in plan.instances if not each.fallback), "subgraph")
    return f"Offloaded: {offloaded_share(plan)}, in {pieces}. {size(bytes_at_cuts(plan))} crosses the cuts."


def how_to_get_times(plan: Plan) -> str:
    if any(subgraph.file is None for subgraph in plan.subgraphs):
        return "For predicted times, give every node a cost_ms for each device."
    return (
        "For predicted times, measure the devices with `partita profile` and pass --costs, or give each its gflops, "
        "memory_gb_per_s, launch_ms and link."
    )
