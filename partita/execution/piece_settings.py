"""The session settings of each piece, which by default would have a thread pool, an arena and every fusion."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from partita.devices.node_prices import FALLBACK_SPEEDS
from partita.execution.limits.piece_room import instances_to_check
from partita.planning.inputs.variant_weights import needs_prepacking, shares_weights
from partita.planning.plan import Plan, PlannedInstance
from partita.runtime.runtime_settings import Runtime
from partita.runtime.sessions import keep_memory, never_prepack, never_spin

# The system limits a process's threads, so the default pools of all pieces together have at most this many.
_MOST_DEFAULT_THREADS = 2048
# An instance with up to this many pieces gives each an arena. Arenas save time, and hold the sum of the pieces' peaks.
_FEW_PIECES = 3
# More pieces get arenas if those together hold at most this much, plus this share of the weights.
_SPARE_BYTES, _SPARE_SHARE = 2**23, 0.2
# What an arena is taken to hold at the least.
_SMALLEST_ARENA_BYTES = 2**20
# A memory pattern saves allocations and doubles an arena, so buffers beyond this size get none.
_LARGE_BUFFERS_BYTES = 2**24
# This many of the longest pieces always have a thread pool. More pools slow loading, and fewer slow running.
_ALWAYS_POOLED = 56
# Another piece has none if it is shorter than this, while all such pieces have at most this share of the plan's time.
_SHORT_MS, _SHORT_SHARE = 0.5, 0.1


@dataclass(frozen=True)
class PieceSettings:
    has_pool: bool
    spins: bool
    """Whether its idle threads spin while they wait for work."""
    keeps_memory: bool
    """Whether it has an arena."""
    has_pattern: bool
    """Whether its arena has a memory pattern."""
    shares_weights: bool
    """Whether it reads its data files through the mapping that the other variants read."""
    prepacks: bool
    slow_fusions: tuple[str, ...]
    """The optimizers that the default fuser leaves out on the CPU, since they would slow this piece down."""
    is_seeded: bool
    """Whether its random nodes are given a seed."""
    limited_by: PlannedInstance | None
    """The instance against whose memory limit its inputs and outputs are checked at each run."""

    def adjust(self, options: Any) -> None:
        if not self.has_pool:
            options.intra_op_num_threads = 1
        if not self.spins:
            never_spin(options)
        if not self.prepacks:
            never_prepack(options)
        if self.keeps_memory:
            keep_memory(options, as_pattern=self.has_pattern)


def piece_settings(
    plan: Plan, crowded: Collection[int] = (), is_seeded: bool = False, keeps_limits: bool = False
) -> list[PieceSettings]:
    """The settings of each of `plan.all_subgraphs`. `crowded` has the numbers of those that share their cores."""
    keeping = _instances_that_keep_memory(plan)
    instances = [each for variant in plan.by_variant().values() for each in variant.instances]
    sharing = {each.name for each in plan.instances if len(plan.variants) > 1 and shares_weights(each.runtime)}
    must_prepack = bool(sharing) and needs_prepacking(op for each in plan.all_subgraphs for op in each.ops)
    without_pattern = {
        each.name
        for each in instances
        if each.max_memory_bytes is not None or each.peak_bytes - each.weight_bytes > _LARGE_BUFFERS_BYTES
    }
    settings: list[PieceSettings] = []
    for variant in plan.by_variant().values():
        short, reshaped = _short_subgraphs(variant), _fixed_beyond_matrices(variant)
        limited = instances_to_check(variant) if keeps_limits else {}
        settings += [
            PieceSettings(
                has_pool=position not in short,
                spins=len(settings) + position not in crowded,
                keeps_memory=subgraph.device in keeping,
                has_pattern=subgraph.device not in without_pattern,
                shares_weights=subgraph.device in sharing,
                prepacks=must_prepack or subgraph.device not in sharing,
                slow_fusions=("MatMulAddFusion",) if reshaped.intersection(subgraph.output_names) else (),
                is_seeded=is_seeded,
                limited_by=limited.get(subgraph.device),
            )
            for position, subgraph in enumerate(variant.subgraphs)
        ]
    return settings


def with_threads(
    plan: Plan, runtimes: Mapping[str, Runtime], cores: int, in_flight: int, overlapped: bool
) -> dict[str, Runtime]:
    """`runtimes` with a thread count in each. By default, the instances that are busy at once share the cores."""
    work = sum(subgraph.end_ms - subgraph.start_ms for subgraph in plan.subgraphs)
    interval = max(plan.predicted.period_ms, plan.predicted.latency_ms / in_flight)
    busy = max(1, round(work / interval)) if overlapped and interval > 0 else 1
    pools = sum(each.has_pool for each in piece_settings(plan))
    threads = max(1, min(cores // busy, 1 + _MOST_DEFAULT_THREADS // max(1, pools)))
    return {name: each.model_copy(update={"threads": each.threads or threads}) for name, each in runtimes.items()}


def crowded_subgraphs(plan: Plan, runtimes: Mapping[str, Runtime], cores: int, in_flight: int) -> set[int]:
    """The numbers, in `plan.all_subgraphs`, of the subgraphs that run while more threads work than there are cores."""
    crowded: set[int] = set()
    first = 0
    for variant in plan.by_variant().values():
        crowded.update(first + position for position in _crowded_in(variant, runtimes, cores, in_flight))
        first += len(variant.subgraphs)
    return crowded


def _crowded_in(plan: Plan, runtimes: Mapping[str, Runtime], cores: int, in_flight: int) -> set[int]:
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
    """The subgraphs that would gain nothing from threads, in a plan that has very many.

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
    """The instances whose pieces get arenas: they have few pieces, or buffers that are small beside the weights."""
    pieces = Counter(subgraph.device for subgraph in plan.all_subgraphs)
    keeping = {name for name, count in pieces.items() if count <= _FEW_PIECES}
    variants = plan.by_variant().values()
    if not any(variant.assumptions.dimensions for variant in variants):
        buffers = sum(
            each.subgraphs * max(each.peak_bytes - each.weight_bytes, _SMALLEST_ARENA_BYTES)
            for variant in variants
            for each in variant.instances
        )
        if 0 < buffers <= _SPARE_BYTES + _SPARE_SHARE * sum(each.weight_bytes for each in plan.instances):
            keeping = set(pieces)
    # Several arenas would hold the sum of their peaks, which the limit wasn't checked for.
    return keeping - {
        each.name for each in plan.instances if each.max_memory_bytes is not None and pieces[each.name] > 1
    }
