"""Counts the samples of a run, and logs the rejected ones."""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.core.batch import Note, Rejected
from shardmill.core.errors import MAX_LISTED_FILES
from shardmill.core.features import Indices
from shardmill.dataset.rejection_log import MAX_SINGLE_LINES, encode_samples
from shardmill.engine.checkpoints import CheckpointStore
from shardmill.engine.reading import encode_sample_ids
from shardmill.output_formats.tfrecord.byte_ranges import group_by_value

_SEPARATOR = b"\0"
_MAX_BUFFERED_BYTES = 32 << 20
_ARRAY_OVERHEAD_BYTES = 200


@dataclass
class SampleCounts:
    """The counts that are sent between workers. The lines of `rejected.jsonl` stay in `parts`."""

    found: int = 0
    filtered: Counter[str] = field(default_factory=Counter)
    invalid: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    problems: dict[str, str] = field(default_factory=dict)
    """The first problem in each of the first bad files."""
    parts: dict[str, int] = field(default_factory=dict)
    """Checkpoint files, with their sizes."""

    @classmethod
    def sum_all(cls, all_sample_counts: Iterable["SampleCounts"]) -> "SampleCounts":
        total = cls()
        for sample_counts in all_sample_counts:
            total.found += sample_counts.found
            total.filtered.update(sample_counts.filtered)
            total.invalid.update(sample_counts.invalid)
            total.notes.update(sample_counts.notes)
            total.parts.update(sample_counts.parts)
            for file, problem in sample_counts.problems.items():
                total._add_problem(file, problem)
        return total

    @property
    def rejected(self) -> int:
        return self.filtered.total() + self.invalid.total()

    def _add_problem(self, file: str, problem: str) -> None:
        if len(self.problems) <= MAX_LISTED_FILES:
            self.problems.setdefault(file, problem)

    def add_entry(self, entry: Rejected | Note) -> None:
        if isinstance(entry, Note):
            self.notes[entry.text] += entry.count
        elif not entry.invalid:
            self.filtered[entry.reason] += len(entry.keys)
        else:
            self.invalid[entry.reason] += len(entry.keys)
            _, firsts = np.unique(entry.keys.location, return_index=True)
            for key in map(entry.keys.__getitem__, firsts[: MAX_LISTED_FILES + 1]):
                self._add_problem(key.file, f"{key}: {entry.detail.rstrip('.')}.")

    def format_problems(self) -> list[str]:
        lines = list(self.problems.values())
        if len(lines) > MAX_LISTED_FILES:
            lines[MAX_LISTED_FILES:] = ["... and more files."]
        return lines

    def read_lines(self, checkpoints: CheckpointStore) -> Iterator[bytes]:
        """Yields `rejected.jsonl` in chunks."""
        for part in self.parts:
            single, shared = storage.read_bytes(checkpoints.get_path(part)).split(_SEPARATOR)
            yield single if self.rejected <= MAX_SINGLE_LINES else shared


class RejectionLog:
    """Counts and logs the rejections of one task.

    Only the total of all tasks decides which form `rejected.jsonl` takes. So a task's file holds a
    line for each sample, if there are at most `MAX_SINGLE_LINES`, and then the shared lines.
    """

    def __init__(self) -> None:
        self.sample_counts = SampleCounts()
        self._sample_count = 0
        self._single_lines: list[str] = []
        self._shared_lines: list[str] = []
        # By location and reason: the first rejected sample, and the rows and parts of all.
        self._firsts: dict[Hashable, Rejected] = {}
        self._indices: dict[Hashable, list[Indices]] = {}
        self._buffered_bytes = 0

    def add_entry(self, entry: Rejected | Note) -> None:
        self.sample_counts.add_entry(entry)
        if isinstance(entry, Note) or not len(entry.keys):
            return
        self._sample_count += len(entry.keys)
        if self._sample_count <= MAX_SINGLE_LINES:
            self._single_lines.extend(_format_lines(entry))
        else:
            self._single_lines.clear()
        if entry.keys.row.max() < 0 and entry.keys.part.max() < 0:
            self._shared_lines.extend(_format_lines(entry))
            return
        for _, indices in group_by_value(entry.keys.location * 2 + (entry.keys.part >= 0)):
            self._add_to_group(entry.take(indices))
        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
            self._flush_groups()

    def close(self, checkpoints: CheckpointStore, name: str) -> SampleCounts:
        self._flush_groups()
        if self._shared_lines:
            sections = ("".join(lines) for lines in (self._single_lines, self._shared_lines))
            content = _SEPARATOR.join(map(str.encode, sections))
            self.sample_counts.parts = checkpoints.write(f"rejected/{name}", content)
        return self.sample_counts

    def _add_to_group(self, rejected: Rejected) -> None:
        """`rejected` holds samples of one location, which all have a part or all have none."""
        keys = rejected.keys
        first = rejected.take(np.array([np.argmin(encode_sample_ids(keys.row, keys.part))]))
        key, indices = first.keys[0], np.stack([keys.row, keys.part])
        group = key.file, key.path, key.part is None, rejected.reason, rejected.invalid
        if group not in self._firsts or key < self._firsts[group].keys[0]:
            self._firsts[group] = first
        self._indices.setdefault(group, []).append(indices)
        self._buffered_bytes += indices.nbytes + _ARRAY_OVERHEAD_BYTES

    def _flush_groups(self) -> None:
        for group, first in self._firsts.items():
            (line,) = _format_lines(first)
            rows, parts = np.concatenate(self._indices[group], axis=1)
            for name, value in encode_samples(rows, parts).items() if len(rows) > 1 else ():
                line = f'{line[:-2]}, "{name}": {json.dumps(value, separators=(",", ":"))}}}\n'
            self._shared_lines.append(line)
        self._firsts, self._indices, self._buffered_bytes = {}, {}, 0


def _format_lines(rejected: Rejected) -> Iterator[str]:
    """Yields one line for each sample."""
    keys = rejected.keys
    shared = {"reason": rejected.reason, "invalid": rejected.invalid, "detail": rejected.detail}
    tail = json.dumps(shared)[1:-1]
    values = [None] * len(keys) if rejected.values is None else rejected.values.tolist()
    columns = keys.location.tolist(), keys.row.tolist(), keys.part.tolist(), values
    last_location, source, location_items = None, "", ""
    for location, row, part, value in zip(*columns, strict=True):
        if location != last_location:
            last_location, (file, path) = location, keys.locations[location]
            source = json.dumps(f"{file.key}:{path}" if path else file.key)[:-1]
            location_items = json.dumps({"file": file.key} | ({"path": path} if path else {}))[1:-1]
        key_suffix, index_items = (f"[{row}]", f', "row": {row}') if row >= 0 else ("", "")
        if part >= 0:
            key_suffix, index_items = f"{key_suffix}#{part}", f'{index_items}, "part": {part}'
        head = f'"source": {source}{key_suffix}", {location_items}{index_items}'
        yield f'{{{head}, {tail}, "value": {_format_value(value)}}}\n'


def _format_value(value: Any) -> str:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)
    return json.dumps(value if value is None or isinstance(value, bool) else str(value))
