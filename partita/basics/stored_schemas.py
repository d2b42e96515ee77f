"""Schemas that fix what a stored file holds, whatever becomes of the classes that Partita works with."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError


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
