"""The recipe key `join`, which adds the columns of a table to the samples of an `ArraySource`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from shardmill.core.batch import Batch, SourceLocation
from shardmill.core.errors import UsageError, format_suggestion
from shardmill.core.features import format_values
from shardmill.core.units import AnyCase, AnyPath
from shardmill.input_formats.options import TableOptions
from shardmill.sources import patterns
from shardmill.sources.base import Partition
from shardmill.sources.grids import get_sample_offsets
from shardmill.sources.layout import Layout, Names


class JoinColumn(BaseModel):
    """Where one joined feature comes from. A string or a list stands for `column`."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    column: Annotated[tuple[str, ...], Field(min_length=1)]
    """Several columns are stacked on a last axis."""
    read_as: Annotated[Literal["text", "number", "label"] | None, AnyCase] = None
    classes: Names | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_column(cls, value: Any) -> Any:
        keys = dict(value) if isinstance(value, Mapping | cls) else {"column": value}
        return keys | {"column": [keys["column"]]} if isinstance(keys.get("column"), str) else keys

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        if self.classes is not None and self.read_as != "label":
            raise ValueError("'classes' needs 'read_as: label'")
        return self


class Join(TableOptions):
    table: Annotated[str, AnyPath, Field(min_length=1)]
    left_on: str
    """A feature, a part, or a template of parts such as `{stem}.{suffix}`."""
    right_on: str | None = None
    """The key column, by default `left_on`."""
    columns: dict[str, JoinColumn] = {}
    """By feature name. By default, every column but the key column."""
    multiple: bool = False
    """Gives each sample all rows with its key, on a leading axis."""

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, value: Any) -> Any:
        value = [value] if isinstance(value, str) else value
        return {str(name): name for name in value} if isinstance(value, list | tuple) else value

    @property
    def key_column(self) -> str:
        return self.right_on or self.left_on

    def list_key_features(self, layout: Layout) -> list[str]:
        """Empty if the key consists of parts. A feature takes precedence over a part."""
        return [self.left_on] if self.left_on in layout.origins else []

    def list_key_parts(self, layout: Layout) -> list[str]:
        if self.list_key_features(layout):
            return []
        return list(patterns.parse_parts(self.left_on)) or [self.left_on]

    def validate_left_on(self, layout: Layout) -> None:
        try:
            names = self.list_key_parts(layout)
        except ValueError as error:
            raise UsageError(f"join: left_on '{self.left_on}': {error}") from None
        numbers = patterns.parse_parts(layout.pattern or "")
        for name, is_number in patterns.parse_parts(self.left_on if names else "").items():
            if is_number and not numbers.get(name):
                raise UsageError(f"join: a format in left_on needs {{{name}:d}} in 'pattern'.")
        parts = layout.list_parts()
        for name in (name for name in names if name not in parts):
            raise UsageError(
                f"join: left_on names '{name}', which is neither a feature nor a part."
                f"{format_suggestion(name, [*layout.origins, *parts])} The features are "
                f"{', '.join(list(layout.origins)[:30])}, and the parts {', '.join(parts)}."
            )

    def get_keys(self, layout: Layout, partition: Partition, batch: Batch) -> list[bytes]:
        """The join key of each sample. `batch` must hold `list_key_features`."""
        if self.list_key_features(layout):
            return format_values(batch.arrays[self.left_on], f"join: left_on '{self.left_on}'")
        template = self.left_on if "{" in self.left_on else f"{{{self.left_on}}}"

        def format_key(location: SourceLocation, index: str = "") -> bytes:
            match = patterns.match_pattern(layout.pattern, location.file.path)
            assert match is not None
            parts = {patterns.INDEX: index} | patterns.get_location_parts(location.path)
            text = patterns.Match("", parts | match.parts).format_parts(template)
            return text.encode(errors="surrogateescape")

        if partition.rows is None:
            return [format_key(partition.locations[i]) for i in batch.keys.location.tolist()]
        pieces = format_key(partition.locations[0], "\0").split(b"\0")
        if len(pieces) == 1:
            return pieces * len(batch)
        offsets = get_sample_offsets(partition, batch.keys.row)
        columns = np.atleast_2d(offsets.T).astype(bytes).tolist()
        return [b",".join(index).join(pieces) for index in zip(*columns, strict=True)]
