"""Finds the tables in Markdown, or in a spreadsheet's CSV, each with the text that introduces it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from partita.devices.op_files.vocabulary import (
    announces_refusals,
    frameworks_in,
    is_operator_header,
    mentions_operators,
)

_RULER = re.compile(r"[-:|\s]+")
_HEADING = re.compile(r"(#{1,6})\s+(.*)")
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_BOLD_TITLE = re.compile(r"\*\*([^*.]{1,40})\*\*:?")
_POINTS_AHEAD = re.compile(r"\b(?:operators|ops|layers) (?:\w+ ){0,3}(?:following|below)\b|\bfollowing op|:$", re.I)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_ASIDE = re.compile(r"\([^()]*\)")
_PLAIN_WORD = re.compile(r"\w:?\s+[a-z]{2}|[:.]$")
# A title in bold counts as a heading below Markdown's six levels.
_BOLD_LEVEL = 7
# How many lines above a table may hold its title. More would find distant titles, and also mistake unrelated text.
_MAX_TITLE_DISTANCE = 5
_SEPARATORS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class Table:
    header: list[str]
    """The cells of the header, or an empty list if the table has none."""
    headings: list[str]
    """The headings that the table stands under, nearest first."""
    lead: list[str]
    """The lines of text between the previous heading or table and this table, nearest first."""
    rows: list[Row] = field(default_factory=list)
    is_section: bool = False
    """Whether the table continues the one before it, under the same header, after a row of text."""

    @property
    def titles(self) -> list[str]:
        """The lines and headings that may say which operators the table lists, nearest first."""
        lines = [line.rstrip("*") for line in self.lead[:_MAX_TITLE_DISTANCE]]
        short = [line for line in lines[:1] if len(line.split()) <= 10]
        return [*short, *filter(_POINTS_AHEAD.search, lines), *self.headings]


def find_tables(lines: list[str]) -> list[Table]:
    """Finds the tables in Markdown, or else in CSV with whichever separator fits best.

    It raises `csv.Error` for a stray quote, or a cell that is too long.
    """
    if any(_is_ruler(line) or line.lstrip().startswith("|") for line in lines):
        tables = _markdown_tables([line.strip() for line in lines])
    else:
        tables = _csv_tables(
            lines, max(_SEPARATORS, key=lambda each: _separator_score(_csv_tables(lines, each, False))), True
        )
    return [section for table in tables for section in _sections(table)] or tables


def _separator_score(tables: list[Table]) -> tuple[bool, int]:
    """Ranks a CSV separator by the tables that it gives: first by whether one has a column of operators."""
    return any(is_operator_header(cell) for table in tables for cell in table.header), len(tables)


def _sections(table: Table) -> list[Table]:
    """Splits a table at the rows that hold only text, such as "Not supported:"."""
    sections = [replace(table, rows=[])]
    for is_text, rows in groupby(table.rows, _is_prose):
        if is_text:
            lead = [_text(row) for row in rows][::-1]
            sections.append(Table(table.header, [*table.titles, *_frameworks(table)], lead, is_section=True))
        else:
            sections[-1].rows = list(rows)
    return [section for section in sections if section.rows]


def _frameworks(table: Table) -> list[str]:
    return [" ".join(sorted(found)) for line in table.lead if (found := frameworks_in(line))][:1]


def _is_ruler(line: str) -> bool:
    return "|" in line and "-" in line and bool(_RULER.fullmatch(line))


def _heading(line: str, below: str) -> tuple[int, str] | None:
    """The level and text of a Markdown heading, or None. A short line in bold counts as a heading."""
    if marked := _HEADING.fullmatch(line):
        return len(marked[1]), marked[2]
    if "|" not in line and _UNDERLINE.fullmatch(below):
        return 1 if "=" in below else 2, line
    return (_BOLD_LEVEL, bold[1]) if (bold := _BOLD_TITLE.fullmatch(line)) else None


def _markdown_tables(lines: list[str]) -> list[Table]:
    tables: list[Table] = []
    headings: dict[int, str] = {}
    lead: list[str] = []
    is_open = is_code = False
    filled = [(number, line) for number, line in enumerate(lines, 1) if line]
    for (number, line), (_, following) in zip(filled, [*filled[1:], (0, "")], strict=True):
        is_code ^= line.startswith(("```", "~~~"))
        # `number` counts from 1, so this is the line right below.
        if not is_code and (heading := _heading(line, "".join(lines[number : number + 1]))):
            headings = {level: text for level, text in headings.items() if level < heading[0]}
            headings[heading[0]], is_open = heading[1], False
            lead = lead if heading[0] == _BOLD_LEVEL else []
        elif _UNDERLINE.fullmatch(line):
            is_open = False
        elif "|" not in line or not (is_open or line.startswith("|") or _is_ruler(following)):
            lead.append(line)
            is_open = False
        elif not _is_ruler(line):
            cells = [cell.strip() for cell in _CELL_BORDER.split(line.removeprefix("|").removesuffix("|"))]
            is_header = _is_ruler(following) if is_open else _is_ruler(following) or any(map(is_operator_header, cells))
            if is_header or not is_open:
                # Rows that go on after a heading or a remark, with no header of their own, keep the last one.
                header = cells if is_header else tables[-1].header if tables else []
                tables.append(Table(header, list(headings.values())[::-1], lead[::-1]))
                lead, is_open = [], True
            if not is_header:
                tables[-1].rows.append(Row(number, cells))
    return tables


def _csv_tables(lines: list[str], separator: str, strict: bool) -> list[Table]:
    """Finds the tables in CSV. Nothing marks a header there, so a header is recognized by its words."""
    rows = list(_csv_rows(lines, separator, strict))
    tables: list[Table] = []
    # A title such as "Operators" has one cell, so a header needs two, unless the table has no more.
    least = 2 if any(_filled(row) > 1 for row in rows) else 1
    loose: list[Row] = []
    for row in rows:
        if _filled(row) >= least and any(map(is_operator_header if tables else mentions_operators, row.cells)):
            before = tables[-1].rows if tables else loose
            lead = []
            while before and _is_prose(before[-1]):
                lead.append(_text(before.pop()))
            tables.append(Table(row.cells, [], lead))
        else:
            (tables[-1].rows if tables else loose).append(row)
    is_split = least == 2 or any(len(row.cells) > 1 for row in rows)
    return tables if is_split else []


def _csv_rows(lines: list[str], separator: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=strict)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield Row(reader.line_num, cells)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _text(row: Row) -> str:
    return " ".join(row.cells).strip()


def _is_prose(row: Row) -> bool:
    """Whether a row is a line of text, such as a title, and not an operator."""
    if _filled(row) != 1:
        return False
    text = _ASIDE.sub("", _text(row))
    names_framework = bool(frameworks_in(text)) and ":" not in text and (" " in text or text.isalpha())
    return names_framework or bool(_PLAIN_WORD.search(text)) or announces_refusals(text)
