"""Streams the record batches of a table in any format."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa

from shardmill.core.errors import Invalid, format_suggestion
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import create_unreadable_error
from shardmill.input_formats.options import TableOptions
from shardmill.input_formats.registry import open_input
from shardmill.input_formats.tables.base import translate_arrow_errors
from shardmill.input_formats.tables.leaves import list_leaves
from shardmill.input_formats.tables.tree import TableTree


def iterate_record_batches(
    info: FileInfo,
    options: TableOptions,
    columns: Sequence[str] | None = None,
    text_columns: Collection[str] = (),
) -> Iterator[pa.RecordBatch]:
    """Yields `columns`, by default all, in batches of one schema. Raises `Invalid`.

    `text_columns` are strings: the exact cells of a delimited file, or else Arrow's text of a value.
    For numpy values with the dtypes of features, use the arrays of `open_input`.
    """
    column_types = options.column_types | dict.fromkeys(text_columns, "string")
    spec, tree = open_input(info, options=options.model_copy(update={"column_types": column_types}))
    with contextlib.closing(tree), translate_arrow_errors("the table"):
        if not isinstance(tree, TableTree):
            raise create_unreadable_error(
                f"expected a table, but it is in the {spec.title} format."
            )
        table, schema = tree.table, tree.table.schema
        names = list(dict.fromkeys(columns or schema.names))
        for name in (name for name in (*names, *text_columns) if name not in schema.names):
            detail = f"there is no column '{name}'.{format_suggestion(name, schema.names)}"
            raise Invalid(RejectionReason.MISSING_KEY, detail)
        for leaf in list_leaves(map(schema.field, names)):
            if problem := table.profiles[leaf.name].problem:
                raise Invalid(RejectionReason.WRONG_DTYPE, problem)
        target = pa.schema([(n, column_types.get(n) or schema.field(n).type) for n in names])
        for index in range(len(table.row_counts)):
            yield from (
                batch.select(names).cast(target) for batch in table.read_block(index, names)
            )
