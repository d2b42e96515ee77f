"""Finds the operations that handle integers which are too large for a device."""

from collections.abc import Iterator

from onnx import TensorProto

from partita.accuracy.hazards.bounds import Bounds
from partita.accuracy.hazards.dataflow import Dataflow, Flag, Operation, Value, reach
from partita.accuracy.hazards.intervals import Interval
from partita.accuracy.hazards.operators import CASTS, CHEAP, CLAMPED

_INT32 = Interval(-(2**31), 2**31 - 1)
_64_BITS = (TensorProto.INT64, TensorProto.UINT64)


def _is_wide(value: Value, bounds: Bounds) -> bool:
    return value.info.dtype in _64_BITS and not (bounds.of(value) or _INT32).within(_INT32)


def wide_integers(flow: Dataflow, bounds: Bounds) -> Iterator[Flag]:
    """Yield each operation that reads or writes what may not fit 32 bits. Even moving it would cut it short."""
    for operation in flow.operations:
        for value in (*operation.writes, *operation.reads):
            if _is_wide(value, bounds) and not _means_no_limit(value, operation):
                yield operation, value
                break


def _means_no_limit(value: Value, operation: Operation) -> bool:
    """Whether it is a constant such as a Slice's end of INT64_MAX, which a compiler reads before it narrows."""
    positions = [position for position, each in enumerate(operation.inputs) if each is value]
    return value.is_weight and set(positions) <= set(CLAMPED.get(operation.op, ()))


def large_remainders(flow: Dataflow, bounds: Bounds, largest_whole: int) -> Iterator[Flag]:
    """Yield each Mod of integers that the device's floats can't hold. QNN computes it in floats.

    Arithmetic on open sizes is left out, since QNN takes none.
    """
    for operation in flow.operations:
        for value in operation.reads if operation.op == "Mod" else ():
            interval = None if value.is_float or value.known_sizes else bounds.of(value)
            if interval and interval.magnitude > largest_whole:
                yield operation, value


def wide_floats(flow: Dataflow, bounds: Bounds, from_integers: set[Value]) -> Iterator[Flag]:
    """Yield the cheap arithmetic on floats that were cast from wide integers, as a timestamp is to be scaled.

    It ends where they meet other floats, unless the model takes the care to go on in float64.
    """

    def onward(value: Value) -> Iterator[Value]:
        for reader in value.readers:
            for result in reader.writes if reader.op in CHEAP else ():
                if result in from_integers or result.info.dtype == TensorProto.DOUBLE:
                    yield result

    casts = {
        result: source
        for operation in flow.operations
        if operation.op in CASTS
        for source, result in zip(operation.reads, operation.writes, strict=False)
        if result.is_float and _is_wide(source, bounds) and _comes_from_integers(source)
    }
    for value, cast in reach(casts, onward).items():
        for operation in filter(None, (value.writer, *value.readers)):
            if operation.op in CHEAP:
                yield operation, casts[cast]


def _comes_from_integers(value: Value) -> bool:
    """A float that is cast to an integer and back is only truncated, and is no larger for it."""
    return value.writer is None or not value.writer.float_reads
