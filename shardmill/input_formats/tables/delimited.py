"""CSV and TSV files. Arrow splits them into cells of text, whose type all rows decide."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from shardmill.core.errors import Invalid
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import create_unreadable_error
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.options import TableOptions
from shardmill.input_formats.tables import numbers, text
from shardmill.input_formats.tables.base import Profile, Table, translate_arrow_errors
from shardmill.input_formats.tables.dialect import Dialect, infer_dialect
from shardmill.input_formats.tables.tree import TableTree
from shardmill.input_formats.trees import InputHandle

_COLUMNS_PER_BLOCK = 128
"""Each column of a block has a fixed cost, so wider tables get larger blocks."""
_UNQUOTED_DELIMITERS = "\t|"
"""With these, quotes are text if they are not all well-formed."""
_TOTAL_ROW = re.compile(rb'[\r\n]\W*(?i:(grand )?totals?|sum)"? *[,;\t|][^\r\n]*\W*\Z')
_QUOTE_NOTE = "read the quotes in a table as text, since they do not enclose its cells"
_UNITS_NOTE = "converted a table's first row, which has no numbers and may be units, as a sample"
_EMPTY_NOTE = "left out the rows of a table whose cells are all empty"
_TOTAL_NOTE = "converted a table's last row, which looks like a total, as a sample"

_Index = tuple[tuple[Any, ...], list[int], list[int], dict[str, tuple[Any, ...]]]
"""The `Dialect`, the offset and row count of each block, and each column's index, kind and `Profile`."""


