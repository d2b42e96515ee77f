"""Parses a list of operators: one a line, or in tables as vendors publish them. An unclear row grants no support."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from partita.basics.errors import InputError, listed, quoted
from partita.basics.field_types import is_visible, operator_name
from partita.basics.quantities import counted
from partita.devices.op_files import vocabulary as words
from partita.devices.op_files.columns import Columns, lists_refusals, operator_column
from partita.devices.op_files.tables import Row, Table, find_tables

# Corrections of mistakes in published lists, which users copy.
_ERRATA = {"ai.onnx:Argmax": "ArgMax", "ai.onnx:Inverse": "com.microsoft:Inverse"}
_DOT_FOR_COLON = re.compile(r"^(ai\.onnx|com\.microsoft)\.(?=[A-Z]\w*$)")
_QUALIFIED = re.compile(r"[\w.]+:\w+")
_COMMENT = re.compile(r"<!--(.*?)(?:-->|\Z)", re.DOTALL)
_NAME = re.compile(r"[^\s,;|\"'*\[\]{}]{1,256}")
_NAMES_AND_ASIDE = re.compile(r"([^()]*)(\(.*\))?")
_BETWEEN_NAMES = re.compile(r"[/,]")


@dataclass
class OpList:
    """What was read from a list, and what could not be."""

    entries: list[str] = field(default_factory=list)
    """The entries for a device's `ops`."""
    ignored_notes: list[str] = field(default_factory=list)
    """One operator from each row that was taken although it has a note."""
    unclear_rows: list[tuple[int, str]] = field(default_factory=list)
    """The line of each row that was not taken because it is unclear, and what is unclear about it."""
    skipped_tables: int = 0
    unclear_columns: set[str] = field(default_factory=set)

    def caveats(self, file: str) -> Iterator[str]:
        """Warnings about what was ignored, for every plan that uses the list."""
        if self.ignored_notes:
            yield (
                f"{counted(len(self.ignored_notes), 'note')} in {quoted(file)} "
                f"{'was' if len(self.ignored_notes) == 1 else 'were'} ignored, so every form of "
                f"{listed(self.ignored_notes, 3)} may count as supported. State the conditions under require."
            )
        if self.unclear_rows:
            shown = "; ".join(f"line {line}: {why}" for line, why in sorted(self.unclear_rows)[:3])
            rows = counted(len(self.unclear_rows), "unclear row")
            yield f"No support was taken from {rows} of {quoted(file)} ({shown})."
        for column in sorted(self.unclear_columns)[:3]:
            yield f"In {quoted(file)}, the column {column}. If that says what is supported, write yes and no instead."
        if self.skipped_tables:
            tables = counted(self.skipped_tables, "table")
            yield f"Skipped {tables} in {quoted(file)} about other frameworks or subjects."


def parse_op_list(text: str, source: str) -> OpList:
    """Reads `text` as a plain list if every line is a name or a comment, and otherwise as tables."""
    lines, comments = _split_comments(text)
    names = {number: name for number, line in enumerate(lines, 1) if (name := line.partition("#")[0].strip())}
    bad_line = next(
        (number for number, name in names.items() if not _is_name(name) or _is_unsupported_title(name)), None
    )
    if bad_line is None:
        found = _from_lines(lines, comments, source)
    elif tables := _tables(lines, comments, source):
        found = _from_tables(tables, comments)
    else:
        message = f"Line {bad_line} of {quoted(source)} should name one operator, not {quoted(names[bad_line], 60)}."
        fix = 'Write one a line, with # before comments, or a table whose header has an "Operator" column.'
        raise InputError("bad-devices", f"{message} {fix}", "devices")
    if not found.entries:
        why = " ".join(found.caveats(source)) or "Write one a line, or a table with rows that are supported."
        raise InputError("bad-devices", f"{quoted(source)} lists no operators. {why}", "devices")
    return found


