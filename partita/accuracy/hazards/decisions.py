"""Finds the floats whose rounding decides something.

Where a step function of a float gives a size, an index or a branch, one flipped step changes everything, so all the
float work that it depends on must be exact. Where floats are only ranked or thresholded to select among candidates, a
flip swaps two that are nearly equal. There only the deciding nodes and the cheap arithmetic before them must be exact,
and the samples judge the rest. Each walk visits a value once.
"""

from collections.abc import Iterator

from onnx import TensorProto

from partita.accuracy.hazards.bounds import Bounds
from partita.accuracy.hazards.dataflow import Dataflow, Flag, Operation, Value, reach, results_of
from partita.accuracy.hazards.intervals import around_zero
from partita.accuracy.hazards.operators import (
    CASTS,
    CHEAP,
    COMPARISONS,
    COPIES,
    FILTERS,
    LOOKUPS,
    RANKINGS,
    ROUNDINGS,
)
from partita.modelgraph.onnx_model.op_schemas import DEQUANTIZE

_STEPS = CASTS | COMPARISONS | ROUNDINGS
_NOT_QUANTIZED = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)


class Decisions:
    """What must be exact in a model, on a device whose floats hold the whole numbers up to `largest_whole`."""

    def __init__(self, flow: Dataflow, bounds: Bounds, largest_whole: int) -> None:
        self._flow = flow
        self._bounds = bounds
        self._held = around_zero(largest_whole)
        sizes = [value for operation in flow.operations for value in operation.sizes if not value.is_weight]
        self._deciding = reach(sizes, _sources)
        self.from_integers = self._floats_from_integers()
        """The floats that cheap arithmetic makes of integers and weights alone."""
        self._deciding = reach([*sizes, *self._steps_of_large_integers()], _sources)

    def flags(self) -> Iterator[Flag]:
        yield from self._exact_work()
        yield from self._selections()

    def _is_rounded(self, value: Value) -> bool:
        """Whether it is a float that the device may not hold exactly."""
        return value.is_float and not ((interval := self._bounds.of(value)) and interval.within(self._held))

    def _exact_work(self) -> Iterator[Flag]:
        """Yield the float work that sizes, indices and branches depend on, each with the next step's operand.

        Even small whole numbers count, since a device may hand back 2.0000002 for 2.
        """
        steps = [value for operation in self._flow.operations if _is_step(operation) for value in operation.writes]
        reasons = reach((value for value in steps if value in self._deciding), _sources)
        for value in self._deciding:
            if value.writer and not _selects(value) and (value.is_float or value.writer.float_reads):
                yield value.writer, _float_before(reasons.get(value, self._deciding[value]))
        for operation in self._flow.operations:
            yield from ((operation, size) for size in operation.sizes if size.is_computed_float)

    def _floats_from_integers(self) -> set[Value]:
        """Find `from_integers`. The result of a rounding that decides counts as an integer too."""
        found: set[Value] = set()
        for operation in self._flow.operations:
            floats = operation.float_reads
            is_whole = operation.op in ROUNDINGS and any(value in self._deciding for value in operation.writes)
            # These make real numbers of integers: an embedding's rows, or a quantized tensor's values.
            is_decoding = operation.op in DEQUANTIZE or (operation.op in LOOKUPS and not floats)
            if is_whole or (operation.op in CHEAP and not is_decoding and found.issuperset(floats)):
                found.update(value for value in operation.writes if value.is_float)
        return found

    def _steps_of_large_integers(self) -> Iterator[Value]:
        """Yield what must be exact since it is an integer that went through floats, such as an id above 2,048.

        That is a step function of such floats, or an output that is a copy of one.
        """
        large = [
            value
            for operation in self._flow.operations
            if operation.op in ROUNDINGS or (operation.op in CASTS and not operation.float_reads)
            for value in operation.writes
            if value in self.from_integers and self._is_rounded(value)
        ]
        for value in reach(large, lambda value: filter(self.from_integers.__contains__, results_of(value, CHEAP))):
            for reader in value.readers:
                if _is_step(reader) and self.from_integers.issuperset(reader.float_reads):
                    yield from reader.writes
        copies = reach(large, lambda value: filter(self.from_integers.__contains__, results_of(value, COPIES)))
        yield from filter(copies.__contains__, self._flow.outputs)

    def _selections(self) -> Iterator[Flag]:
        """Yield the nodes that rank or threshold floats to select, and the cheap arithmetic that only leads to them."""
        operations = self._flow.operations
        conditions = [value for each in operations if each.op in FILTERS and (value := each.input(FILTERS[each.op]))]
        thresholds = reach(conditions, lambda value: () if _reads_floats(value) else _sources(value))
        selectors = [each for each in operations if each.op in RANKINGS or each.op == "NonZero"]
        selectors += [value.writer for value in thresholds if value.writer and _is_step(value.writer)]
        compared = []
        for selector in selectors:
            if floats := list(filter(self._is_rounded, selector.float_reads)):
                compared += floats
                yield selector, floats[0]
        # A residual stream is a chain of cheap sums, which would lead back through the whole backbone.
        heavy = [each for each in operations if each.op not in CHEAP and each.op not in RANKINGS]
        fed = [value for each in heavy if any(result.is_float for result in each.writes) for value in each.float_reads]
        backbone = reach(fed, _cheap_sources)
        for value, reason in reach(compared, lambda value: () if value in backbone else _cheap_sources(value)).items():
            if value.writer and value.writer.op in CHEAP and value not in backbone:
                yield value.writer, reason


def _is_step(operation: Operation) -> bool:
    """Whether it is a step function of a float."""
    is_float_cast = operation.op in CASTS and any(value.is_float for value in operation.writes)
    return operation.op in _STEPS and not is_float_cast and bool(operation.float_reads)


def _reads_floats(value: Value) -> bool:
    return value.is_float or bool(value.writer and value.writer.float_reads)


def _selects(value: Value) -> bool:
    """Whether it says which elements were selected. Any operator that makes indices of floats, but a step, selects."""
    if value.writer is None or value.writer.op in _STEPS:
        return False
    is_index = value.info.dtype in _NOT_QUANTIZED and bool(value.writer.float_reads)
    return is_index or value.writer.op in ("NonZero", "Hardmax")


def _sources(value: Value) -> list[Value]:
    """Return the values that a value is computed from. What was selected is left to the samples."""
    if value.writer is None or _selects(value):
        return []
    reads = value.writer.reads[:1] if value.writer.op == "Compress" else value.writer.reads
    return [read for read in reads if not read.is_weight]


def _cheap_sources(value: Value) -> list[Value]:
    return value.writer.float_reads if value.writer and value.writer.op in CHEAP else []


def _float_before(value: Value) -> Value:
    """Return the float that a step's result is made of, and any other value as it is."""
    return value.writer.float_reads[0] if value.writer and _is_step(value.writer) else value
