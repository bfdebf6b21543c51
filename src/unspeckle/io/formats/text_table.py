"""A map as a table of text, as programs and spreadsheets save it."""

import csv
import io
import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.exceptions import AmbiguousInputError, InputError
from unspeckle.core.phase import wrap_phase
from unspeckle.core.stated_units import PHYSICAL_QUANTITIES, convert_pixel_size
from unspeckle.io.arrays import StoredArray, build_array_decoder
from unspeckle.io.labelled import find_spacing
from unspeckle.io.registry import ArrayStream, Detection, DirectoryRank, Format, Reader, Writer
from unspeckle.io.stack import Decoder, Metadata, ReadRequest
from unspeckle.io.text import decode_text, read_text

_LOGGER = logging.getLogger(__name__)
_NO_DATA = {"", "nan", "-nan", "+nan", "nan(ind)", "-nan(ind)", "1.#qnan", "-1.#ind", "1.#ind"}
_NO_DATA |= {"#n/a", "n/a", "na", "null", "none", "#num!", "#div/0!", "#value!", "#ref!"}
# A number with a separator that cannot be a thousands separator, unlike that in 1,234.
_DECIMAL_NUMBER = re.compile(r"(?<![^\t\n])(?!-?[1-9]\d{0,2}\.\d{3}(?![^\t\n]))[^\t\n.]*\.")
_STATED_UNITS = re.compile(
    rf"\b(?:phase|{PHYSICAL_QUANTITIES})\b[ _]*(?:\w ?)?(?:\[|\(|in |/ ?)"
    r"(?P<units>[^\s\]),;]+)"
)
_AXIS_UNITS = re.compile(r"[\[(](\w+)[\])]")
_SAMPLE_SIZE = 2**18  # bytes
_SAMPLE_LINE_COUNT = 200
_MIN_MONOTONIC_LENGTH = 12  # from which noise is not monotonic by chance


class _Line(NamedTuple):
    """A line of the file in lower case, with tabs between its cells and with decimal points."""

    number: int
    text: str

    @property
    def cells(self) -> list[str]:
        return self.text.split("\t")

    @property
    def cell_count(self) -> int:
        return self.text.count("\t") + 1

    @property
    def is_empty(self) -> bool:
        return not self.text.strip()


def count_numeric_columns(path: Path) -> int:
    """Return the most numeric cells in any of the first lines of the text file at `path`."""
    with path.open("rb") as file:
        text = decode_text(file.read(_SAMPLE_SIZE)) or ""
    lines = islice(_split_lines(text), _SAMPLE_LINE_COUNT)
    return max((line.cell_count for line in lines if _holds_data(line)), default=0)


def _is_text(_: Path, header: bytes) -> bool:
    has_utf16_mark = header.startswith((b"\xff\xfe", b"\xfe\xff"))
    return has_utf16_mark or min(header[:512], default=0) >= ord("\t")


def _open_table(request: ReadRequest) -> Decoder:
    lines = list(_split_lines(read_text(request.path)))
    start, stop = _find_body(lines)
    titles = lines[:start]
    body = _drop_size_line(lines[start:stop])
    grid, metadata = _parse_body(body, titles)
    if grid.shape[1] == 3 and len(grid) > 30:
        raise InputError("the table looks like a list of x, y and value; save the map as a grid")
    _log_empty_rows(request.path, body)
    if stated := _STATED_UNITS.search("\n".join(line.text for line in titles)):
        metadata = replace(metadata, units=stated["units"])
    decoder = build_array_decoder(StoredArray(grid.shape, grid.__getitem__))
    return replace(decoder, metadata=metadata)


def _log_empty_rows(path: Path, body: list[_Line]) -> None:
    """Warn of empty rows between rows of numbers, which a user may have meant as spacing."""
    numbers = [line.number for line in body if not line.is_empty]
    if empty := [x.number for x in body if x.is_empty and numbers[0] < x.number < numbers[-1]]:
        _LOGGER.warning(
            "%s has %d rows of empty cells, from line %d; they are read as rows without data",
            path,
            len(empty),
            empty[0],
        )


def _split_lines(text: str) -> Iterable[_Line]:
    """Yield the lines that are not blank. A line of delimiters alone is a row of empty cells."""
    lines = normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").lower().splitlines()
    candidates = islice((line for line in lines if re.search(r"\d", line)), _SAMPLE_LINE_COUNT)
    # Titles have few digits, so the line with the most shows the delimiter of the table.
    sample = max(candidates, key=_score_as_data, default="")
    is_spaced = "," not in sample or re.search(r"\d +[-+\d]", sample)
    delimiter = next((x for x in ";\t|" if x in sample), " " if is_spaced else ",")
    for number, line in enumerate(lines, 1):
        if delimiter == " ":
            cells = line.replace('"', "").split()
        elif '"' in line:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        else:
            cells = line.split(delimiter)
        if len(cells) > 1 or line.strip():
            yield _Line(number, "\t".join(map(str.strip, cells)).replace(",", "."))


