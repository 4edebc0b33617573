"""The source for all registered input formats, such as HDF5, .npy, .npz, PNG and JPEG."""

import contextlib
import posixpath
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, InstanceOf

from shardmill import storage
from shardmill.core.batch import Batch, InputFile, Note, NoteKind, Rejected
from shardmill.core.errors import Invalid, UsageError, format_suggestion
from shardmill.core.features import Array, Indices
from shardmill.core.file_info import FileInfo
from shardmill.core.hashing import hash_bytes
from shardmill.input_formats import is_documentation_file
from shardmill.input_formats.registry import is_table_path
from shardmill.sources import concatenation, layout_cache, patterns, tables, windows
from shardmill.sources.addressed import read_by_address
from shardmill.sources.base import WHOLE_FILE, BufferedLog, FileRange, Partition, SourceLog
from shardmill.sources.grids import TileWindows, get_sample_offsets
from shardmill.sources.join import Join, JoinColumn
from shardmill.sources.layout import Layout, Origins
from shardmill.sources.layout_inference.probing import infer_layout
from shardmill.sources.layout_inference.value_types import FeatureRequirements
from shardmill.sources.opened_input import OpenedInput
from shardmill.sources.partitioning import Partitioner
from shardmill.sources.reading import PartitionReader, annotate_tiles, mask_fill_values

if TYPE_CHECKING:
    from shardmill.sources.join_index import JoinIndex

_UNRECORDED = Field(exclude=True)


