"""Checks the functions' arguments, and turns them into what the packages below take."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import wraps
from numbers import Number
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from partita.api.argument_types import AnyModel
from partita.basics.errors import InputError, did_you_mean, file_error, quoted

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def job(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Lets a public function take NumPy's numbers, and makes a full disk or a missing permission a `PartitaError`."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        for name, value in keywords.items():
            # A tolerance that was computed from an array, for example, is a NumPy number.
            if isinstance(value, Number) and hasattr(value, "item"):
                keywords[name] = value.item()
        try:
            return function(*arguments, **keywords)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise file_error(error) from error

    return call


def known_keywords(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The keywords that aren't None. It refuses one that the TypedDict lacks, which Python itself would let pass."""
    for name in given.keys() - kind.__annotations__:
        raise InputError(
            "bad-option", f"There is no option {quoted(name)}.{did_you_mean(name, kind.__annotations__)}", name
        )
    return {name: value for name, value in given.items() if value is not None}


def as_path(value: object, field: str) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InputError("bad-option", f"{field} should be a path, not this {type(value).__name__}.", field)
    return Path(value)


def as_list(value: Any) -> list[Any]:
    """The items of a list or a tuple. Any other value stands for a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def paths_among(*values: object) -> list[Path]:
    """The paths in these arguments, each of which may also be a list, or an object in memory."""
    return [Path(each) for value in values for each in as_list(value) if isinstance(each, str | os.PathLike)]


def check_number(value: object, field: str, least: float = 0, most: float = math.inf) -> None:
    if not (isinstance(value, int | float) and least <= value <= most and math.isfinite(value)):
        upper = f"to {most:g}" if most < math.inf else "up"
        raise InputError("bad-option", f"--{field.replace('_', '-')} should be a number from {least:g} {upper}.", field)


def as_json(value: Any, field: str) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (AttributeError, TypeError, ValueError, RecursionError):
        message = f"{field} should hold only numbers, strings, and lists and dicts of them."
        raise InputError("bad-option", message, field) from None


def as_json_value(value: Any, field: str) -> Any:
    """A copy of `value` that has only JSON's types, as if it had come in a request."""
    return json.loads(as_json(value, field))


def _plain(item: Any) -> Any:
    """Turns any mapping, set, range or path, and NumPy's arrays and numbers, into the types that JSON has."""
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    if isinstance(item, range):
        return list(item)
    return sorted(item) if isinstance(item, Set) else item.tolist()


@contextmanager
def model_file(model: AnyModel) -> Iterator[Path]:
    """The model's path. One in memory gets a temporary file, from which its weights are streamed like any others."""
    if isinstance(model, str | os.PathLike):
        yield as_path(model, "model")
        return
    with tempfile.TemporaryDirectory(prefix="partita-") as folder:
        path = Path(folder, "model")
        if isinstance(model, Mapping):
            path.write_text(as_json(model, "model"))
        else:
            from partita.modelgraph.onnx_model.files.model_parser import save_copy

            save_copy(model, path)
        yield path
