"""Decides whether the tables among the files are inputs, and gives their columns common types."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from shardmill import storage
from shardmill.core.batch import InputFile
from shardmill.core.errors import Invalid
from shardmill.input_formats.options import ColumnType
from shardmill.input_formats.registry import has_known_suffix, is_documentation_file, is_table_path
from shardmill.sources.layout import Layout
from shardmill.sources.opened_input import OpenedInput
from shardmill.sources.walking import sample_evenly

if TYPE_CHECKING:
    from shardmill.input_formats.tables.tree import TableTree

_README_NAME = re.compile(r"(readme|license)(\..*)?|.*\.(md|rst)", re.IGNORECASE)
_MAX_PROBED_FILES = 64
_MAX_PROBED_BYTES = 256 << 20
"""Finding the types of a table can take a pass over it."""


def is_text_input(layout: Layout, path: str) -> bool:
    """Whether a table or text file holds samples, where the input has no other kind of file."""
    if layout.reader or layout.delimiter:
        return not _README_NAME.fullmatch(posixpath.basename(path))
    return is_table_path(path)


def has_only_text_inputs(layout: Layout, files: Sequence[InputFile]) -> bool:
    """Beside other files, such as images, a table is documentation."""
    paths = (file.path for file in files if not storage.is_archive_path(file.path))
    if layout.delimiter and not layout.reader:  # A table may then have any suffix.
        paths = (path for path in paths if is_documentation_file(path) or has_known_suffix(path))
    return all(map(is_documentation_file, paths)) and any(
        is_text_input(layout, f.path) for f in files
    )


def infer_column_types(
    layout: Layout, files: Sequence[InputFile], has_table_inputs: bool
) -> dict[str, ColumnType]:
    """The widest type of each column, so that `1` in one file agrees with `1.5` in another."""
    templates: list[str | None] = [None] if has_table_inputs else []
    templates += [path for path in layout.list_companion_templates() if is_table_path(path)]
    column_types: dict[str, ColumnType] = {}
    probed_bytes = 0
    for file, template in itertools.product(sample_evenly(files, _MAX_PROBED_FILES), templates):
        if probed_bytes > _MAX_PROBED_BYTES:
            break
        with OpenedInput(layout, file) as opened, contextlib.suppress(Invalid):
            if opened.get_format(template).is_table:
                tree = cast("TableTree", opened.get_tree(template))
                probed_bytes += opened.get_file_info(template).size
                for name, column_type in tree.column_types.items():
                    if column_types.get(name) != "string":
                        column_types[name] = column_type
    return column_types | layout.column_types
