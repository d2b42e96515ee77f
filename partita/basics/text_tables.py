"""Plain-text tables for terminals and logs."""

from collections.abc import Sequence

from partita.basics.errors import printable


def text_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Aligns rows in columns: the first `text_columns` to the left, and the rest, which are numbers, to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if position < text_columns else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
