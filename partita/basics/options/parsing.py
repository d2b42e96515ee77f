"""Checks the values of declared options, and turns them into JSON and back."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from partita.basics.options.declaration import declared_options
from partita.basics.validation import validated

_Options = TypeVar("_Options", bound=Mapping[str, Any])


def parse_options(declaration: type[_Options], given: Mapping[str, Any], what: str = "The options") -> _Options:
    """Every option of the TypedDict: parsed from `given`, or at its default. Other keys of `given` are ignored."""
    options = declared_options(declaration)
    values = {name: value for name, value in given.items() if name in options}
    return cast(_Options, dict(validated(_validator(declaration), values, None, what)))


def options_json(declaration: type[_Options], values: _Options) -> dict[str, Any]:
    """The fields of a JSON request that gives these values. Those at their defaults are left out."""
    return {
        name: option.to_json(values[name])
        for name, option in declared_options(declaration).items()
        if values[name] != option.default_value()
    }


def options_schema(declaration: type) -> dict[str, dict[str, Any]]:
    """The JSON schema of each option, by name."""
    by_type = _validator(declaration).model_json_schema()["properties"]
    schemas = {}
    for name, option in declared_options(declaration).items():
        own = option.syntax.json_schema(option)
        default = [] if option.is_repeated else option.default
        schemas[name] = {**(own or by_type[name]), "title": option.title, "description": option.description}
        # A syntax's own schema doesn't allow null, so null can't be its default.
        if default is not None or own is None:
            schemas[name]["default"] = default
    return schemas


@cache
def _validator(declaration: type) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, option in declared_options(declaration).items():
        kind = option.type if option.syntax.is_checked_by_type else Any
        bounds: Mapping[str, Any] = option.bounds
        checked = Annotated[kind, Field(**bounds), BeforeValidator(option.parse)]  # type: ignore[valid-type]
        fields[name] = checked, Field(default_factory=option.default_value)
    return create_model(declaration.__name__, __config__=ConfigDict(allow_inf_nan=False), **fields)
