"""The form's fields. They come from the options' declarations, so that the page lacks none."""

from dataclasses import dataclass
from typing import Literal

from partita.basics.options.declaration import GROUP_TITLES, Group, Option
from partita.service.jobs.request_fields import DECLARED_FIELDS

Control = Literal["lines", "text", "number", "word", "switch", "choice"]


@dataclass(frozen=True, slots=True)
class FormField:
    name: str
    label: str
    control: Control
    placeholder: str
    note: str
    choices: tuple[str, ...]


def field_groups() -> dict[Group, list[FormField]]:
    """The fields that are typed, by group. The strategy has a control of its own, and files have the file list."""
    typed = [option for option in DECLARED_FIELDS.values() if option.name != "partitioner" and not option.is_uploaded]
    return {group: [_form_field(option) for option in typed if option.group == group] for group in GROUP_TITLES}


def file_roles() -> list[dict[str, str | bool]]:
    """The options that a chosen file can be given as. The text of a `typed` one goes into its field, to be edited."""
    return [
        {
            "name": option.name,
            "label": option.title,
            "group": option.group,
            "repeated": option.is_repeated,
            "typed": not option.is_uploaded,
        }
        for option in DECLARED_FIELDS.values()
        if option.syntax.is_file
    ]


def _form_field(option: Option) -> FormField:
    control = _control(option)
    # In a box of one line, grey text reads as the value that an empty box has.
    placeholder = option.example if control in ("lines", "text") else option.default_text
    note = option.description.replace("`", "")
    return FormField(option.name, option.title, control, placeholder, note, option.choices)


def _control(option: Option) -> Control:
    if option.is_repeated:
        return "lines"
    if option.choices:
        return "choice"
    if option.syntax.is_file:
        return "text"
    if option.type is bool:
        return "switch"
    is_number = option.type in (int, float, int | None, float | None) and option.syntax.is_checked_by_type
    return "number" if is_number else "word"