def _score_as_data(line: str) -> tuple[bool, int]:
    start = line[:200]
    return not re.search(r"[a-df-z]", start.replace("nan", "")), len(re.findall(r"\d+", start))


def _is_number(cell: str) -> bool:
    try:
        return cell in _NO_DATA or float(cell) is not None
    except ValueError:
        return False


def _holds_data(line: _Line) -> bool:
    """Whether `line` is a row of the table, perhaps with a label or a typing error in it."""
    cells = line.cells
    number_count = sum(_is_number(cell) for cell in cells if cell)
    if all(map(_is_number, cells)):
        return number_count > 0
    return 2 * number_count > max(len(cells), 4)


def _find_body(lines: list[_Line]) -> tuple[int, int]:
    """Return the range of `lines` without the titles above the table and the notes below it."""
    start = next((index for index, line in enumerate(lines) if _holds_data(line)), None)
    if start is None:
        raise InputError("the text holds no table of numbers")
    stop = next(i for i in range(len(lines), 0, -1) if _holds_data(lines[i - 1]))
    return (
        start - _count_edge_rows(lines[:start][::-1]),
        stop + _count_edge_rows(lines[stop:]),
    )


def _count_edge_rows(outside: list[_Line]) -> int:
    """Count the rows without data among the lines `outside` the numbers, the nearest first."""
    count = next((index for index, line in enumerate(outside) if not line.is_empty), len(outside))
    if count in (0, len(outside)) or _is_column_header(outside[count]):
        return count
    if count > 1:
        raise AmbiguousInputError(
            f"the {count} rows of empty cells next to line {outside[count].number} can be spacing "
            "or rows without data; delete the spacing, or the text on that line"
        )
    return 0  # a spreadsheet's spacing between the table and its title


def _is_column_header(line: _Line) -> bool:
    return line.cell_count > 2 and all(line.cells[1:])


def _drop_size_line(body: list[_Line]) -> list[_Line]:
    """Drop a first line that gives the numbers of rows and columns."""
    sizes = [cell for cell in body[0].cells if cell]
    if len(body) > 3 and len(sizes) == 2 and all(size.isdecimal() for size in sizes):
        column_count = body[1].cell_count
        for width in (column_count, column_count - body[1].text.endswith("\t")):
            if width > 2 and sorted(map(int, sizes)) == sorted((len(body) - 1, width)):
                return body[1:]
    return body


def _parse_body(body: list[_Line], titles: list[_Line]) -> tuple[FloatArray, Metadata]:
    """Return the map as [rows, columns], less its labels, and the pixel size that they state."""
    header = titles[-1] if titles and _is_column_header(titles[-1]) else None
    if len(body) > 1 and body[0].cell_count == body[1].cell_count - 1 > 2:
        # R omits the corner cell above the row labels.
        padded = body[0]._replace(text=f"\t{body[0].text}")
        if _is_monotonic(_parse_numbers([padded])[0, 1:]):
            body = [padded, *body[1:]]
    _check_cell_counts(body)
    first_cells = [line.text.partition("\t")[0] for line in body]
    corner = "" if _is_number(first_cells[0]) else first_cells[0]
    has_text_labels = len(body) > 1 and not any(map(_is_number, first_cells[1:]))
    if has_text_labels:
        body = [line._replace(text=line.text.partition("\t")[2]) for line in body]
        grid = _parse_numbers(body)
    else:
        grid = _parse_numbers([body[0]._replace(text=body[0].text.removeprefix(corner)), *body[1:]])
    if _has_line_terminators(body, header):
        grid = grid[:, :-1]
    has_top, has_left = _find_labels(grid)
    if corner and not (has_top or has_text_labels):
        raise InputError(f"line {body[0].number}: {corner!r} is not a number")
    if corner and has_top and not has_text_labels:
        has_left = True
    pixel_size = None
    if has_top and has_left and (units := _AXIS_UNITS.search(corner)):
        height, width = (abs(find_spacing(axis) or 0) for axis in (grid[1:, 0], grid[0, 1:]))
        pixel_size = convert_pixel_size(height, width, units[1])
    return grid[int(has_top) :, int(has_left) :], Metadata(pixel_size=pixel_size)


