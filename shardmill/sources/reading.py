"""Reads selected samples of a partition as batches."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from shardmill import storage
from shardmill.core import masks
from shardmill.core.batch import Batch, Rejected
from shardmill.core.errors import Invalid
from shardmill.core.features import Array, Indices, stack_samples
from shardmill.core.masks import MISSING, PADDING, VALID, Tiling, add_mask
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.sources.base import Partition
from shardmill.sources.grids import Rows, TileWindows, get_partition_bytes
from shardmill.sources.layout import Layout, Origins
from shardmill.sources.opened_input import OpenedInput
from shardmill.sources.patterns import TILE_EXTENT
from shardmill.sources.sample_arrays import SampleArrays

_UNBATCHED_SAMPLE_BYTES = 1 << 20
"""A sample of this size forms its own batch, which avoids a copy."""

_TINY_SAMPLE_BYTES = 32 << 10


@functools.cache
def _get_read_lock(process_id: int) -> threading.Lock:
    """Serializes tiny reads, which only contend for the GIL and the HDF5 lock. Fork-safe by key."""
    return threading.Lock()


@dataclass
class PartitionReader:
    """Reads the features in `origins` through the library of the file's format."""

    layout: Layout
    origins: Origins
    partition: Partition
    float32_features: Collection[str]

    def read_locations(self, sample_indices: Indices) -> Iterator[Batch | Rejected]:
        """Reads samples that are each a whole file, group or dataset."""
        sample_bytes = self.partition.nbytes // len(self.partition) + 1
        is_large = sample_bytes >= _UNBATCHED_SAMPLE_BYTES
        batch_size = 1 if is_large else TUNING.partition_bytes // sample_bytes
        is_remote = storage.get_io_profile(self.partition.locations[0].file.path).has_high_latency
        is_serialized = sample_bytes < _TINY_SAMPLE_BYTES and not (self.layout.decode or is_remote)
        for first in range(0, len(sample_indices), batch_size):
            with _get_read_lock(os.getpid()) if is_serialized else contextlib.nullcontext():
                outcomes = list(self._read_batch(sample_indices[first : first + batch_size]))
            yield from outcomes

    def _read_batch(self, sample_indices: Indices) -> Iterator[Batch | Rejected]:
        samples: dict[int, list[Array]] = {}
        locations, get_keys = self.partition.locations, self.partition.get_keys
        casts = {name: name in self.float32_features for name in self.origins}
        for file, run in itertools.groupby(sample_indices.tolist(), lambda i: locations[i].file):
            with OpenedInput(self.layout, file) as opened:
                for index in run:
                    try:
                        arrays = SampleArrays(opened, locations[index].path, self.origins)
                        self._validate_fields(arrays)
                        samples[index] = list(itertools.starmap(arrays.read_sample, casts.items()))
                    except Invalid as error:
                        yield Rejected(get_keys(np.array([index])), error.reason, error.detail)
        if samples:
            columns = map(stack_samples, map(list, zip(*samples.values(), strict=True)))
            keys = get_keys(np.array(list(samples)))
            yield Batch(dict(zip(self.origins, columns, strict=True)), keys)

    def read_rows(self, sample_indices: Indices) -> Iterator[Batch | Rejected]:
        """Reads rows or tiles of one location."""
        partition, rows_per_chunk = self.partition, self.partition.rows_per_chunk
        file, path = partition.locations[0]
        with OpenedInput(self.layout, file) as opened:
            arrays = SampleArrays(opened, path, self.origins)
            if arrays.select_divisible_arrays():
                arrays.divide_into_samples()
            self._validate_fields(arrays)
            if arrays.grid and sample_indices[-1] >= arrays.grid.count:
                detail = f"it now has {arrays.grid.count:,} samples: the file has changed."
                raise Invalid(RejectionReason.WRONG_SHAPE, detail)
            # Rounding keeps a slightly oversized partition in one batch.
            batch_count = max(1, round(partition.nbytes / get_partition_bytes(len(self.origins))))
            step = batch_rows = -(-len(partition) // batch_count)
            if rows_per_chunk * partition.nbytes <= TUNING.max_assembled_bytes * len(partition):
                step = max(1, batch_rows // rows_per_chunk) * rows_per_chunk
            step_indices = (sample_indices - (partition.rows or range(0)).start) // step
            for part in np.split(sample_indices, np.flatnonzero(np.diff(step_indices)) + 1):
                for outcome in self._read_or_reject(arrays, part):
                    for first in range(0, len(outcome.keys), batch_rows):
                        yield outcome.take(slice(first, first + batch_rows))

    def _read_or_reject(self, arrays: SampleArrays, rows: Indices) -> Iterator[Batch | Rejected]:
        """Bisects `rows` until a failure covers only one tile, or the rows of a corrupt chunk."""
        columns, keys, grid = {}, self.partition.get_keys(rows), arrays.grid
        try:
            for name in self.origins:
                columns[name] = arrays.read_rows(name, rows)
        except Invalid as error:
            array = arrays.divided_arrays.get(name)
            chunk_rows = grid.get_rows_per_chunk(array) if array and isinstance(grid, Rows) else 1
            boundaries = np.flatnonzero(np.diff(rows // chunk_rows)) + 1
            if not array or array.stored.problem or not len(boundaries):
                yield Rejected(keys, error.reason, error.detail)
                return
        else:
            yield Batch(columns, keys)
            return
        for half in np.split(rows, [boundaries[len(boundaries) // 2]]):
            yield from self._read_or_reject(arrays, half)

    def _validate_fields(self, arrays: SampleArrays) -> None:
        for name in self.origins:
            if (field := arrays.get_field(name)) != (expected := self.partition.fields[name]):
                detail = f"'{name}' is now {field}, but was {expected}: the file has changed."
                raise Invalid(RejectionReason.WRONG_SHAPE, detail)


def annotate_tiles(batch: Batch, windows: TileWindows, origins: Origins) -> Batch:
    """Adds extents, padding masks and tilings. `origins` includes features that were not read."""
    geometry = windows.geometry
    rank = len(geometry.tile_shape)
    untiled_shapes = {
        name: column[0].shape[rank:]
        for name, column in batch.arrays.items()
        if name in windows.tiled_features and column[0].dtype.kind in "biufc"
    }
    # The recorded source of a format version 1 dataset has no extent feature. Its padding stays
    # unmasked, so that appended and replayed records match the existing ones.
    if extent_names := [name for name, origin in origins.items() if origin.part == TILE_EXTENT]:
        extents = geometry.get_extents(batch.keys.row)
        for name in batch.arrays.keys() & extent_names:
            batch = batch.replace_column(name, extents)
        if geometry.is_padded and (extents != geometry.tile_shape).any():
            mask = np.full((len(extents), *geometry.tile_shape), VALID)
            for axis, size in enumerate(geometry.tile_shape):
                is_outside = np.arange(size) >= extents[:, axis, np.newaxis]
                np.moveaxis(mask, axis + 1, 1)[is_outside] = PADDING
            for name, shape in untiled_shapes.items():
                expanded = mask.reshape(*mask.shape, *[1] * len(shape))
                batch = add_mask(batch, name, np.broadcast_to(expanded, mask.shape + shape))
    if geometry.overlapping_axes:
        tilings = {name: Tiling(geometry, shape) for name, shape in untiled_shapes.items()}
        batch = masks.attach_masks(batch, masks.get_masks(batch), tilings)
    return batch


def mask_fill_values(batch: Batch, origins: Origins) -> Batch:
    """Marks the integers that equal the fill value as missing, so that statistics exclude them."""
    for name, column in batch.arrays.items():
        if name in origins and isinstance(fill_value := origins[name].fill_value, int):
            is_fill = masks.map_columns(functools.partial(np.equal, fill_value), column)
            mask = masks.map_columns(lambda flags: np.where(flags, MISSING, VALID), is_fill)
            if masks.find_samples_with(mask, MISSING).any():
                batch = add_mask(batch, name, mask)
    return batch