def _split_comments(text: str) -> tuple[list[str], dict[int, str]]:
    """The lines without their HTML comments, and the text of those comments by line number."""
    comments: dict[int, str] = {}
    line, position = 1, 0
    for comment in _COMMENT.finditer(text):
        line += text.count("\n", position, comment.start())
        position = comment.start()
        for number, part in enumerate(comment[1].split("\n"), line):
            comments[number] = part.strip("- \t") if number not in comments else f"{comments[number]}. {part}"[:1000]
    return _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text).split("\n"), comments


def _doubting_comment(name: str, comment: str) -> str | None:
    """Why the comment beside an operator leaves its support in doubt, or None if it doesn't."""
    is_negative_mark = words.is_mark(comment) and not words.yes_or_no(comment)
    if is_negative_mark or words.refuses(name, comment) or words.ends_in_refusal(comment):
        return f"{quoted(name, 40)} is listed, but its comment says {quoted(comment, 40)}"
    return None


def _from_lines(lines: list[str], comments: dict[int, str], source: str) -> OpList:
    """Reads a plain list. It refuses one that names operators under a comment such as "# Not supported"."""
    found, title = OpList(), None
    for number, line in enumerate(lines, 1):
        name, _, comment = (part.strip() for part in line.partition("#"))
        comment = ". ".join(filter(None, (comment, comments.get(number))))
        if not name:
            if words.introduces_refusals(comment):
                title = number
            elif title and (words.speaks_of_support(comment) or _is_onnx(re.split(r"\W", comment)[0])):
                title = None  # It was the title of what is commented out, or another list begins.
        elif title:
            message = f"Line {title} of {quoted(source)} says that operators aren't supported, yet line {number} lists"
            fix = 'Put # before each one that isn\'t supported, or "# Supported" before those that are.'
            raise InputError("bad-devices", f"{message} {quoted(name, 60)}. {fix}", "devices")
        elif doubt := _doubting_comment(name, comment):
            found.unclear_rows.append((number, doubt))
        # A spreadsheet of one column starts with its header.
        elif found.entries or name.casefold() not in ("operator", "operators"):
            found.entries.append(_corrected(name))
    return found


def _tables(lines: list[str], comments: dict[int, str], source: str) -> list[Table]:
    # A comment on a line of its own may be the title of what follows.
    titles = {number: comment for number, comment in comments.items() if words.introduces_refusals(comment)}
    try:
        return find_tables([line if line.strip() else titles.get(number, "") for number, line in enumerate(lines, 1)])
    except csv.Error as error:
        raise InputError("bad-devices", f"{quoted(source)} is not valid CSV: {error}.", "devices") from None


def _from_tables(tables: list[Table], comments: dict[int, str]) -> OpList:
    """Takes the operators that some row supports and no row refuses."""
    wanted = _onnx_tables(tables)
    found = OpList(skipped_tables=len(tables) - len(wanted))
    granted: list[tuple[int, list[str], list[str]]] = []
    refused: set[str] = set()
    for row, columns, status in _row_statuses(wanted):
        operators, aside = _operators_in(row, columns, found)
        if not operators:
            continue
        notes = [aside, *columns.notes(row)]
        found.unclear_columns.update(columns.unclear_columns)
        if status is False or any(words.refuses(operators[0], note) for note in notes):
            # "Conv (3D) | No" is about one form.
            refused.update(operators if not aside or words.refuses("", aside) else ())
        elif words.ends_in_refusal(aside):
            found.unclear_rows.append((row.line, f"{quoted(aside, 40)} may refuse the operator, or only one form"))
        elif isinstance(status, str):
            found.unclear_rows.append((row.line, status))
        elif doubt := _doubting_comment(operators[0], comments.get(row.line, "")):
            found.unclear_rows.append((row.line, doubt))
        else:
            granted.append((row.line, operators, notes))
    for line, operators, notes in granted:
        if conflicting := refused.intersection(operators):
            found.unclear_rows.append((line, f"another row refuses {quoted(min(conflicting), 40)}"))
        taken = [op for op in operators if op not in conflicting]
        found.entries += taken
        found.ignored_notes += taken[:1] if any(map(words.sentences, notes)) else []
    return found


