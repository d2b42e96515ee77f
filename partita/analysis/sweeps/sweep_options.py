"""The option that makes a request a sweep."""

import re
from typing import Annotated, Any, TypeAlias, TypedDict

from partita.basics.errors import InputError, printable, quoted
from partita.basics.options.declaration import Option
from partita.basics.options.syntax import Entries

Axes: TypeAlias = dict[str, list[int | float | str]]
"""The values to try, by DEVICE.FIELD or dim.NAME."""


class _Axes(Entries):
    """A value that is given as text stays text, since only the varied field knows whether it takes `8MiB`."""

    noun = "values to vary"
    advice = " A dimension is varied like dim.batch_size=1,8."

    def parse_value(self, name: str, given: Any, option: Option) -> list[int | float | str]:
        if isinstance(given, str):
            given = [word.strip() for word in given.split(",") if word.strip()]
        values = given if isinstance(given, list) else [given]
        if not values or any(type(value) not in (int, float, str) for value in values):
            raise ValueError(given)
        for value in values:
            if isinstance(value, str) and re.match(r"0\d\d", value):
                advice = "Commas separate the values: write 1000, not 1,000."
                raise InputError("bad-option", f"{printable(name)} can't be {quoted(value, 40)}. {advice}", option.name)
        return values

    def collect(self, entries: list[tuple[str, Any]], option: Option) -> dict[str, Any]:
        axes: dict[str, Any] = {}
        for name, values in entries:
            if name in axes:
                message = f"{quoted(name)} is varied twice. Give all its values at once, with commas between them."
                raise InputError("bad-option", message, option.name)
            axes[name] = values
        return axes

    def text(self, name: str, value: list[int | float | str]) -> str:
        return f"{name}={','.join(map(str, value))}"


class SweepOptions(TypedDict):
    vary: Annotated[
        Axes,
        Option(
            "DEVICE.FIELD=A,B,C",
            "The values to try for a device's numeric field, or for dim.NAME. Every combination is planned.",
            example="npu.count=1,2,4",
            label="Values to try",
            group="sweep",
            syntax=_Axes(),
        ),
    ]
