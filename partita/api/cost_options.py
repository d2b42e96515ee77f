"""The options that give cost tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Never, Optional, TypedDict

from partita.basics.options.declaration import Option, Unparsed
from partita.basics.options.syntax import File
from partita.basics.text_files import read_bytes

if TYPE_CHECKING:
    from partita.devices.cost_tables import CostTable


class _Table(File):
    """Its methods import what they need, so that `--help` doesn't load pydantic."""

    def is_content(self, given: object) -> bool:
        from partita.devices.cost_tables import CostTable

        return isinstance(given, CostTable | Mapping)

    def load(self, path: Path, option: Option) -> list[Any]:
        from partita.devices.cost_tables import MAX_TABLE_BYTES

        return [read_bytes(path, option.name, MAX_TABLE_BYTES)]

    def parse_content(self, content: Any, option: Option) -> "CostTable":
        from partita.devices.cost_tables import CostTable, cost_table_from, parse_cost_table

        if isinstance(content, CostTable):
            return content
        if isinstance(content, bytes):
            return parse_cost_table(content, option.name)
        return cost_table_from(dict(content) if isinstance(content, Mapping) else content, option.name)

    def content_json(self, value: "CostTable") -> Any:
        return value.model_dump(mode="json", exclude_defaults=True)

    def content_schema(self) -> dict[str, Any]:
        return {"$ref": "#/components/schemas/CostTable"}


class CostKeywords(TypedDict, Generic[Unparsed], total=False):
    costs: Annotated[
        list["CostTable"] | Unparsed,
        Option(
            "FILE",
            "A table of measured times. Where several have a node, the fastest counts.",
            label="Cost table",
            group="costs",
            syntax=_Table(),
        ),
    ]
    preferred_costs: Annotated[
        Optional["CostTable"] | Unparsed,
        Option("FILE", "A table whose times override those of `costs`.", group="costs", syntax=_Table()),
    ]
    fallback_costs: Annotated[
        Optional["CostTable"] | Unparsed,
        Option("FILE", "A table for the nodes that no other table has.", group="costs", syntax=_Table()),
    ]


class CostOptions(CostKeywords[Never]):
    """The parsed values of the options that give cost tables."""