class ArraySource(Layout):
    """Implements `Source`. After `resolve_layout`, `features` maps every name to one array or value."""

    left_out: dict[str, str] = {}
    """The reason why `resolve_layout` omitted an array, by its path."""
    has_text_inputs: bool = False
    """Whether the inputs are tables or text files, which beside other files are documentation."""
    join: Join | None = None
    joined_features: dict[str, JoinColumn] = {}
    """The columns of `join`, with the defaults and the classes that `resolve_layout` found."""
    join_table: Annotated[InstanceOf[FileInfo] | None, _UNRECORDED] = None
    """The version of the table that all workers must read."""
    float32_features: Annotated[frozenset[str], _UNRECORDED] = frozenset()
    """Features that a step casts to float32, which `read` may convert while it decodes."""
    requirements: Annotated[InstanceOf[FeatureRequirements], _UNRECORDED] = FeatureRequirements()
    """Constraints for `resolve_layout`."""
    split_feature: Annotated[str | None, _UNRECORDED] = None
    """With `splits_by_value`, as in `WindowReader`."""
    splits_by_value: Annotated[dict[str, str], _UNRECORDED] = {}

    def list_companions(self, path: str) -> Sequence[str] | None:
        match = patterns.match_pattern(self.pattern, path)
        if match is None:  # A damaged archive may hold files that fit.
            return () if storage.is_archive_path(path) else None
        paths = [match.fill_template(template) for template in self.list_companion_templates()]
        # Without a pattern, a glob may match the companions too.
        return None if self.pattern is None and path in paths else paths

    def resolve_layout(self, files: Sequence[InputFile]) -> Self:
        has_text_inputs = tables.has_only_text_inputs(self, files)
        has_table_inputs = has_text_inputs and not self.reader
        if has_text_inputs:
            files = [file for file in files if tables.is_text_input(self, file.path)]
        keys: dict[str, object] = {"has_text_inputs": has_text_inputs}
        keys["column_types"] = tables.infer_column_types(self, files, has_table_inputs)
        if has_table_inputs and not (self.sample or self.tile):
            keys["sample"] = "row"
        layout = self.model_copy(update=keys)
        if self.window:
            layout = layout.model_copy(update={"sample": "row", "edge": None})
        inferred = infer_layout(layout, files, self.requirements)
        left_out = inferred.left_out | self.left_out
        if self.window:
            inferred = inferred._replace(sample="window")
            self._validate_windows(inferred.features)
        if self.concat and (
            time := self.time_coordinate or concatenation.find_time_coordinate(layout, files)
        ):
            layout = layout.model_copy(update={"features": {"time": time}, "attrs": ()})
            times = infer_layout(layout, files, FeatureRequirements())
            keys["time_coordinate"] = times.features.get("time")
        source = self.model_validate(
            dict(self) | keys | inferred._asdict() | {"left_out": left_out}
        )
        if not self.join:
            return source
        self.join.validate_left_on(source)
        joined = self.load_join_index().resolve_features(self.requirements.inherited)
        if clashes := joined.keys() & {*source.origins, *self.window}:
            raise UsageError(
                f"join: '{min(clashes)}' is a feature of the inputs too. Give the column another "
                f"name, as in 'columns: {{other_name: {min(clashes)}}}'."
            )
        return source.model_copy(update={"joined_features": joined})

    def _validate_windows(self, origins: Origins) -> None:
        sources = {window.source for window in self.window.values()}
        for name in sorted(sources - origins.keys()):
            raise UsageError(
                f"window: '{name}' is not a feature.{format_suggestion(name, origins)} "
                f"The features are {', '.join(list(origins)[:30])}."
            )
        masks = {f"{name}/mask" for name in self.window if self.edge == "pad"}
        clashes = (self.window.keys() - sources) & origins.keys()
        for name in sorted(clashes | (masks & {*origins, *self.window})):
            raise UsageError(f"window: '{name}' is already a feature. Rename one of them.")

    def validate_split_feature(self) -> None:
        """Raises unless the split of each row of a window is known when it is read."""
        name = self.split_feature
        if name is None or (name in self.origins and name not in self.window):
            return
        if self.join and name in self.joined_features and not self.concat:
            parts = self.join.list_key_parts(self)
            if parts and patterns.INDEX not in parts:
                return  # All rows of a location have one key.
        raise UsageError(
            f"Windows could cross splits, since '{name}' is not known for each row. Split by a part, "
            "an attribute or an array that is not in 'window', or by order."
        )

    def load_join_index(self) -> "JoinIndex":
        from shardmill.sources.join_index import load_join_index  # It imports pyarrow.

        assert self.join is not None and self.join_table is not None
        return load_join_index(self.join, self.join_table)

    def list_file_ranges(self, file: InputFile, log: SourceLog) -> Iterator[FileRange]:
        if self.sample != "dataset" and not (self.within or "").strip("/"):
            yield WHOLE_FILE  # The root is the only location.
            return
        with OpenedInput(self, file) as opened:
            if partitioner := self._create_partitioner(opened, log):
                yield from partitioner.list_file_ranges()

    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        partitions = self._list_array_partitions(file, file_range, log)
        if self.window:
            partitions = self._list_window_partitions(partitions, log)
        if not self.join:
            return partitions
        # Only a lookup shows whether a sample has a row, so the scan must read these features.
        joined = self.load_join_index().get_fields(self.joined_features)
        return (
            replace(p, fields={**p.fields, **joined}, opaque_features=p.opaque_features | {*joined})
            for p in partitions
        )

    def _list_window_partitions(
        self, row_partitions: Iterator[Partition], log: SourceLog
    ) -> Iterator[Partition]:
        def list_rows(file: InputFile) -> Iterator[Partition]:
            partitions = self._list_array_partitions(file, WHOLE_FILE, BufferedLog())
            return windows.merge_row_partitions(partitions)

        for rows in windows.merge_row_partitions(row_partitions):
            segments = concatenation.list_segments(self, rows, list_rows)
            yield from windows.partition_windows(self, segments, self.split_feature, log)

    def _list_array_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        partition_range = partial(self._partition_range, file, file_range)
        is_root = self.sample in ("file", "row", "window") and file_range.detail is None
        if is_root and layout_cache.is_cacheable(file):
            return layout_cache.partition_with_cache(self, file, log, partition_range)
        return partition_range(log)

    def _partition_range(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        subtrees, already_opened = file_range.detail or ([("", "")], None)
        with (
            contextlib.nullcontext(already_opened)
            if already_opened
            else OpenedInput(self, file) as opened
        ):
            if partitioner := self._create_partitioner(opened, log):
                yield from partitioner.list_partitions(subtrees)

    def _create_partitioner(self, opened: OpenedInput, log: SourceLog) -> Partitioner | None:
        """Logs a note and returns None for a documentation file."""
        if not self._is_documentation(opened):
            return Partitioner(opened, self._get_origins(), self.left_out, log)
        path = opened.file.path
        suffix = posixpath.splitext(path)[1].lower() or posixpath.basename(path)
        reason = "are tables beside other inputs" if is_table_path(path) else "hold no arrays"
        log.add_entry(Note(f"left out {suffix} files, which {reason}", kind=NoteKind.OMITTED))
        return None

    def _is_documentation(self, opened: OpenedInput) -> bool:
        if not is_documentation_file(path := opened.file.path):
            return False
        if self.has_text_inputs:
            return not tables.is_text_input(self, path)
        if not (self.reader or self.delimiter or is_table_path(path)):
            with contextlib.suppress(Invalid):  # An HDF5 file may be named `run.log`.
                opened.get_tree()
                return False
        return True

    def read(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch | Rejected]:
        joined = {name: origin for name, origin in self.joined_features.items() if name in features}
        if not (self.join and joined):
            yield from self._read_arrays(partition, sample_indices, features)
            return
        index = self.load_join_index()
        names = {*features, *self.join.list_key_features(self)} - joined.keys()
        for outcome in self._read_arrays(partition, sample_indices, names):
            if isinstance(outcome, Rejected):
                yield outcome
            else:
                keys = self.join.get_keys(self, partition, outcome)
                yield from index.join_batch(outcome, keys, joined)

    def hash_join_keys(self, partition: Partition) -> Iterator[Array]:
        """Yields the distinct hashes of the keys of the samples that can be read."""
        assert self.join is not None
        names = self.join.list_key_features(self)
        with contextlib.suppress(Invalid):  # The scan reports it.
            for outcome in self._read_arrays(partition, partition.get_sample_indices(), names):
                if isinstance(outcome, Batch):
                    yield hash_bytes(sorted(set(self.join.get_keys(self, partition, outcome))))

    def _read_arrays(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch | Rejected]:
        if not len(sample_indices):
            return
        if not features:
            yield Batch({}, partition.get_keys(sample_indices))
            return
        if isinstance(partition.detail, windows.Series):
            feature = self.split_feature if self.split_feature in self.origins else None
            splits = self.splits_by_value
            window_reader = windows.WindowReader(
                self, partition, self._read_arrays, feature, splits
            )
            yield from window_reader.read_windows(sample_indices, features)
            return
        all_origins = self._get_origins()
        columns = {name: index for index, name in enumerate(all_origins) if name in features}
        if batch := read_by_address(partition, sample_indices, columns):
            yield mask_fill_values(batch, all_origins)
            return
        origins = {name: all_origins[name] for name in columns}
        reader = PartitionReader(self, origins, partition, self.float32_features)
        read = reader.read_locations if partition.rows is None else reader.read_rows
        index_names = [name for name, origin in origins.items() if self.is_sample_index(origin)]
        for outcome in read(sample_indices):
            if index_names and isinstance(outcome, Batch):
                offsets = get_sample_offsets(partition, outcome.keys.row)
                outcome = Batch(outcome.arrays | dict.fromkeys(index_names, offsets), outcome.keys)
            if isinstance(outcome, Batch) and isinstance(partition.windows, TileWindows):
                outcome = annotate_tiles(outcome, partition.windows, all_origins)
            yield mask_fill_values(outcome, all_origins) if isinstance(outcome, Batch) else outcome

    def _get_origins(self) -> Origins:
        if self.sample is None or not isinstance(self.features, dict):
            raise UsageError("The source's layout is unresolved: call resolve_layout() first.")
        return self.features
