"""What planning makes small: the time of one request, or the time between results in a stream."""

from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from pydantic_core import CoreSchema

Measure = Literal["latency", "period"]

_Ms_co = TypeVar("_Ms_co", covariant=True)


class _Times(Protocol[_Ms_co]):
    @property
    def latency_ms(self) -> _Ms_co: ...
    @property
    def period_ms(self) -> _Ms_co: ...


class Objective(StrEnum):
    """An objective equals its name, and is printed and stored as that."""

    LATENCY = "latency"
    THROUGHPUT = "throughput"

    @property
    def is_streamed(self) -> bool:
        """Whether requests overlap. If so, the busiest instance sets the time. If not, the longest path does."""
        return self is Objective.THROUGHPUT

    @property
    def measure(self) -> Measure:
        """The name of the time that this objective minimizes."""
        return "period" if self.is_streamed else "latency"

    @property
    def other(self) -> "Objective":
        return Objective.LATENCY if self.is_streamed else Objective.THROUGHPUT

    def ms(self, times: _Times[_Ms_co]) -> _Ms_co:
        """The time that this objective minimizes: the period or the latency of `times`."""
        return times.period_ms if self.is_streamed else times.latency_ms

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: object) -> "CoreSchema":
        # `--help` reads this module, and must not wait for Pydantic.
        from pydantic_core import core_schema

        # Pydantic would dump an enum's member, which YAML can't write, and describe it behind a reference.
        names = core_schema.literal_schema([objective.value for objective in cls])
        as_name = core_schema.plain_serializer_function_ser_schema(str, return_schema=names)
        return core_schema.no_info_after_validator_function(cls, names, serialization=as_name)


# An objective as callers give it. To a type checker, a name is no `Objective` and an `Objective` is no name.
if TYPE_CHECKING:
    ObjectiveName: TypeAlias = Literal["latency", "throughput"] | Objective
else:
    ObjectiveName = Literal["latency", "throughput"]
