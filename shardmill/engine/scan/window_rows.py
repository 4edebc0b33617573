"""Selects the rows of windows for statistics. A row belongs to the first kept window that uses it."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from shardmill.core.batch import Batch
from shardmill.core.features import Column, Indices, stack_samples
from shardmill.core.masks import attach_masks, get_masks
from shardmill.engine.job_spec import WindowOffsets
from shardmill.engine.schema import Signature
from shardmill.engine.splitters import InventoryEntry
from shardmill.sources.base import Partition
from shardmill.sources.windows import find_segment_start, list_preceding_windows

type SelectWindows = Callable[[InventoryEntry, Indices], Iterable[tuple[Signature, Indices]]]


class WindowRowSelector:
    """Tracks the rows that were counted, through the partitions of one task."""

    def __init__(self, groups: Mapping[str, WindowOffsets], select_windows: SelectWindows) -> None:
        """`select_windows` returns those of the given windows that are kept in a fit split."""
        self._groups, self._select_windows = groups, select_windows
        self._partition: Partition | None = None
        self._used_rows: dict[tuple[Signature, str], Indices] = {}

    def select_new_rows(
        self, name: str, batch: Batch, entry: InventoryEntry, signature: Signature
    ) -> Iterator[Batch]:
        """Yields the uncounted rows of all features in the group of `name`, as windows of one row."""
        if entry.partition is not self._partition:
            self._start_partition(entry)
        series, group, keys = entry.partition.detail, self._groups[name], batch.keys
        for feature, offsets in group.items():
            rows, first_indices = np.unique(series.get_rows(keys.row, offsets), return_index=True)
            is_new = ~np.isin(rows, self._used_rows.get((signature, name), rows[:0]))
            if is_new.any():
                self._add_rows(signature, name, rows[is_new])
                samples, positions = np.divmod(first_indices[is_new], len(offsets))
                row_keys = keys.take(samples)
                row_keys.row[:] = rows[is_new] - series.span.start
                column = _take_rows(batch.arrays[feature], samples, positions)
                mask = get_masks(batch).get(feature)
                masks = {} if mask is None else {name: _take_rows(mask, samples, positions)}
                yield attach_masks(Batch({name: column}, row_keys), masks, {})

    def _start_partition(self, entry: InventoryEntry) -> None:
        previous, self._partition = self._partition, entry.partition
        series, first = entry.partition.detail, (entry.partition.rows or range(0)).start
        shift = find_segment_start(entry.partition, previous.locations[0] if previous else None)
        if previous and previous.rows and shift is not None and shift + previous.rows.stop == first:
            for key, rows in self._used_rows.items():
                self._used_rows[key] = rows[rows + shift >= first + series.span.start] + shift
            return
        self._used_rows.clear()
        for start, partition in list_preceding_windows(entry.partition):
            indices = partition.get_sample_indices()
            for signature, kept in self._select_windows(
                entry._replace(partition=partition), indices
            ):
                for name, group in self._groups.items():
                    offsets = set[int]().union(*group.values())
                    self._add_rows(signature, name, series.get_rows(kept + start, offsets))

    def _add_rows(self, signature: Signature, name: str, rows: Indices) -> None:
        used_rows = self._used_rows.get((signature, name), np.arange(0))
        self._used_rows[signature, name] = np.union1d(used_rows, rows)


def _take_rows(column: Column, samples: Indices, positions: Indices) -> Column:
    if isinstance(column, list):
        return stack_samples(
            [column[i][j : j + 1] for i, j in zip(samples, positions, strict=True)]
        )
    return column[samples, positions][:, np.newaxis]
