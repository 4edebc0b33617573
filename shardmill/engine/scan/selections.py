"""The samples that the scan kept, as references."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from shardmill.core.features import Array, Indices
from shardmill.engine.reading import encode_unsplit_ids
from shardmill.engine.scan.step_cache import StepCacheEntry
from shardmill.engine.schema import Fields, Signature, merge_schemas
from shardmill.engine.serialization import PagedSequence
from shardmill.sources.base import Partition


@dataclass(frozen=True)
class SampleSelection:
    """The samples of one partition that go to one split."""

    partition: Partition
    split: int
    count: int
    nbytes: int
    """The estimated size of their records."""
    fields: Fields
    signature: Signature
    id_location: tuple[str, int] | None = None
    """The checkpoint name and index of their ids, or None for the whole partition."""
    cache_entry: StepCacheEntry | None = None

    @property
    def weight(self) -> int:
        return len(self.partition.locations)

    def load_sample_ids(self, load_checkpoint: Callable[[str], list[Indices]]) -> Indices:
        """The ids are a checkpoint, as they would be too many to send between workers."""
        if self.id_location is None:
            return encode_unsplit_ids(self.partition.get_sample_indices())
        name, index = self.id_location
        return np.cumsum(load_checkpoint(name)[index])


_TABLE_DTYPE = np.dtype(
    [
        ("index", "i8"),  # Into `SelectionTable.paged`.
        ("partition", "i8"),  # Equal for the selections of one partition.
        ("signature", "i4"),
        ("split", "i4"),
        ("count", "i8"),
        ("nbytes", "i8"),
        ("length", "i8"),  # This and the rest describe the partition.
        ("rows_per_chunk", "i8"),
        ("location_count", "i4"),
        ("continues", "?"),
    ]
)


@dataclass(frozen=True)
class SelectionTable(Sequence[SampleSelection]):
    """Paged `SampleSelection`s, and a structured array of the values that planning needs."""

    table: Array
    fields: dict[Signature, Fields]
    """The schema of each signature. The table's signature indices follow this order."""
    paged: PagedSequence[SampleSelection]

    @classmethod
    def from_selections(cls, selections: Sequence[SampleSelection]) -> "SelectionTable":
        fields, signature_indices = _index_schemas((s.signature, s.fields) for s in selections)
        rows, first = [], 0
        for index, selection in enumerate(selections):
            partition = selection.partition
            first = first if partition is selections[index - 1].partition else index
            values = next(signature_indices), selection.split, selection.count, selection.nbytes
            sizes = len(partition), partition.rows_per_chunk, selection.weight
            rows.append((index, first, *values, *sizes, partition.is_continuation))
        paged = PagedSequence.from_items(selections, lambda selection: selection.weight)
        return cls(np.array(rows, _TABLE_DTYPE), fields, paged)

    @classmethod
    def concatenate_all(cls, tables: Sequence["SelectionTable"]) -> "SelectionTable":
        fields, signature_indices = _index_schemas(e for t in tables for e in t.fields.items())
        merged = np.concatenate([np.empty(0, _TABLE_DTYPE), *(table.table for table in tables)])
        start = offset = 0
        for table in tables:
            rows = merged[start : start + len(table)]
            new_indices = np.fromiter(signature_indices, np.int32, len(table.fields))
            rows["signature"] = new_indices[rows["signature"]]
            rows["index"] += offset
            rows["partition"] += offset
            start, offset = start + len(table), offset + len(table.paged)
        return cls(merged, fields, PagedSequence.concatenate_all(table.paged for table in tables))

    def __getstate__(self) -> dict[str, Any]:
        """Compresses the table, because a runner holds several copies of it."""
        return vars(self) | {"table": PagedSequence.from_items([self.table])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, table=state["table"][0])

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[SampleSelection]:
        return map(self.paged.__getitem__, self.table["index"])

    def __getitem__(self, index: Any) -> Any:
        """One `SampleSelection`, or a `SelectionTable` for a slice, a mask or an array of indices."""
        rows = self.table[index]
        return replace(self, table=rows) if rows.ndim else self.paged[rows["index"]]

    def count_samples_by(self, column: str, size: int) -> list[int]:
        """The number of samples for each value of a column, which is below `size`."""
        return list(map(int, np.bincount(self.table[column], self.table["count"], size)))


def _index_schemas(
    entries: Iterable[tuple[Signature, Fields]],
) -> tuple[dict[Signature, Fields], Iterator[int]]:
    """Returns the merged schema of each signature, and the index of each entry's signature."""
    schemas: dict[Signature, Fields] = {}
    signature_indices: dict[Signature, int] = {}
    indices: list[int] = []
    for (signature, fields), repeats in groupby(entries):
        schemas[signature] = merge_schemas(schemas.get(signature, fields), fields)
        index = signature_indices.setdefault(signature, len(signature_indices))
        indices += (index for _ in repeats)
    return schemas, iter(indices)
