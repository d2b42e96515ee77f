"""Refuses a request that would break a `max_memory_bytes`, and runs no more at once than fit."""

import shlex
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from threading import Event
from typing import Any

import numpy as np

from partita.basics.errors import InputError, printable, quoted
from partita.bundles.bundle import Bundle, read_bundle_file
from partita.bundles.opened_plan import opened_from
from partita.bundles.problem_file import problem_file_of
from partita.execution.engine import Engine, PendingRequest
from partita.execution.feeds import input_specs
from partita.execution.limits.memory_need import MemoryNeed
from partita.modelgraph.open_sizes import open_axes
from partita.runtime.device_values import shape_of

# How many sets of input shapes keep their verdict. More would spare a growing cache little, since it repeats none.
_REMEMBERED = 1024


class LimitedEngine:
    """An `Engine` around another. Every request passes here with all its inputs, a sequence's state among them."""

    def __init__(self, engine: Engine, bundle: Bundle) -> None:
        self._engine = engine
        self._limits = [_Limit(each) for each in bundle.by_variant().values()]
        self.declined = engine.declined

    def run(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        return self._engine.run(inputs, variant, self._limits[variant].in_flight(inputs, in_flight), cancel)

    def submit(self, inputs: Sequence[Any], variant: int, in_flight: int) -> PendingRequest:
        return self._engine.submit(inputs, variant, self._limits[variant].in_flight(inputs, in_flight))

    def step(self, inputs: Sequence[Any], variant: int, in_flight: int, cancel: Event | None) -> Sequence[Any]:
        return self._engine.step(inputs, variant, self._limits[variant].in_flight(inputs, in_flight), cancel)

    def copied(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return self._engine.copied(state)

    def release(self, state: Mapping[str, Any]) -> None:
        self._engine.release(state)

    def close(self) -> None:
        self._engine.close()


class _Limit:
    """One variant's limits. `problem.json` is parsed only once a request comes that the planner didn't check."""

    def __init__(self, bundle: Bundle) -> None:
        plan = self._plan = bundle.plan
        self._labels: dict[int, list[tuple[int, str]]] = {}
        """The open axes of each input that has any, by its position."""
        self._unranked: dict[int, str] = {}
        """The inputs that have no known shape, by position. Their bytes stand in for a dimension."""
        self._assumed: dict[str, int] = {}
        for position, (name, spec) in enumerate(input_specs(plan).items()):
            if name in plan.fixed_values:
                continue
            if spec.shape is None:
                self._unranked[position], self._assumed[name] = name, spec.bytes
            elif labels := list(open_axes(name, spec.shape)):
                self._labels[position] = labels
                self._assumed |= {label: plan.assumptions.dimensions.get(label, 1) for _, label in labels}
        # It is read at once, since the folder may be written again while the bundle is open.
        self._record = b""
        with suppress(InputError):
            self._record = read_bundle_file(bundle.folder, problem_file_of(plan))
        self._need: MemoryNeed | None = None
        self._lock = threading.Lock()
        self._fitting = lru_cache(_REMEMBERED)(self._count_fitting)

    def in_flight(self, inputs: Sequence[Any], wanted: int) -> int:
        """How many of the `wanted` requests of this size fit at once. It raises if not even one does."""
        shapes = tuple([() if inputs[at] is None else shape_of(inputs[at]) for at in self._labels])
        return self._fitting(shapes, tuple([_bytes_of(inputs[at]) for at in self._unranked]), wanted)

    def _count_fitting(self, shapes: Sequence[Sequence[int]], unranked_bytes: Sequence[int], wanted: int) -> int:
        plan = self._plan
        sizes = dict.fromkeys(self._assumed, 0) | dict(zip(self._unranked.values(), unranked_bytes, strict=True))
        for labels, shape in zip(self._labels.values(), shapes, strict=True):
            for axis, label in labels if shape else ():
                sizes[label] = max(sizes[label], shape[axis])
        larger = [label for label, size in sizes.items() if size > plan.up_to.get(label, self._assumed[label])]
        # A smaller input may make a larger tensor, as "32 - length" does.
        is_planned = not larger and all(label in plan.up_to or sizes[label] == self._assumed[label] for label in sizes)
        if is_planned and wanted <= plan.in_flight:
            return wanted
        if (need := self._loaded_need()) is None:
            if larger:
                raise self._refusal(sizes, larger, "may break max_memory_bytes, since problem.json can't be read")
            return min(wanted, plan.in_flight)
        fitting = wanted
        for instance, peak_bytes, resting_bytes in need.at(list(sizes.values())):
            limit = instance.max_memory_bytes or 0
            if peak_bytes > limit and not is_planned:
                where = f"{quoted(instance.name)}, whose max_memory_bytes is {limit:,}"
                raise self._refusal(sizes, larger or list(sizes), f"needs {peak_bytes:,} bytes on {where}")
            fitting = min(fitting, 1 + (limit - peak_bytes) // resting_bytes if resting_bytes else fitting)
        return min(wanted, max(fitting, plan.in_flight if is_planned else 1))

    def _loaded_need(self) -> MemoryNeed | None:
        """None if the bundle's `problem.json` is missing, altered or of a later release."""
        with self._lock:
            if self._record:
                with suppress(InputError):
                    self._need = MemoryNeed(opened_from(self._record, self._plan, "bundle"), self._assumed)
                self._record = b""
            return self._need

    def _refusal(self, sizes: Mapping[str, int], labels: Sequence[str], fault: str) -> InputError:
        unranked = self._unranked.values()
        shown = [f"{quoted(label)} of {sizes[label]:,}{' bytes' * (label in unranked)}" for label in labels[:5]]
        flags = [f"--up-to {shlex.quote(f'{label}={sizes[label]}')}" for label in labels if label not in unranked]
        smaller = "Give smaller inputs or start a new sequence" if self._plan.state else "Give smaller inputs"
        again = f"with {printable(' '.join(flags[:5]))}" if flags else "with --shape"
        request = f"A request with {' and '.join(shown)}"
        message = f"{request} {fault}. {smaller}, or partition again {again} or with a higher limit."
        return InputError("bad-input", message, "inputs")


def _bytes_of(value: Any) -> int:
    """The size of an array, of a sequence of them, or of state that is on a device, whose type is taken as float32."""
    if isinstance(value, list):
        return sum(map(_bytes_of, value))
    if isinstance(value, np.ndarray):
        return value.nbytes
    return 4 * int(np.prod(shape_of(value))) if hasattr(value, "shape") else 0
