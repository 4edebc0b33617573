"""Infers the delimiter and the header of a delimited text file from its first rows."""

import csv
import itertools
import re
from collections import Counter
from typing import NamedTuple

from shardmill.input_formats.base import create_unreadable_error
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.options import TableOptions
from shardmill.input_formats.tables import text
from shardmill.input_formats.tables.base import validate_names
from shardmill.input_formats.tables.numbers import NULL_TEXTS

_DELIMITERS = ",;\t|"
_PROBED_ROWS, _PROBED_BYTES = 200, 2 << 20
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,\s']*|[.,]\d+)([eE][-+]?\d+)?|[-+]?[iI]nf")
_DIGITS = re.compile(r"\d+")
_BOOLEAN_SHAPE = "0|1"
"""No other cell has this shape, since all digits become 0."""
_VALUE_SHAPES = ("0", _BOOLEAN_SHAPE)


class Dialect(NamedTuple):
    delimiter: str
    has_quotes: bool
    skips_spaces: bool
    """Whether a space follows each delimiter."""
    names: list[str]
    """Empty for a column with no name."""
    data_offset: int
    note: str | None


class _Row(NamedTuple):
    number: int
    cells: list[str]
    start: int
    stop: int


def infer_dialect(file: ByteSource, options: TableOptions, has_quotes: bool) -> Dialect:
    head = file.read_at(0, min(_PROBED_BYTES, file.size))
    head = head if len(head) == file.size else head[: text.find_last_line_end(head)]
    lines = head.splitlines(keepends=True)
    candidates = {
        delimiter: rows
        for delimiter in options.delimiter or _DELIMITERS
        if (rows := _split_rows(lines, delimiter, has_quotes))
    }
    if not candidates:
        raise create_unreadable_error("it has no rows, or its first row is too long.")
    delimiter = _select_delimiter(candidates)
    rows = candidates[delimiter]
    first = _find_first_row(rows)
    if options.header_row:
        first = next((i for i, row in enumerate(rows) if row.number == options.header_row), -1)
        if first < 0:
            raise create_unreadable_error(f"`header_row` is {options.header_row}, an empty row.")
    elif options.header_row == 0:
        first = 0
    row, notes = rows[first], []
    has_header = options.header_row or (
        options.header_row is None and _is_header(rows, first, options)
    )
    if first and not options.header_row:
        notes.append("left out the rows above the header of a table")
    if not (has_header or options.column_names or options.header_row == 0):
        notes.append("found no header in a table, so its columns are numbered (see --column_names)")
    names = list(options.column_names) or [cell if has_header else "" for cell in row.cells]
    if len(names) != len(row.cells):
        detail = (
            f"`column_names` has {len(names)} names, but the table has {len(row.cells)} columns."
        )
        raise create_unreadable_error(detail)
    validate_names(
        list(filter(None, names)),
        lambda detail: create_unreadable_error(f"{detail} Set `column_names` or `header_row`."),
    )
    line, separator = head[row.start : row.stop], delimiter.encode()
    skips_spaces = delimiter == " " or line.count(separator + b" ") >= len(names) - 1 > 0
    data_offset = row.stop if has_header else row.start
    return Dialect(delimiter, has_quotes, skips_spaces, names, data_offset, next(iter(notes), None))


def _split_rows(lines: list[bytes], delimiter: str, has_quotes: bool) -> list[_Row]:
    """The first rows that are not empty, with stripped cells."""
    offsets, rows, start = [0, *itertools.accumulate(map(len, lines))], [], 0
    texts = (line.decode(errors="replace") for line in lines)
    if delimiter == " ":
        texts = (line.strip() + "\n" for line in texts)
    quote = '"' if has_quotes else None
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, quotechar=quote)
    limit = csv.field_size_limit(text.MAX_ROW_BYTES)
    try:
        for number, cells in enumerate(itertools.islice(reader, _PROBED_ROWS), 1):
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_Row(number, cells, start, offsets[reader.line_num]))
            start = offsets[reader.line_num]
    finally:
        csv.field_size_limit(limit)
    return rows


def _get_width(rows: list[_Row]) -> int:
    """The commonest cell count in the later rows, which a title does not reach."""
    counts = Counter(len(row.cells) for row in rows[len(rows) // 2 :])
    return max(counts, key=lambda width: (counts[width], width))


def _select_delimiter(candidates: dict[str, list[_Row]]) -> str:
    """The one that gives the most rows the same number of cells."""
    scores = {
        delimiter: sum(len(row.cells) == width for row in rows) / len(rows)
        for delimiter, rows in candidates.items()
        if (width := _get_width(rows)) > 1
    }
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "\t" not in best:
        detail = f"both {best[0]!r} and {best[1]!r} divide its rows evenly. Set `delimiter`."
        raise create_unreadable_error(detail)
    return "\t" if "\t" in best else next(iter(best or candidates))


def _find_first_row(rows: list[_Row]) -> int:
    """Skips a title, which has fewer cells than the table or leaves most of them empty."""
    width = _get_width(rows)
    counts = [sum(map(bool, row.cells)) * (len(row.cells) == width) for row in rows]
    # pandas writes no name for its index.
    counts[0] += counts[0] > 0 and not rows[0].cells[0] and counts[0] == width - 1
    return next(index for index, count in enumerate(counts) if 2 * count > max(counts))


def _get_shape(cell: str) -> str:
    if cell.lower() in ("true", "false"):
        return _BOOLEAN_SHAPE
    return "0" if _NUMBER.fullmatch(cell) else _DIGITS.sub("0", cell)


def _is_header(rows: list[_Row], first: int, options: TableOptions) -> bool:
    """Compares each cell of a row with the numbers or numbered names below it."""
    row, matching, has_other_name = rows[first], [], False
    if tuple(row.cells) == options.column_names:
        return True
    body = [other.cells for other in rows[first + 1 :] if len(other.cells) == len(row.cells)]
    for cell, *column in zip(row.cells, *body, strict=True):
        shapes = Counter(_get_shape(value) for value in column if value not in NULL_TEXTS)
        shape, count = shapes.most_common(1)[0] if shapes else ("", 0)
        if "0" in shape and 2 * count > shapes.total() and cell not in NULL_TEXTS:
            if shape in _VALUE_SHAPES and _get_shape(cell) != shape:
                return True
            has_other_name |= shape not in _VALUE_SHAPES and not _DIGITS.search(cell)
            matching += [cell] if _get_shape(cell) == shape else []
    # `cat.png,1` above `dog2.png,0` is as likely to be data as `name,2019` is to be a header.
    if has_other_name and not any(_get_shape(cell) in _VALUE_SHAPES for cell in matching):
        return True
    if not (matching or options.column_names):
        return True
    # Years, wavelengths and indices name columns too, but are in order.
    numbers = [float(cell) for cell in matching if re.fullmatch(r"\d+(\.\d+)?", cell)]
    is_ordered = sorted(set(numbers)) in (numbers, numbers[::-1]) and len(numbers) == len(matching)
    if first or has_other_name or (is_ordered and not options.column_names):
        cause = "follows rows of another width" if first else "may be column names or data"
        raise create_unreadable_error(
            f"row {row.number} ({', '.join(row.cells[:4])}) {cause}. Set `header_row` to the "
            "number of the header, or to 0 if there is none, and check `delimiter`."
        )
    return False
