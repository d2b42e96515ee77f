"""How a decoder with a fixed cache is fed. It is `cache` in `plan.json`."""

from typing import Annotated

from pydantic import Field

from partita.basics.records import Record

_Axis = Annotated[int, Field(ge=0)]


class CacheTensor(Record):
    """One tensor of the cache, with a row for each token."""

    input: str
    """The earlier tokens' rows are its last ones, oldest first. The rows before them are zeros."""
    output: str
    """It holds only the rows of the run's own tokens."""
    axis: _Axis
    """The axis of the rows."""


class FixedCache(Record):
    """A run takes as many tokens as its variant has room for: first the new ones, and then padding."""

    length: Annotated[int, Field(ge=1)]
    """How many rows each tensor of the cache has."""
    tensors: Annotated[list[CacheTensor], Field(min_length=1)]
    dimension: str
    """The key of each variant's `dims` that says how many tokens it has room for."""
    token_axes: dict[str, _Axis]
    """The original model's inputs and outputs that have an entry for each new token, with that axis. An input is
    padded by repeating its last entry."""
    mask: str
    """The input with a column for each row of the cache, and then for each of the run's tokens. It has 0 for the free
    rows, the caller's mask for the earlier and the new tokens, and 1 for the padding."""
    adds_mask: bool = False
    """Whether the original model has no mask. Each token then has 1."""
    positions: str | None = None
    """An input that the original model lacks. For each of the run's tokens, it has the number of tokens before it."""
