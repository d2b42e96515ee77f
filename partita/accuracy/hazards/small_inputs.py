"""Tells which of a model's integer inputs are small, though no run would fail if they weren't."""

import re
from collections.abc import Container, Iterator
from typing import Literal, TypeAlias, get_args

from onnx import TensorProto

from partita.accuracy.hazards.dataflow import Dataflow, Operation, Value, is_constant, reach, results_of
from partita.accuracy.hazards.intervals import LONGEST, MASK, Interval, around_zero
from partita.accuracy.hazards.operators import COMPARISONS, COPIES, HASHING
from partita.modelgraph.onnx_model.dtypes import INTEGERS

_MASK_NAME = re.compile(r"mask", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"position|length|(^|[^a-z]|seq)(pos|len)s?([^a-z]|$)", re.IGNORECASE)
_ANY_SIZE = around_zero(LONGEST)
_Use: TypeAlias = Literal["hash", "mask", "length", "index or flag", "other"]


def small_inputs(flow: Dataflow) -> Iterator[tuple[Value, Interval]]:
    """Yield the integer inputs that are masks, positions or lengths, by their name or by the use of their copies."""
    inputs = [value for value in flow.inputs if value.info.dtype in INTEGERS]
    copies = reach(inputs, lambda value: results_of(value, COPIES))
    ranges = [value for operation in flow.operations if operation.op == "Range" for value in operation.writes]
    positions = reach(ranges, lambda value: results_of(value, COPIES))
    used: dict[_Use, list[Value]] = {use: [] for use in get_args(_Use)}
    for value in copies:
        for reader in value.readers:
            if value.info.dtype != TensorProto.BOOL and (use := _use(value, reader, positions)):
                used[use].append(value)
    used["other"] += (value for value in flow.outputs if value.info.dtype != TensorProto.BOOL)

    def originals(value: Value) -> list[Value]:
        writer = value.writer if value in copies else None
        return [read for read in writer.reads if read not in writer.sizes] if writer else []

    has = {use: reach(values, originals) for use, values in used.items()}
    for value in inputs:
        if value in has["hash"]:
            continue
        if value in has["length"] or _LENGTH_NAME.search(value.name):
            yield value, _ANY_SIZE
        elif value in has["mask"] or _MASK_NAME.search(value.name):
            yield value, MASK
        elif value in has["index or flag"] and value not in has["other"]:
            # One such use isn't enough: another column of the input may hold timestamps.
            yield value, _ANY_SIZE


def _use(value: Value, reader: Operation, positions: Container[Value]) -> _Use | None:
    """Return what the reader takes the value for, or None if it only copies it."""
    if reader.op == "Slice" and value in reader.sizes:
        # A start is a position, but an end may be INT64_MAX.
        return "length" if value is reader.input(1) else "other"
    if value in reader.sizes:
        return "other" if reader.op == "Range" else "index or flag"
    if reader.op in COPIES:
        return "index or flag" if any(result.info.dtype == TensorProto.BOOL for result in reader.writes) else None
    if reader.op in HASHING:
        return "hash"
    if reader.op == "Sub" and is_constant(reader.input(0), 1):
        return "mask"
    if reader.op in COMPARISONS and any(other in positions for other in reader.reads):
        return "length"
    if reader.op in COMPARISONS and any(is_constant(other, flag) for other in reader.reads for flag in (0, 1)):
        return "index or flag"
    return "other"