def _check_cell_counts(body: list[_Line]) -> None:
    counts = [line.cell_count for line in body]
    expected = max(multimode(counts))
    for line, count in zip(body, counts, strict=True):
        if count != expected and not line.is_empty:
            _check_numbers([line._replace(text=line.text.partition("\t")[2] or line.text)])
            raise InputError(f"line {line.number}: {count} values where the others have {expected}")


def _check_numbers(lines: list[_Line]) -> None:
    for line in lines:
        for cell in line.cells:
            if not _is_number(cell):
                raise InputError(f"line {line.number}: {cell!r} is not a number")


def _parse_numbers(lines: list[_Line]) -> FloatArray:
    import pandas

    text = "".join(f"{line.text}\n" for line in lines)
    try:
        table = pandas.read_csv(
            io.StringIO(text),
            sep="\t",
            names=range(max(line.cell_count for line in lines)),
            dtype=np.float64,
            na_values=list(_NO_DATA),
            keep_default_na=False,
            skip_blank_lines=False,
        )
    except ValueError:
        _check_numbers(lines)
        raise
    grid: FloatArray = table.to_numpy()
    finite = grid[np.isfinite(grid)]
    if np.any(finite % 1) and np.any(abs(finite) >= 100) and not _DECIMAL_NUMBER.search(text):
        raise AmbiguousInputError(
            "numbers such as 1,234 can be thousands or decimals; "
            "save the table without a thousands separator"
        )
    return grid


def _has_line_terminators(body: list[_Line], header: _Line | None) -> bool:
    """Whether the last, empty column is only a delimiter that ends each line.

    It is a column without data if it has a heading, or if another edge of the map is empty too.
    """
    if not all(line.text.endswith("\t") for line in body):
        return False
    return not (
        (header is not None and header.cell_count == body[0].cell_count)
        or body[0].is_empty
        or body[-1].is_empty
        or all(line.text.startswith("\t") for line in body)
        or all(line.text.endswith("\t\t") for line in body)
    )


def _find_labels(grid: FloatArray) -> tuple[bool, bool]:
    """Whether the first row and the first column of `grid` are coordinates rather than data."""
    if min(grid.shape) < 2:
        return False, False
    has_top = _is_coordinate_row(grid[:, 1:])
    has_left = _is_coordinate_row(grid.T[:, 1:])
    if np.isnan(grid[0, 0]) and _is_monotonic(grid[0, 1:]) and _is_monotonic(grid[1:, 0]):
        return has_top or has_left, has_top or has_left
    # Labels along one axis alone also continue into the corner cell.
    return (
        has_top and (has_left or _is_monotonic(grid[0])),
        has_left and (has_top or _is_monotonic(grid[:, 0])),
    )


def _is_monotonic(values: FloatArray) -> bool:
    steps = np.diff(values)
    return len(steps) > 0 and bool(np.all(steps > 0) or np.all(steps < 0))


def _is_coordinate_row(grid: FloatArray) -> bool:
    """Whether the first row is monotonic, and unlike the rows below it in roughness or in level."""
    first = grid[0]
    if not _is_monotonic(first):
        return False
    counts_up = first[0] in (1, 2) or (first[0] == 0 and len(first) > 2)
    if counts_up and np.all(np.diff(first) == 1) and not np.all(np.diff(grid[1]) == 1):
        return True
    if len(first) < (4 if find_spacing(first) else _MIN_MONOTONIC_LENGTH):
        return False
    step = np.mean(abs(np.diff(first)))
    rows = grid[1:][np.isfinite(grid[1:]).any(axis=1)][:3]
    if len(rows) < 3:
        return True
    roughness = _compute_median_magnitude(np.diff(rows, 2, axis=1))
    excess_roughness = roughness - 10 * np.mean(abs(np.diff(first, 2)))
    has_other_slope = _compute_median_magnitude(np.diff(rows - first, axis=1)) > step / 2
    if excess_roughness > (step / 10 if has_other_slope else step):
        return True
    # A phase map's first row follows from extrapolating the next two, to within whole cycles.
    misfit = first - 2 * rows[0] + rows[1]
    if _compute_median_magnitude(wrap_phase(misfit)) < 0.01 < step:
        return False
    curvature = _compute_median_magnitude(np.diff(rows, 2, axis=0))
    return bool(_compute_median_magnitude(misfit) > 10 * curvature + 2 * step)


def _compute_median_magnitude(values: FloatArray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(abs(finite))) if finite.size else np.nan


def _write_csv(path: Path, array: ArrayStream) -> None:
    (values,) = array.frames
    np.savetxt(path, values, "%.9g", ",")


FORMAT = Format(
    "CSV or text",
    Reader(_is_text, _open_table, (".csv", ".tsv"), Detection.TEXT, DirectoryRank.TABLE),
    array_writer=Writer(_write_csv, (".csv",), "text"),
)
