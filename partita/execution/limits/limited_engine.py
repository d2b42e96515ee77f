"""Refuses a request that would break a `max_memory_bytes`, and runs no more at once than fit."""

import math
import shlex
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from threading import Event
from typing import Any

import numpy as np

from partita.basics.errors import InputError, printable, quoted
from partita.bundles.bundle import Bundle, read_bundle_file
from partita.bundles.opened_plan import opened_from
from partita.bundles.problem_file import problem_file_of
from partita.execution.engine import Engine, PendingRequest
from partita.execution.limits.memory_need import MemoryNeed
from partita.execution.limits.tensor_sizes import value_label
from partita.feeds.checker import input_specs
from partita.modelgraph.open_sizes import open_axes
from partita.planning.plan import PlannedTensor
from partita.runtime.device_values import shape_of

# How many sets of input shapes keep their verdict. More would spare a growing cache little, since it repeats none.
_REMEMBERED = 1024
# An integer input of up to this many elements may be a shape.
_HIGHEST_RANK = 8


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

    def check_room(self, inputs: Sequence[Any], variant: int, held: Mapping[str, int]) -> None:
        """Refuses a step that fits alone, but not beside the bytes that other sequences hold on each instance."""
        self._limits[variant].check_room(inputs, held)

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
        specs = {at: spec for at, spec in enumerate(input_specs(plan).values()) if spec.name not in plan.fixed_values}
        for position, spec in specs.items():
            name = spec.name
            if spec.shape is None:
                self._unranked[position], self._assumed[name] = name, spec.bytes
            elif labels := list(open_axes(name, spec.shape)):
                self._labels[position] = labels
                self._assumed |= {label: plan.assumptions.dimensions.get(label, 1) for _, label in labels}
        has_guesses = bool(plan.assumptions.dimensions.keys() - self._assumed.keys())
        state = {each.input for each in plan.state}
        self._counts = {
            position: [value_label(spec.name, at) for at in range(_count_of_sizes(spec))]
            for position, spec in specs.items()
            if has_guesses and spec.name not in state and _count_of_sizes(spec)
        }
        """The labels of the elements of each input whose values may be sizes that the plan had to guess."""
        # It is read at once, since the folder may be written again while the bundle is open.
        self._record = b""
        with suppress(InputError):
            self._record = read_bundle_file(bundle.folder, problem_file_of(plan))
        self._need: MemoryNeed | None = None
        self._lock = threading.Lock()
        self._fitting = lru_cache(_REMEMBERED)(self._count_fitting)

    def in_flight(self, inputs: Sequence[Any], wanted: int) -> int:
        """How many of the `wanted` requests of this size fit at once. It raises if not even one does."""
        return self._fitting(*self._measured(inputs), wanted)

    def check_room(self, inputs: Sequence[Any], held: Mapping[str, int]) -> None:
        shapes, unranked_bytes, values = self._measured(inputs)
        peaks = {each.name: each.peak_bytes for each in self._plan.instances}
        if need := self._loaded_need():
            dimensions = [*self._sizes(shapes, unranked_bytes).values(), *values]
            peaks = {each.instance.name: each.peak_bytes for each in need.at(dimensions)}
        for instance in self._plan.instances:
            peak, others, limit = peaks.get(instance.name, 0), held.get(instance.name, 0), instance.max_memory_bytes
            if limit is not None and peak <= limit < peak + others:
                message = (
                    f"The step needs {peak:,} bytes on {quoted(instance.name)}, where other sequences hold {others:,}, "
                    f"and its max_memory_bytes is {limit:,}. End one of them, or partition again with a higher limit."
                )
                raise InputError("bad-input", message, "state")

    def _measured(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[int, ...], tuple[int, ...]]:
        """What decides a request's need: the open inputs' shapes, the unranked ones' bytes, and values that count."""
        shapes = tuple([() if inputs[at] is None else shape_of(inputs[at]) for at in self._labels])
        unranked_bytes = tuple([_bytes_of(inputs[at]) for at in self._unranked])
        values = tuple([value for at in self._counts for value in inputs[at].ravel().tolist()])
        return shapes, unranked_bytes, values

    def _sizes(self, shapes: Sequence[Sequence[int]], unranked_bytes: Sequence[int]) -> dict[str, int]:
        sizes = dict.fromkeys(self._assumed, 0) | dict(zip(self._unranked.values(), unranked_bytes, strict=True))
        for labels, shape in zip(self._labels.values(), shapes, strict=True):
            for axis, label in labels if shape else ():
                sizes[label] = max(sizes[label], shape[axis])
        return sizes

    def _count_fitting(
        self, shapes: Sequence[Sequence[int]], unranked_bytes: Sequence[int], values: Sequence[int], wanted: int
    ) -> int:
        plan, sizes = self._plan, self._sizes(shapes, unranked_bytes)
        larger = [label for label, size in sizes.items() if size > plan.up_to.get(label, self._assumed[label])]
        # A smaller input may make a larger tensor, as "32 - length" does.
        is_planned = not larger and all(label in plan.up_to or sizes[label] == self._assumed[label] for label in sizes)
        if is_planned and wanted <= plan.in_flight and not values:
            return wanted
        if (need := self._loaded_need()) is None:
            if larger:
                raise self._refusal(sizes, larger, "may break max_memory_bytes, since problem.json can't be read")
            return min(wanted, plan.in_flight)
        # Values that are no sizes change nothing, and leave a planned request as it was checked.
        is_planned = is_planned and not (values and need.reads_values)
        fitting = wanted
        for instance, peak_bytes, resting_bytes in need.at([*sizes.values(), *values]):
            limit = instance.max_memory_bytes or 0
            if peak_bytes > limit and not is_planned:
                where = f"{quoted(instance.name)}, whose max_memory_bytes is {limit:,}"
                raise self._refusal(
                    sizes,
                    larger or ([] if need.reads_values else list(sizes)),
                    f"needs {peak_bytes:,} bytes on {where}",
                )
            fitting = min(fitting, 1 + (limit - peak_bytes) // resting_bytes if resting_bytes else fitting)
        return min(wanted, max(fitting, plan.in_flight if is_planned else 1))

    def _loaded_need(self) -> MemoryNeed | None:
        """None if the bundle's `problem.json` is missing, altered or of a later release."""
        with self._lock:
            if self._record:
                labels = [*self._assumed, *chain.from_iterable(self._counts.values())]
                with suppress(InputError):
                    self._need = MemoryNeed(opened_from(self._record, self._plan, "bundle"), labels)
                self._record = b""
            return self._need

    def _refusal(self, sizes: Mapping[str, int], labels: Sequence[str], fault: str) -> InputError:
        unranked = self._unranked.values()
        shown = [f"{quoted(label)} of {sizes[label]:,}{' bytes' * (label in unranked)}" for label in labels[:5]]
        flags = [f"--up-to {shlex.quote(f'{label}={sizes[label]}')}" for label in labels if label not in unranked]
        smaller = "Give smaller inputs or start a new sequence" if self._plan.state else "Give smaller inputs"
        again = f"with {printable(' '.join(flags[:5]))} or " if flags else ""
        request = f"A request with {' and '.join(shown)}" if shown else "At the sizes that its values give, the request"
        message = f"{request} {fault}. {smaller}, or partition again {again}with a higher limit."
        return InputError("bad-input", message, "inputs")


def _count_of_sizes(spec: PlannedTensor) -> int:
    """How many elements the input has, if it could be a shape or a count. Otherwise 0."""
    sizes = [size for size in spec.shape or () if isinstance(size, int)]
    is_fixed = spec.shape is not None and len(sizes) == len(spec.shape) <= 1
    return (
        math.prod(sizes) if is_fixed and spec.dtype in ("int32", "int64") and math.prod(sizes) <= _HIGHEST_RANK else 0
    )


def _bytes_of(value: Any) -> int:
    """The size of an array, of a sequence of them, or of state that is on a device, whose type is taken as float32."""
    if isinstance(value, list):
        return sum(map(_bytes_of, value))
    if isinstance(value, np.ndarray):
        return value.nbytes
    return 4 * int(np.prod(shape_of(value))) if hasattr(value, "shape") else 0
