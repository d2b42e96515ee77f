"""Decides what each column of a table of operators is for, and whether a row says that its operator is supported."""

import re

from partita.basics.errors import listed, quoted
from partita.devices.op_files import vocabulary as words
from partita.devices.op_files.tables import Row, Table

# onnxruntime lists a kernel's domains like this: "ai.onnx(20+); com.microsoft(1+)".
_DOMAIN_AND_OPSETS = re.compile(r"(?:^|[;\s])((?:ai|com)\.[\w.]{1,100})\(\d")
# Kernels that onnxruntime's layout pass puts in, and no model has.
_INTERNAL_DOMAIN = "com.ms.internal.nhwc"
_DOMAIN = re.compile(r"\w+(?:\.\w+)+")


def operator_column(header: list[str]) -> int | None:
    """The position of the column whose header says that it names operators. Of several, it prefers ONNX's."""
    found = [at for at, cell in enumerate(header) if words.mentions_operators(cell)]
    return min(
        found,
        key=lambda at: ("onnx" not in words.frameworks_in(header[at]), not words.is_operator_header(header[at])),
        default=None,
    )


def lists_refusals(table: Table) -> bool:
    """Whether the table lists unsupported operators, going by the nearest title that speaks of support."""
    titles = [Row(0, table.header).cell(operator_column(table.header) or 0), *table.titles]
    return words.is_title_of_refusals(next(filter(words.speaks_of_support, titles), ""))


def _is_unknown_word(cell: str) -> bool:
    return cell.isalpha() and not words.names_the_cpu(cell) and words.yes_or_no(cell) is None


