"""Reads CSV files as spreadsheets save them: a case in each row, and a feature in each column."""

import contextlib
import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from keras_cycle.data.formats.errors import UnsupportedFileError
from keras_cycle.data.formats.metadata import Coordinate, Metadata, StoredArray
from keras_cycle.data.formats.selection import ReadOptions
from keras_cycle.data.storage import TemporaryArrayFile

# In order of precedence: where another delimiter is used, a comma may be a decimal mark.
_DELIMITERS = "\t;|,"
_ENCODINGS = ["utf_16", "utf_8", "cp1252"]  # UTF-16 matches only with a byte order mark.
_SAMPLE_ROWS = 1000
_CELLS_PER_CHUNK = 2**18
_MISSING_CELLS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
# What stands for a value, well formed or not: a number, a missing one, or a spreadsheet's error.
_VALUE = re.compile(
    r"[-+\u2212(]?([\d.,]*\d[.,]?(e[-+]?\d+)?|inf)[-)%]?|nan|#?n/a|#[a-z/0]+[!?]", re.IGNORECASE
)
# A comma that cannot be a thousands separator.
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?")


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Where a file's table lies.

    Attributes:
        columns: The index of each column that is not empty, by its name; or, in a file with no
            header, by its number from 1.
        first_line: The line of the first row of values.
    """

    columns: dict[str, int]
    has_header: bool
    first_line: int
    decimal_mark: str


@contextlib.contextmanager
def open_array(path: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Parses the selected columns, or else all of them, into a temporary file."""
    layout, rows = _open_table(path)
    names = options.select_names(list(layout.columns), "column") or list(layout.columns)
    file, row_count = TemporaryArrayFile(options.scratch), 0
    for chunk in itertools.batched(rows, max(1, _CELLS_PER_CHUNK // len(names)), strict=False):
        row_count += len(file.append(_parse_numbers(chunk, names, layout)))
    # One column has one axis, so that it can be a signal.
    sizes = {"row": row_count} | ({"feature": len(names)} if len(names) > 1 else {})
    metadata = Metadata(path, sizes, names=tuple(names) if layout.has_header else ())
    if len(metadata.names) > 1:
        metadata.coordinates["feature"] = Coordinate(("feature",), np.array(names), {})
    yield StoredArray(file.as_array((*sizes.values(),), float), "F" * len(sizes), metadata)


def read_text_column(path: Path, options: ReadOptions) -> np.ndarray:
    """Returns the text of the selected column, below a header in the first row."""
    header, *rows = (row for row in _read_rows(path) if any(row.cells))
    name = options.select_names(header.cells, "column")[0]
    index = header.cells.index(name)
    return np.array([row.cells[index] for row in rows])


def _read_rows(path: Path) -> Iterator[_Row]:
    """Yields every row other than comments, with its cells stripped."""
    with path.open("rb") as binary_file:
        matches = from_bytes(binary_file.read(2**16), threshold=1, cp_isolation=_ENCODINGS)
    # The library's own ranking is made for prose, and misjudges a table of numbers.
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")
    with path.open(encoding=encoding, errors="replace") as file:
        lines = (line.lstrip("\ufeff") for line in file)
        sample = list(itertools.islice(lines, _SAMPLE_ROWS))
        text_lines = [line for line in sample if line.strip() and not line.startswith("# ")]
        reader = csv.reader(
            itertools.chain(sample, lines),
            delimiter=_find_delimiter(text_lines),
            skipinitialspace=True,
        )
        for cells in reader:
            yield _Row(reader.line_num, [cell.strip() for cell in cells])


def _find_delimiter(lines: list[str]) -> str:
    """Returns the first delimiter that divides most of `lines`."""
    for delimiter in _DELIMITERS:
        if 2 * sum(len(cells) > 1 for cells in csv.reader(lines, delimiter=delimiter)) > len(lines):
            return delimiter
    return ","


def _open_table(path: Path) -> tuple[_Layout, Iterator[_Row]]:
    """Returns the layout of the table, and its rows of values."""
    rows = _read_rows(path)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    layout = _find_layout([row for row in sample if any(row.cells)])
    body = (row for row in itertools.chain(sample, rows) if row.line >= layout.first_line)
    return layout, _check_rows(body, layout)


def _find_layout(rows: list[_Row]) -> _Layout:
    """Skips titles: the values start at the first full row with a number, below any header."""
    width = statistics.mode([len(row.cells) for row in rows] or [0])
    starts = (
        index
        for index, (_, cells) in enumerate(rows)
        if len(cells) == width and any(map(_VALUE.fullmatch, cells))
    )
    if (start := next(starts, None)) is None:
        raise UnsupportedFileError(
            "it must hold plain numbers, divided by commas, semicolons or tabs. "
            f"Received: {rows[-1].cells[:3] if rows else 'no rows'}"
        )
    # pandas numbers the columns of an unnamed table from 0, after an empty cell for its index.
    first_cells = [cell for cell in rows[start].cells if cell]
    is_numbered = len(first_cells) > 1 and first_cells == list(map(str, range(len(first_cells))))
    start += is_numbered and start == 0 and len(rows) > 1
    body = [row.cells for row in rows[start:]]
    is_used = [any(cells) for cells in itertools.zip_longest(*body, fillvalue="")]
    header = _find_header(rows[:start], is_used)
    if (
        start
        and len(rows[start - 1].cells) == 1
        and width == 2
        and all(cells[-1].isdigit() for cells in body)
    ):
        raise UnsupportedFileError(
            f"line {rows[start].line} could be two integers, or one number with a decimal comma: "
            f"name both columns, or use decimal points. Received: {','.join(body[0])}"
        )
    if header:
        names = [header[0].removeprefix("# "), *header[1:]]
        # An unnamed first column is the index that pandas and R write.
        pairs = itertools.zip_longest(names, is_used)
        used = [(n or str(i + 1), i) for i, (n, u) in enumerate(pairs) if n or (u and i)]
    else:
        used = [(str(index + 1), index) for index in np.flatnonzero(is_used).tolist()]
    if len(columns := dict(used)) < len(used):
        raise UnsupportedFileError(
            f"each column needs its own name. Received: {', '.join(name for name, _ in used)}"
        )
    has_decimal_comma = any(map(_DECIMAL_COMMA.fullmatch, itertools.chain(*body)))
    return _Layout(columns, bool(header), rows[start].line, "," if has_decimal_comma else ".")


def _find_header(preamble: list[_Row], is_used: list[bool]) -> list[str]:
    """Returns the names of the columns, or none. A row of units just below them is skipped."""
    # The first of several columns may be an index, which has no name.
    indices = [index for index, used in enumerate(is_used) if used and (index or sum(is_used) == 1)]
    block: list[_Row] = []
    for row in reversed(preamble):
        is_full = all(index < len(row.cells) and row.cells[index] for index in indices)
        if not is_full or (block and row.line + 1 < block[-1].line):
            break
        block.append(row)
    if len(block) > 1 and sum(is_used) == 1:
        raise UnsupportedFileError(
            f"line {block[0].line} could be the name of the column, or a malformed value: keep one "
            f"line of text above the values. Received: {block[0].cells[indices[0]]!r}"
        )
    return block[-1].cells if block else []


def _check_rows(rows: Iterator[_Row], layout: _Layout) -> Iterator[_Row]:
    """Yields the rows that are not empty, and refuses any of another width than the table."""
    width, empty_line = max(layout.columns.values()) + 1, None
    for row in rows:
        if not any(row.cells):
            empty_line = row.line
            continue
        if empty_line and len(layout.columns) == 1:
            raise UnsupportedFileError(
                f"line {empty_line} is empty, which in a single column could be a missing value: "
                "write NaN there, or delete the line."
            )
        if len(row.cells) < width or any(row.cells[width:]):
            raise UnsupportedFileError(
                f"each row must have {width} cells. Received: {len(row.cells)} in line {row.line}, "
                f"which starts with {row.cells[0]!r}"
            )
        yield row


def _parse_numbers(rows: tuple[_Row, ...], names: list[str], layout: _Layout) -> np.ndarray:
    """Returns the columns `names` of `rows`, with NaN for empty cells."""
    indices = [layout.columns[name] for name in names]
    cells = pd.Series([row.cells[index] for row in rows for index in indices], dtype=str)
    # Exchanging the marks also makes a point invalid in a file with decimal commas.
    marks = ",." if layout.decimal_mark == "," else ".,"
    texts = cells.str.translate(str.maketrans(f"{marks}\u2212", ".,-"))
    numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float)
    is_invalid = np.isnan(numbers) & ~cells.str.lower().isin(_MISSING_CELLS).to_numpy()
    if is_invalid.any():
        row_index, column = divmod(first := int(is_invalid.argmax()), len(names))
        raise UnsupportedFileError(
            f"line {rows[row_index].line}, column {names[column]!r} must be a plain number, such "
            f"as 1234{layout.decimal_mark}5: correct it, or select other columns by appending "
            f":NAME,NAME to the path. Received: {cells[first]!r}"
        )
    return numbers.reshape(len(rows), len(names))
