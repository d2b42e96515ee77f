"""The session settings of each piece, which by default would have a thread pool, an arena and every fusion."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from partita.devices.node_prices import FALLBACK_SPEEDS
from partita.planning.plan import Plan
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import keep_memory, never_spin

# The system limits a process's threads.
_MOST_DEFAULT_THREADS = 2048
_FEW_PIECES = 3
_SMALLEST_ARENA_BYTES = 2**20
_LARGE_BUFFERS_BYTES = 2**27
_ALWAYS_POOLED = 56
_SHORT_MS, _SHORT_SHARE = 0.5, 0.1


@dataclass(frozen=True)
class PieceSettings:
    has_pool: bool
    spins: bool
    keeps_memory: bool
    has_large_buffers: bool
    slow_fusions: tuple[str, ...]

    def adjust(self, options: Any) -> None:
        if not self.has_pool:
            options.intra_op_num_threads = 1
        if not self.spins:
            never_spin(options)
        if self.keeps_memory:
            keep_memory(options, as_pattern=not self.has_large_buffers)


def piece_settings(plan: Plan, crowded: Mapping[int, set[int]] | None = None) -> list[PieceSettings]:
    """For `plan.all_subgraphs`. `crowded` has `crowded_subgraphs` for each position in `plan.by_variant`."""
    keeping = _instances_that_keep_memory(plan)
    instances = [each for variant in plan.by_variant().values() for each in variant.instances]
    large = {each.name for each in instances if each.peak_bytes - each.weight_bytes > _LARGE_BUFFERS_BYTES}
    return [
        PieceSettings(
            number not in short,
            number not in (crowded or {}).get(position, ()),
            each.device in keeping,
            each.device in large,
            ("MatMulAddFusion",) if reshaped.intersection(each.output_names) else (),
        )
        for position, variant in enumerate(plan.by_variant().values())
        for short, reshaped in [(_short_subgraphs(variant), _fixed_beyond_matrices(variant))]
        for number, each in enumerate(variant.subgraphs)
    ]


def with_threads(
    plan: Plan, runtimes: Mapping[str, Runtime], cores: int, in_flight: int, overlapped: bool
) -> dict[str, Runtime]:
    """A device that sets no threads gets the cores, shared among the instances that the plan keeps busy at once."""
    work = sum(subgraph.end_ms - subgraph.start_ms for subgraph in plan.subgraphs)
    interval = max(plan.predicted.period_ms, plan.predicted.latency_ms / in_flight)
    busy = max(1, round(work / interval)) if overlapped and interval > 0 else 1
    pools = sum(each.has_pool for each in piece_settings(plan))
    threads = max(1, min(cores // busy, 1 + _MOST_DEFAULT_THREADS // max(1, pools)))
    return {name: each.model_copy(update={"threads": each.threads or threads}) for name, each in runtimes.items()}


def crowded_subgraphs(plan: Plan, runtimes: Mapping[str, Runtime], cores: int, in_flight: int) -> set[int]:
    """Those that the plan runs at a time when there are more threads at work than cores."""
    if in_flight > 1:
        is_crowded = sum(runtime.threads or 1 for runtime in runtimes.values()) > cores
        return set(range(len(plan.subgraphs) if is_crowded else 0))
    crowded: set[int] = set()
    running: list[int] = []
    for number, subgraph in sorted(enumerate(plan.subgraphs), key=lambda each: each[1].start_ms):
        running = [*(other for other in running if plan.subgraphs[other].end_ms > subgraph.start_ms), number]
        if len(running) > 1 and sum(runtimes[plan.subgraphs[each].device].threads or 1 for each in running) > cores:
            crowded.update(running)
    return crowded


def _short_subgraphs(plan: Plan) -> set[int]:
    """Those of a plan with very many that would gain nothing from threads.

    The inputs may be far larger than the plan assumed, so together they must also be a small share of its time.
    """
    # An accelerator's pieces may run on the CPU, which is slower than the plan says.
    slowdown = {
        each.name: max(1.0, 1e-6 * each.flops / FALLBACK_SPEEDS["gflops"] / each.busy_ms)
        for each in plan.instances
        if each.busy_ms > 0
    }
    times = [(each.end_ms - each.start_ms) * slowdown.get(each.device, 1.0) for each in plan.subgraphs]
    short, room = set(), _SHORT_SHARE * sum(times)
    for number in sorted(range(len(times)), key=times.__getitem__)[:-_ALWAYS_POOLED]:
        room -= times[number]
        if room <= 0 or times[number] >= _SHORT_MS:
            break
        short.add(number)
    return short


def _fixed_beyond_matrices(plan: Plan) -> set[str]:
    """The tensors whose shape is fixed and has more than two axes.

    To make one with a Gemm, onnxruntime puts a Reshape on each side of it. Those keep other nodes from fusing with the
    MatMul, and where the tensor leaves its piece, the second is a copy.
    """
    return {
        tensor.name
        for tensor in plan.tensors
        if tensor.shape and len(tensor.shape) > 2 and all(isinstance(size, int) for size in tensor.shape)
    }


def _instances_that_keep_memory(plan: Plan) -> set[str]:
    """Those whose pieces may each hold on to their buffers: few, or known to need less in all than the weights do."""
    pieces = Counter(subgraph.device for subgraph in plan.all_subgraphs)
    keeping = {name for name, count in pieces.items() if count <= _FEW_PIECES}
    variants = plan.by_variant().values()
    if not any(variant.assumptions.dimensions for variant in variants):
        buffers = sum(
            each.subgraphs * max(each.peak_bytes - each.weight_bytes, _SMALLEST_ARENA_BYTES)
            for variant in variants
            for each in variant.instances
        )
        if 0 < buffers <= sum(each.weight_bytes for each in plan.instances):
            keeping = set(pieces)
    return keeping - {instance.name for instance in plan.instances if instance.max_memory_bytes is not None}
