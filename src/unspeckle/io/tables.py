"""Tables of results as Markdown and as CSV."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from unspeckle.io.output import write_atomically

type Row = Mapping[str, object]


def format_markdown_table(rows: Sequence[Row]) -> str:
    """Format `rows` under the keys of the first. Floats get four significant digits."""
    header = list(rows[0])
    body = [[_format_cell(row[key]) for key in header] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = (header, ["-" * width for width in widths], *body)
    padded = (map(str.ljust, line, widths, strict=True) for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def _format_cell(value: object) -> str:
    return f"{value:#.4g}".rstrip(".") if isinstance(value, float) else str(value)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row], *, overwrite: bool) -> None:
    """Write a table that a spreadsheet opens with its text intact.

    Args:
        path: The file.
        header: The column names, which are keys of each row.
        rows: The records.
        overwrite: Whether to replace an existing file.
    """
    with (
        write_atomically(path, overwrite=overwrite) as temporary_path,
        temporary_path.open(
            "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
        ) as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_escape_formula(row[key]) for key in header] for row in rows)


def _escape_formula(value: object) -> object:
    """Prevent a spreadsheet from evaluating text as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
