"""An option is declared once, as a key of a TypedDict: `effort: Annotated[float, Option("X", "Scales ...")]`.

The flag, the HTTP field and its schema, the web page's field and the plan's id all come from that. The TypedDict is
also the type of Python's keywords, and of the parsed options that the rest of Partita reads.
"""

from collections.abc import Mapping
from functools import cache, reduce
from operator import or_
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args, get_origin

_Options = TypeVar("_Options", bound=Mapping[str, Any])
Unparsed = TypeVar("Unparsed")
"""The other forms that a caller may give an option in. It is `AnyForm` for keywords, and `Never` once parsed."""

Group = Literal["sizes", "planning", "accuracy", "costs", "gates", "sweep"]
GROUP_TITLES: dict[Group, str] = {
    "sizes": "Sizes and state",
    "planning": "Objective, search and placement",
    "accuracy": "Accuracy",
    "costs": "Cost tables",
    "gates": "Gates",
    "sweep": "Sweep",
}


class Syntax:
    """A number, a switch, a word or a list of words, which pydantic checks against the option's type."""

    is_repeated = False
    is_file = False
    is_checked_by_type = True

    def parse(self, given: Any, option: "Option") -> Any:
        """The typed value for a request's text or JSON, which is a list if the option may be repeated.

        A ValueError's message is shown after the option's name.
        """
        return given

    def to_json(self, value: Any, option: "Option") -> Any:
        """The JSON from which `parse` gives this value again. It is what is sent, stored and hashed."""
        return value

    def json_schema(self, option: "Option") -> dict[str, Any] | None:
        """The schema of what `parse` takes, or None for that of the option's type."""
        return None


class Option(NamedTuple):
    metavar: str
    """How `--help` writes the value, such as NAME=N. It is empty for a switch, and for a choice among words."""
    help: str
    """One or two sentences. Another option's name stands in backticks."""
    default: Any = None
    """For an option that can't be repeated. One that can is empty by default."""
    example: str = ""
    """A value as typed on the command line, for errors and for the web page."""
    label: str = ""
    """What the web page calls it, if not by its name."""
    group: Group = "planning"
    """Its heading in `--help` and on the web page."""
    bounds: Mapping[str, float] = {}
    """The limits of a number, under pydantic's names: gt, ge, lt and le."""
    syntax: Syntax = Syntax()
    """How to read a value whose type doesn't say."""
    name: str = ""
    """Its key in the TypedDict, which `declared_options` fills in."""
    type: Any = None
    """Its type once parsed, which `declared_options` fills in."""

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def title(self) -> str:
        return self.label or self.name.replace("_", " ").capitalize()

    @property
    def description(self) -> str:
        """The help, for a place that shows no flag and so must say how an entry is written."""
        return f"{self.metavar}: {self.help}" if self.syntax.is_repeated else self.help

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def is_repeated(self) -> bool:
        return self.syntax.is_repeated or get_origin(self.type) is list

    @property
    def is_uploaded(self) -> bool:
        """Whether a form takes it only as a file. A file whose value is its text can be typed instead."""
        return self.syntax.is_file and self.type is not str

    @property
    def default_text(self) -> str:
        """The default as a user would type it. It is empty if there is none, and for a switch."""
        if self.default is None or self.type is bool:
            return ""
        return f"{self.default:g}" if isinstance(self.default, float) else str(self.default)

    def default_value(self) -> Any:
        return self.parse([]) if self.is_repeated else self.default

    def parse(self, given: Any) -> Any:
        return self.syntax.parse([given] if self.is_repeated and not isinstance(given, list) else given, self)

    def to_json(self, value: Any) -> Any:
        return self.syntax.to_json(value, self)


@cache
def declared_options(declaration: type) -> dict[str, Option]:
    """The options of a TypedDict by name, in the order of their declaration."""
    options = {}
    for name, annotation in declaration.__annotations__.items():
        kind, option = get_args(annotation)
        options[name] = option._replace(name=name, type=_parsed_type(kind))
    return options


def default_options(declaration: type[_Options]) -> _Options:
    """The TypedDict with every option at its default."""
    return cast(_Options, {name: option.default_value() for name, option in declared_options(declaration).items()})


def _parsed_type(kind: Any) -> Any:
    if Unparsed not in get_args(kind):
        return kind
    return reduce(or_, (member for member in get_args(kind) if member is not Unparsed))
