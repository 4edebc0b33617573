"""The recipe keys that input formats receive."""

import codecs
from typing import Annotated, Literal

import pydantic

from shardmill.core.units import AnyCase, Listed

ColumnType = Literal["float64", "string"]


def _parse_delimiter(text: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(text.lower(), text)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
        raise ValueError("expected one ASCII character, 'tab' or 'space'")
    return delimiter


def _validate_text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("expected the name of a text encoding, such as cp1252") from None
    return codecs.lookup(name).name


class TableOptions(pydantic.BaseModel):
    """Unset keys are inferred from each file, unless it is ambiguous."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    delimiter: Annotated[str, pydantic.AfterValidator(_parse_delimiter)] | None = None
    """Also makes a file of no known format a table."""
    column_names: Annotated[tuple[str, ...], Listed] = ()
    """Names the columns of a file with no header, or replaces the header."""
    header_row: pydantic.NonNegativeInt | None = None
    """The number of the row that holds the column names, from 1. With 0 there is none."""
    decimal_mark: Literal[".", ","] | None = None
    text_encoding: Annotated[str, pydantic.AfterValidator(_validate_text_encoding)] | None = None
    """By default UTF-8, or UTF-16 after its byte-order mark."""
    column_types: dict[str, Annotated[ColumnType, AnyCase]] = {}
    """Types that replace those of a file's own values, by column name."""


DEFAULT_OPTIONS = TableOptions()
