"""A kernel is a node of the optimized graph that a profiler timed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from partita.basics.field_types import MAX_MS

COPIES = ("MemcpyFromHost", "MemcpyToHost")
_INSERTED = ("ReorderInput", "ReorderOutput", *COPIES, "Transpose", "Cast")


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    op: str
    """Its operator, without the domain."""
    provider: str
    ms: float
    """Its time in one run, which includes that of its bodies."""
    input_shapes: frozenset[tuple[int, ...]] = frozenset()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """Its tensors' names, where the optimized graph is at hand."""
    index: str = ""
    """Its number in the optimized graph, which tells apart kernels of one name."""
    listed_nodes: tuple[str, ...] = ()
    """The names of all its nodes, where the profiler lists them."""
    is_compiled: bool = False
    """Whether a provider made it of many nodes, and named it after none."""
    is_wait: bool = False
    """Whether it stands for the wait for a device that reports no times of its own."""

    @property
    def may_be_inserted(self) -> bool:
        """Whether onnxruntime adds such kernels itself, to change a layout, a type or a device."""
        return self.op in _INSERTED


Run = list[Kernel]


def checked_ms(ms: float) -> float:
    if not 0 <= ms <= MAX_MS:
        raise ValueError(ms)
    return ms


def median_run(runs: Sequence[Run]) -> Run:
    """Each kernel with its median time over the runs."""
    samples: dict[tuple[str, str, str], list[Kernel]] = {}
    for run in runs:
        for kernel in run:
            samples.setdefault((kernel.name, kernel.index, kernel.provider), []).append(kernel)
    return [replace(each[-1], ms=statistics.median(kernel.ms for kernel in each)) for each in samples.values()]