def _row_statuses(tables: list[Table]) -> Iterator[tuple[Row, Columns, bool | str]]:
    """Yields each row with its table's columns and its status, as `Columns.is_supported` gives it."""
    rows: dict[tuple[str, ...], list[Row]] = {}
    for table in tables:
        rows.setdefault(tuple(table.header), []).extend(table.rows)
    by_header = {header: Columns(list(header), its_rows) for header, its_rows in rows.items()}
    for table in tables:
        columns, among_refusals = by_header[tuple(table.header)], lists_refusals(table)
        for row in table.rows:
            is_struck_out = words.STRIKE.search(row.cell(columns.operator))
            yield row, columns, not is_struck_out and columns.is_supported(row, among_refusals)


def _onnx_tables(tables: list[Table]) -> list[Table]:
    """The tables of ONNX operators. Where there are none, the names are taken to be those of a JSON graph."""
    headed = [table for table in tables if operator_column(table.header) is not None]
    if not headed:
        return [table for table in tables if not _is_for_another_framework(table)] or tables
    ours = [table for table in tables if not _is_for_another_framework(table) and _lists_operators(table)]
    return ours or headed


def _is_for_another_framework(table: Table) -> bool:
    column = operator_column(table.header)
    nearest = [*([] if column is None else [table.header[column]]), *table.headings[:1], *table.lead, *table.headings]
    return "onnx" not in next(filter(None, map(words.frameworks_in, nearest)), {"onnx"})


def _lists_operators(table: Table) -> bool:
    """Whether a table lists operators. Its header tells, if it has one of its own, and otherwise its names do."""
    column = operator_column(table.header)
    if column is not None and not table.is_section:
        return True
    cells = (words.plain(row.cell(column or 0)) for row in table.rows)
    return any(_is_name(name) and (_QUALIFIED.fullmatch(name) or _is_onnx(name)) for name in cells)


def _operators_in(row: Row, columns: Columns, found: OpList) -> tuple[list[str], str]:
    """The operators of a cell such as "Max/Min (2 inputs)", and what stands in brackets."""
    cell = words.STRIKE.sub("", words.plain(row.cell(columns.operator)))
    if _is_name(cell) and "/" not in cell:
        names, aside = [cell], ""
    else:
        parts = _NAMES_AND_ASIDE.fullmatch(cell)
        names = [name.strip() for name in _BETWEEN_NAMES.split(parts[1])] if parts else [""]
        aside = (parts[2] or "") if parts else ""
    if not all(map(_is_name, names)):
        if cell:
            found.unclear_rows.append((row.line, f"{quoted(cell, 40)} is not an operator"))
        return [], ""
    if len(names) > 1 and any(map(_is_onnx, names)):
        # Other frameworks' names for the same thing: "Sigmoid/Logistic".
        if aliases := [name for name in names if ":" not in name and not _is_onnx(name)]:
            found.unclear_rows.append((row.line, f"ONNX has no {quoted(aliases[0], 40)}"))
        names = [name for name in names if name not in aliases]
    qualified = [
        name if ":" in name else f"{domain}:{name}".lstrip(":") for name in names for domain in columns.domains(row)
    ]
    return list(dict.fromkeys(map(_corrected, qualified))), aside


def _corrected(name: str) -> str:
    name = _DOT_FOR_COLON.sub(r"\1:", name)
    return _ERRATA.get(name) or operator_name(name)


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and is_visible(text)


def _is_unsupported_title(word: str) -> bool:
    """Whether a line is just "Unsupported:", which looks like a name but changes the meaning of those after it."""
    return word.casefold().rstrip(":") == "unsupported"


def _is_onnx(name: str) -> bool:
    # Imported here, since presets and JSON graphs are read without onnx.
    from onnx.defs import has

    return bool(has(name))