class Columns:
    """The role of each column, for all the tables that share one header."""

    def __init__(self, header: list[str], rows: list[Row]) -> None:
        """`rows` are those of all the tables, since any one table may happen to hold no yes."""
        self.operator = operator_column(header) or 0
        self._header = Row(0, header)
        cells: dict[int, list[str]] = {}
        for row in rows:
            for at, cell in enumerate(row.cells):
                if at != self.operator and (words.sentences(cell) or words.is_status_header(self._header.cell(at))):
                    cells.setdefault(at, []).extend([cell] if cell else [])
        stated = [at for at in cells if words.is_status_header(self._header.cell(at))]
        # Beside a column about the operator itself, one about a feature of it is a note.
        stated = [at for at in stated if cells[at] and not words.is_feature_header(self._header.cell(at))] or stated
        # A column with a chip's name above it is known by its cells. So is one under a header that spans several.
        unnamed = [at for at in cells if at < len(header) and not header[at]]
        statuses = stated + [at for at in (unnamed if stated else cells) if self._holds_marks(at, cells[at])]
        self._statuses = {at: self._blank_is_yes(at, cells[at]) for at in statuses if cells[at]}
        """The columns that say yes or no, each with whether an empty cell in it means yes."""
        self._notes = {
            at
            for at in cells.keys() - statuses
            if words.is_notes_header(self._header.cell(at))
            or (at > self.operator and not words.is_label_header(self._header.cell(at)))
        }
        """The columns of free text, which may hold conditions."""
        others = cells.keys() - statuses
        self._labels = others - self._notes
        """The columns that only name or classify the operator."""
        opsets_or_types = {
            at
            for at, name in enumerate(header)
            if at != self.operator and words.is_opsets_or_types_header(name) and any(row.cell(at) for row in rows)
        }
        self._evidence = opsets_or_types | {at for at in others if self._is_seldom_empty(at, cells[at], len(rows))}
        """The columns that may say what is supported, such as opsets, so that an empty cell may mean nothing is."""
        self._placements = {at for at in others if not all(map(words.names_the_cpu, cells[at]))}
        """The columns in which "CPU" may be a refusal, such as "Runs on". A CPU's own list says it in every row."""
        self.unclear_columns = [
            f"{self._name(at)} holds only {listed(sorted({*cells[at]}))}"
            for at in sorted(() if statuses else self._notes - opsets_or_types)
            if len({*cells[at]}) == 2 and all(map(_is_unknown_word, cells[at]))
        ]
        """A description of each column that may say yes and no in words that aren't known."""
        self._domain = next((at for at, cell in enumerate(header) if "domain" in cell.casefold()), None)

    def is_supported(self, row: Row, among_refusals: bool) -> bool | str:
        """Whether the row marks its operator as supported. If that is unclear, it returns the reason as text.

        `among_refusals` says that the table lists unsupported operators, so that only an explicit yes counts.
        """
        answers = {at: self._status(row, at) for at in self._statuses}
        for at, status in answers.items():
            if status is None:
                return f"{quoted(row.cell(at), 30)} under {self._name(at)} is neither yes nor no"
        if len(set(answers.values())) > 1:
            return f"{' and '.join(map(self._name, list(answers)[:3]))} disagree, so keep only your device's column"
        if among_refusals and not any(words.yes_or_no(row.cell(at)) is not None for at in answers):
            return False
        if any(words.refuses("", cell) for at, cell in enumerate(row.cells) if at in self._labels):
            return False
        for at, cell in enumerate(row.cells):
            if at != self.operator and all(answers.values()) and words.ends_in_refusal(cell):
                return f"{quoted(cell, 40)} under {self._name(at)} may refuse the operator, or only one form"
        # Beside a column for the status, a mark is about something else.
        for at in () if answers else sorted({*range(len(row.cells)), *self._evidence}):
            if self._may_refuse(row.cell(at), at):
                return f"{quoted(row.cell(at), 30)} under {self._name(at)} may be a refusal"
        return all(answers.values())

    def notes(self, row: Row) -> list[str]:
        """The row's cells that may hold conditions. A status such as "Yes (2D only)" is one of them."""
        remarks = {at for at in self._statuses if not words.is_refusal_header(self._header.cell(at))}
        return words.footnote_of(row.cell(self.operator)) + [
            cell
            for at, cell in enumerate(row.cells)
            if not cell.isdigit() and (at in self._notes or (at in remarks and not words.is_mark(cell)))
        ]

    def domains(self, row: Row) -> list[str]:
        """The domains that the row gives its operator, or [""] if it gives none."""
        if self._domain is not None and _DOMAIN.fullmatch(named := words.plain(row.cell(self._domain))):
            return [named]
        found = [domain for cell in row.cells for domain in _DOMAIN_AND_OPSETS.findall(cell)]
        return [domain for domain in found if domain != _INTERNAL_DOMAIN] if found else [""]

    def _holds_marks(self, column: int, filled: list[str]) -> bool:
        """Whether a column's cells look like statuses: only 0 and 1, or at least half of them marks such as "yes"."""
        is_binary = column > self.operator and {*filled} == {"0", "1"}
        is_marked = is_binary or 2 * sum(map(words.is_mark, filled)) >= len(filled)
        return is_marked and not words.is_notes_header(self._header.cell(column))

    def _is_seldom_empty(self, column: int, filled: list[str], rows: int) -> bool:
        """Whether most rows have something in a column of unknown purpose, such as a release or the vendor's layer."""
        name = self._header.cell(column)
        if column < self.operator or not name or words.is_optional_header(name):
            return False
        return 2 * sum(words.yes_or_no(cell) is not False for cell in filled) >= rows

    def _may_refuse(self, cell: str, column: int) -> bool:
        """Whether a cell may say that the operator is unsupported, in a table that has no column of statuses."""
        if column in self._evidence and not words.lists_something(self._header.cell(column), cell):
            return True
        if words.names_the_cpu(cell):
            return column in self._placements
        # "No" under "Limits" means none.
        is_mark = column in self._notes and words.is_mark(cell)
        return is_mark and not words.is_limits_header(self._header.cell(column)) and not words.yes_or_no(cell)

    def _blank_is_yes(self, column: int, filled: list[str]) -> bool:
        """Whether an empty cell means yes, as it does in a column that marks only what is unsupported."""
        answers = set(map(words.yes_or_no, filled))
        return words.is_refusal_header(self._header.cell(column)) or (False in answers and True not in answers)

    def _status(self, row: Row, column: int) -> bool | None:
        """Whether one status column says that the row is supported. It is None if the cell is unclear."""
        cell = row.cell(column)
        if not cell:
            return self._statuses[column] or None
        is_yes = words.yes_or_no(cell)
        if is_yes is None or not words.is_refusal_header(self._header.cell(column)):
            return is_yes
        return not is_yes and words.is_mark(cell)

    def _name(self, column: int) -> str:
        return quoted(words.plain(self._header.cell(column)) or f"column {column + 1}", 30)
