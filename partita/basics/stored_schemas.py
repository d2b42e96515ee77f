"""Schemas that fix what a stored file holds, whatever becomes of the classes that Partita works with."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer, ValidationError


class StoredSchema(BaseModel):
    """What a released version of Partita can read. Its keys, types and defaults never change."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def fits(cls, document: Any) -> bool:
        """Whether the JSON has only keys and values that the schema knows."""
        try:
            cls.model_validate(document)
        except ValidationError:
            return False
        return True

    @classmethod
    def of(cls, live: object) -> Self:
        """The stored form of an object that has attributes of the same names."""
        return cls.model_validate(live, from_attributes=True)

    @classmethod
    def serializer(cls) -> PlainSerializer:
        """For `Annotated`: a field whose value is written with this schema's keys, and no others."""
        return PlainSerializer(cls.of, return_type=cls)
