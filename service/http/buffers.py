"""Shares a fixed amount of memory among the bodies that are being received and sent.

The n-th transfer at once gets an n-th of it. So n clients that stall hold about log n times that amount, plus the
smallest buffer each.
"""

from collections.abc import Iterator
from contextlib import contextmanager

# A larger buffer needs fewer hand-overs between threads and spares more bodies a file. It costs each client that much.
MIN_BUFFER_BYTES, MAX_BUFFER_BYTES = 32 << 10, 1 << 20
# More lets more transfers run at full speed, and lets those that stall hold more.
_SHARED_BYTES = 4 << 20

_transfers = 0


@contextmanager
def transfer() -> Iterator[None]:
    """Counts a body as being received or sent while the block runs."""
    global _transfers
    _transfers += 1
    try:
        yield
    finally:
        _transfers -= 1


def buffer_bytes() -> int:
    """How much of its body a transfer may hold in memory, given how many are under way."""
    return min(max(_SHARED_BYTES // max(_transfers, 1), MIN_BUFFER_BYTES), MAX_BUFFER_BYTES)
