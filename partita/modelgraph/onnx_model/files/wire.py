"""Protobuf's wire format, as far as it takes to leave large weights on disk.

A message is a run of (tag, payload) fields, and nested ones state their length, so a scan can step over them.
See https://protobuf.dev/programming-guides/encoding/.
"""

from collections.abc import Iterator
from typing import BinaryIO

from onnx import TensorProto

LARGE = 4096
"""A weight of at least this many bytes stays on disk. A lower limit would save memory, and cost more reads."""
OWN_FILE = "\0"
"""The external data location that stands for the model's own file."""
GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD = 7, 5, 9

_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_WINDOW = 1 << 14
"""The bytes read at a time while scanning. More means fewer reads, but more of each weight read in vain."""
_MAX_DEPTH = 100  # Protobuf's own limit.
# The fields that lead to tensors, by message and field number in onnx.proto.
_PATHS = {
    "model": {GRAPH_FIELD: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", INITIALIZER_FIELD: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
# Packed float_data and double_data have the same bytes as raw_data.
_DATA_FIELDS = (RAW_DATA_FIELD, 4, 10)


class MalformedError(Exception):
    pass


class TruncatedError(MalformedError):
    pass


class TooDeepError(MalformedError):
    pass


def field_header(number: int, length: int) -> bytes:
    """Return the tag and length that come before a nested message or a bytes field."""
    return _varint(number << 3 | _DELIMITED) + _varint(length)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def without_weights(file: BinaryIO, size: int) -> bytes:
    """Return the model in an open file, with each large tensor turned into external data at `OWN_FILE`."""
    return _Scanner(file, size).strip("model", 0, size, 0)


class _Scanner:
    # Reads, and doesn't map: mapped pages would count as the process's memory.
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._window = b""
        self._window_start = 0

    def strip(self, message: str, start: int, end: int, depth: int) -> bytes:
        """Return the bytes of the message between two offsets, without the data of its large tensors."""
        if depth > _MAX_DEPTH:
            raise TooDeepError
        if message == "tensor":
            return self._strip_tensor(start, end)
        parts, kept_from = [], start
        for number, field_start, payload, field_end in self._fields(start, end):
            if field_end - payload >= LARGE and number in _PATHS[message]:
                inner = self.strip(_PATHS[message][number], payload, field_end, depth + 1)
                parts += [self._read(kept_from, field_start), field_header(number, len(inner)), inner]
                kept_from = field_end
        return b"".join([*parts, self._read(kept_from, end)])

    def _strip_tensor(self, start: int, end: int) -> bytes:
        data = [field for field in self._fields(start, end) if field[0] in _DATA_FIELDS]
        if len(data) != 1 or data[0][3] - data[0][2] < LARGE:
            return self._read(start, end)
        _, field_start, payload, field_end = data[0]
        rest = self._read(start, field_start) + self._read(field_end, end)
        tensor = TensorProto.FromString(rest)
        if tensor.data_location != TensorProto.EXTERNAL:
            refer(tensor, OWN_FILE, payload, field_end - payload)
        return tensor.SerializeToString()

    def _fields(self, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield each field's number, and the offsets of its start, its payload and its end."""
        while start < end:
            tag, payload = self._read_varint(start)
            if tag & 7 == _DELIMITED:
                length, payload = self._read_varint(payload)
                field_end = payload + length
            elif tag & 7 == 0:
                field_end = self._read_varint(payload)[1]
            elif tag & 7 in _FIXED_WIDTHS:
                field_end = payload + _FIXED_WIDTHS[tag & 7]
            else:
                raise MalformedError
            if tag < 8 or field_end > end:
                raise TruncatedError if field_end > self._size else MalformedError
            yield tag >> 3, start, payload, field_end
            start = field_end

    def _read_varint(self, position: int) -> tuple[int, int]:
        at = position - self._window_start
        if at < 0 or at + 10 > len(self._window):
            self._window, self._window_start, at = self._read(position, position + _WINDOW), position, 0
        if at < len(self._window) and (first := self._window[at]) < 0x80:
            return first, position + 1  # Most tags and lengths are one byte.
        value = 0
        for count, byte in enumerate(self._window[at : at + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, position + count + 1
        raise TruncatedError if position + 10 > self._size else MalformedError

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def refer(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make `tensor` point at external data."""
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
