"""Turns pydantic's findings into errors that people can act on."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from partita.basics.errors import InputError, did_you_mean, printable, quoted

_Model = TypeVar("_Model", bound=BaseModel)
_MAX_FAULTS_SHOWN = 5


def validated(model: type[_Model], data: Any, field: str | None, what: str) -> _Model:
    """Validates `data` as a `model`, or raises an error about `what` ("The devices file") with a line for each fault.

    If `field` is None, the error's field is the top-level key at fault.
    """
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_url=False)
    # A misspelt field also shows as a missing one; the misspelling is the cause.
    faults.sort(key=lambda fault: fault["type"] != "extra_forbidden")
    lines = list(dict.fromkeys(_describe(model, fault) for fault in faults[: 4 * _MAX_FAULTS_SHOWN]))[
        :_MAX_FAULTS_SHOWN
    ]
    code = f"bad-{field or 'option'}"
    top = str(faults[0]["loc"][0]) if faults[0]["loc"] else None
    raise InputError(code, "\n  ".join([f"{what} can't be used:", *lines]), field or top)


def _describe(model: type[BaseModel], fault: Any) -> str:
    steps = fault["loc"]
    if fault["type"] == "extra_forbidden":
        schema = model.model_json_schema(mode="serialization")
        known = {name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", ())}
        key = str(steps[-1])
        return f"{_path(steps[:-1])}unknown field {quoted(key)}.{did_you_mean(key, known - {key})}"
    if fault["type"] == "value_error":
        return f"{_path(steps)}{fault['ctx']['error']}"
    problem = "should be an object with named fields" if fault["type"] == "model_type" else fault["msg"]
    given = fault["input"]
    shown = f", not {printable(repr(given)[:80])}" if isinstance(given, str | int | float | None) else ""
    return f"{_path(steps)}{problem[:1].lower()}{problem[1:]}{shown}."


def _path(steps: tuple[int | str, ...]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{printable(step[:80])}" for step in steps)
    return f"{path.lstrip('.')}: " if path else ""
