"""HTTP's gzip and deflate content codings."""

import zlib

from partita.basics.errors import InputError

IDENTITY = "identity"
_WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
CODINGS = (IDENTITY, *_WINDOW_BITS)
# How much input zlib gets at once. It copies what follows the end of a gzip member, so larger steps make many small
# members slow, and smaller steps take more calls.
_STEP_BYTES = 1 << 16


def compressed(data: bytes, coding: str) -> bytes:
    return data if coding == IDENTITY else zlib.compress(data, zlib.Z_BEST_SPEED, _WINDOW_BITS[coding])


def decompressed(data: bytes, coding: str, limit: int) -> bytes:
    """Decompresses a body. It raises an error as soon as the result passes `limit`, however far the data expands."""
    if coding == IDENTITY:
        return data
    whole, stream, start = bytearray(), zlib.decompressobj(_WINDOW_BITS[coding]), 0
    try:
        while start < len(data):
            # gzip allows several members in a row.
            if stream.eof:
                stream = zlib.decompressobj(_WINDOW_BITS[coding])
            step = data[start : start + _STEP_BYTES]
            whole += stream.decompress(step, limit + 1 - len(whole))
            if len(whole) > limit:
                raise InputError("too-large", f"The body decompresses to over {limit:,} bytes (--max-tensors).")
            start += len(step) - len(stream.unused_data)
    except zlib.error as error:
        raise InputError("bad-encoding", f"The body is not valid {coding} data: {error}.") from None
    if not stream.eof:
        raise InputError("bad-encoding", f"The body's {coding} data is cut short. Send it again.")
    return bytes(whole)
