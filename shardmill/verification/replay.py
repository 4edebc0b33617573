"""Reads chosen samples from the source files of a finished dataset again."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from shardmill.core.batch import InputFile, Note, Rejected
from shardmill.core.errors import UsageError
from shardmill.core.features import Field, Indices
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.side_files import read_statistics
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.files import sort_unique_files, stat_input_file
from shardmill.engine.match.listing import read_entries
from shardmill.engine.source_resolution import load_recorded_source
from shardmill.sources.base import Partition
from shardmill.sources.concatenation import link_adjacent_files
from shardmill.sources.layout import Layout
from shardmill.steps.normalization import Scaling, build_scaling_steps


def load_scaling_steps(directory: str, manifest: Manifest, job: JobSpec) -> list[Scaling]:
    """The normalisation that was applied to a dataset."""
    if not job.normalizer.features:
        return []
    statistics = read_statistics(directory, manifest)
    names, dtypes = job.normalizer.features.keys(), manifest.normalized_from
    if missing := names - (statistics.keys() & dtypes.keys()):
        raise UsageError(f"The recipe normalises '{min(missing)}', which {directory} did not.")
    fields = {name: Field(dtypes[name], manifest.features[name].shape) for name in names}
    return build_scaling_steps(job.normalizer.features, fields, statistics)


class SourceReplay:
    """The source that a manifest records. `root` replaces the recorded one if the files moved."""

    def __init__(
        self, directory: str, manifest: Manifest, job: JobSpec, root: str | None = None
    ) -> None:
        self.root, self.source = root or manifest.inputs.root, load_recorded_source(job, manifest)
        self._series_files: dict[str, InputFile] = {}
        if isinstance(self.source, Layout) and self.source.concat:
            files = (self.stat_file(entry.location) for entry in read_entries(directory, manifest))
            linked_files = link_adjacent_files(self.source, sort_unique_files(files, job))
            self._series_files = {file.key: file for file in linked_files}

    def stat_file(self, key: str) -> InputFile:
        return self._series_files.get(key) or stat_input_file(self.source, self.root, key)


def select_rows(
    items: Iterable[Partition | Rejected | Note], rows: Mapping[str, Indices]
) -> Iterator[tuple[Partition, Indices] | Rejected]:
    """Yields the partitions that hold `rows`, ascending for each path, with their sample indices."""
    for item in items:
        if isinstance(item, Rejected):
            yield item
        elif isinstance(item, Partition):
            if item.rows is None:
                indices = np.flatnonzero([location.path in rows for location in item.locations])
            else:
                indices = rows.get(item.locations[0].path, np.arange(0))
                indices = indices[slice(*indices.searchsorted([item.rows.start, item.rows.stop]))]
            if len(indices):
                yield item, indices