def open_delimited(handle: InputHandle) -> TableTree:
    file, options = text.open_text(handle), handle.options
    index = text.load_index(handle, lambda: _build_index(file, options))
    dialect, offsets, row_counts, columns = Dialect(*index[0]), *index[1:]
    kinds = {name: kind for name, (_, kind, _) in columns.items()}
    profiles = {name: Profile(*fields) for name, (_, _, fields) in columns.items()}
    for name, column_type in options.column_types.items():
        if name in kinds and column_type == "string":
            kinds[name], profiles[name] = "string", profiles[name]._replace(problem=None)
    get_block = text.cache_blocks(file, offsets, functools.partial(_parse_block, dialect))

    def read_block(block_index: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in get_block(block_index).to_batches():
            arrays = [numbers.convert_texts(batch[columns[name][0]], kinds[name]) for name in names]
            yield pa.RecordBatch.from_arrays(arrays, names)

    schema = pa.schema([(name, numbers.get_arrow_type(kind)) for name, kind in kinds.items()])
    return TableTree(handle, Table(schema, row_counts, read_block, profiles))


def _parse_block(dialect: Dialect, data: bytes) -> pa.Table:
    return _remove_empty_rows(_parse_cells(dialect, data))


def _parse_cells(dialect: Dialect, data: bytes) -> pa.Table:
    """All cells as text, without the blank lines."""
    delimiter, names = dialect.delimiter, list(map(str, range(len(dialect.names))))
    if dialect.skips_spaces:
        quoted = rb'"[^"]*"' if dialect.has_quotes else rb"(?!)"
        pattern = rb"(?m)(%b)|^ +| +(?=\r?$)|(%b) +" % (quoted, re.escape(delimiter.encode()))
        data = re.sub(pattern, rb"\1\2", data)
    uneven_rows: list[Any] = []

    def handle_uneven_row(row: Any) -> str:
        if row.text.replace(delimiter, "").strip() and not uneven_rows:
            uneven_rows.append(row)
        return "skip"

    quote = dialect.has_quotes and '"'
    with translate_arrow_errors("the table"):
        table = csv.read_csv(
            pa.BufferReader(data + b"\n"),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=names),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char=quote,
                newlines_in_values=True,
                invalid_row_handler=handle_uneven_row,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    for row in uneven_rows:
        raise create_unreadable_error(
            f"the row {row.text[:80]!r} has {row.actual_columns} cells, but the table has "
            f"{len(names)} columns, with the delimiter {delimiter!r}."
        )
    return table


def _remove_empty_rows(table: pa.Table) -> pa.Table:
    """Keeps `""` in a table of one column, which is how pandas and `csv` write a null there."""
    is_filled = None
    if table.num_columns == 1:
        is_filled = pc.invert(pc.binary_length(table[0]).cast(pa.bool_()))
    for column in table.columns:
        has_text = pc.binary_length(pc.ascii_trim_whitespace(column)).cast(pa.bool_())
        is_filled = has_text if is_filled is None else pc.or_(is_filled, has_text)
        if pc.all(is_filled).as_py():
            return table
    return table.filter(is_filled)


def _find_row_end(dialect: Dialect, data: bytes) -> int:
    """A line break in quotes ends no row. Arrow would accept a misplaced quote, and drop it."""
    if not (dialect.has_quotes and b'"' in data):
        return text.find_last_line_end(data)
    inner = rb"[^%b\r\n%b]" % (re.escape(dialect.delimiter.encode()), b" " * dialect.skips_spaces)
    cell = rb'(?<!%b)"(?:[^"]++|"")*+"(?= *+(?!%b))|(?<=%b)"' % (inner, inner, inner)
    match = re.match(rb'(?:(?:[^"\r\n]++|%b)*+[\r\n])*+' % cell, data)
    return match.end() if match else 0


def _build_index(file: ByteSource, options: TableOptions) -> _Index:
    try:
        return _scan_rows(file, infer_dialect(file, options, has_quotes=True), options)
    except Invalid:
        with contextlib.suppress(Invalid):
            dialect = infer_dialect(file, options, has_quotes=False)
            if dialect.delimiter in _UNQUOTED_DELIMITERS:
                return _scan_rows(file, dialect._replace(note=_QUOTE_NOTE), options)
        raise


def _scan_rows(file: ByteSource, dialect: Dialect, options: TableOptions) -> _Index:
    names = [name or f"column_{index}" for index, name in enumerate(dialect.names)]
    classifiers, offsets, row_counts = list(map(numbers.ColumnClassifier, names)), [], []
    block_bytes, data = TUNING.text_block_bytes * (len(names) // _COLUMNS_PER_BLOCK + 1), b""
    find_row_end, has_empty_rows = functools.partial(_find_row_end, dialect), False
    for offset, data in text.iterate_blocks(file, dialect.data_offset, block_bytes, find_row_end):
        block = _remove_empty_rows(cells := _parse_cells(dialect, data))
        has_empty_rows |= len(block) < len(cells)
        offsets.append(offset)
        row_counts.append(len(block))
        for classifier, column in zip(classifiers, block.columns, strict=True):
            classifier.add_texts(column.combine_chunks())
    notes = [dialect.note, _TOTAL_ROW.search(data[-4096:]) and _TOTAL_NOTE]
    notes.append(_EMPTY_NOTE if has_empty_rows else None)
    numeric = [i for i, c in enumerate(classifiers) if 2 * c.number_count > c.value_count]
    if len(numeric) > 1 and not any(classifiers[index].starts_with_digits for index in numeric):
        notes.append(_UNITS_NOTE)
    marks = {
        classifier.kinds[0] for classifier in classifiers if classifier.kinds in (["."], [","])
    }
    columns = {}
    for index, classifier in enumerate(classifiers):
        if dialect.names[index] or classifier.value_count:
            # A point is the default, except with the delimiter of locales that write commas.
            has_default = dialect.delimiter != ";" and "," not in (classifier.marked_number or "")
            likely_mark = min(marks) if len(marks) == 1 else "." if has_default else None
            if likely_mark == "," and has_default:  # The other column's "1,2" may be a list.
                likely_mark = None
            kind, profile = classifier.select_kind(options.decimal_mark or ".,", likely_mark)
            profile = profile._replace(notes=tuple(filter(None, [*notes, *profile.notes])))
            if classifier.name in columns:
                detail = f"an unnamed column would repeat the name '{classifier.name}'."
                raise create_unreadable_error(f"{detail} Set `column_names`.")
            columns[classifier.name] = index, kind, tuple(profile)
    return tuple(dialect), [*offsets, file.size], row_counts, columns
