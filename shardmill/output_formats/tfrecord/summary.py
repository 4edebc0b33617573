"""Summarises the records and features of a TFRecord file that has no manifest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardmill.core.errors import ShardmillError
from shardmill.core.features import STRING, Array, Feature, Indices
from shardmill.output_formats.tfrecord import files, wire
from shardmill.output_formats.tfrecord.byte_ranges import Bytes
from shardmill.output_formats.tfrecord.framing import OVERHEAD, RecordError, Records
from shardmill.output_formats.tfrecord.parse import locate_features, read_values
from shardmill.output_formats.tfrecord.parse_spec import parse_spec

_MAX_EXAMINED_RECORDS = 100_000
"""The features of later records are not parsed. All records are counted and verified."""
_MAX_PROBED_RECORDS = 20_000
_MAX_PROBED_BYTES = 32 << 20
SHOWN = 5
_SHOWN_CHARACTERS = 40

_LIST_FEATURES: dict[int, Feature] = {
    wire.BYTES_LIST: Feature(STRING, (None,), "bytes_list"),
    wire.FLOAT_LIST: Feature("float32", (None,), "float_list"),
    wire.INT64_LIST: Feature("int64", (None,), "int64_list"),
}


@dataclass
class FeatureSummary:
    kinds: Counter[int] = field(default_factory=Counter)
    """The number of records that hold each kind of list."""
    has_missing: bool = False
    """Whether a probed record has no value."""
    lengths: set[int] = field(default_factory=set)
    first: list[Any] = field(default_factory=list)

    def add_records(self, data: Bytes, name: str, ranges: Indices) -> None:
        for kind, feature in _LIST_FEATURES.items():
            if len(rows := np.flatnonzero(ranges[0] == kind)):
                try:
                    values, counts = read_values(data, {name: ranges[:, rows]}, name, feature)
                except RecordError as error:
                    raise RecordError(int(rows[error.record]), error.problem) from None
                self.kinds[kind] += len(rows)
                self.lengths.update(np.unique(counts).tolist())
                self.first = self.first or format_first_values(values.ravel()[: counts[0]])

    def infer_feature(self) -> Feature | None:
        """The commonest kind, as a scalar, a fixed list or a varying one. None if it has no kind."""
        if not self.kinds:
            return None
        feature, lengths = _LIST_FEATURES[self.kinds.most_common(1)[0][0]], self.lengths - {0}
        if lengths == {1}:
            return replace(feature, shape=())
        is_fixed = len(lengths) == 1 and not self.has_missing
        return replace(feature, shape=tuple(lengths)) if is_fixed else feature


def _add_records(summaries: dict[str, FeatureSummary], records: Records) -> None:
    for name, ranges in locate_features(records).items():
        summaries[name].add_records(records.data, name, ranges)


def probe_features(paths: Iterable[str]) -> dict[str, FeatureSummary]:
    """Summarises the first records of each file, up to one that is no `Example`."""
    summaries, count, errors = defaultdict[str, FeatureSummary](FeatureSummary), 0, []
    for path in paths:
        row = size = 0
        try:
            for records in files.read_records(path):
                records = records.take(slice(_MAX_PROBED_RECORDS - row))
                try:
                    _add_records(summaries, records)
                except RecordError as error:
                    if error.record:
                        _add_records(summaries, records.take(slice(error.record)))
                    problem = _describe_other_message(records, error, row)["problem"]
                    errors.append(f"{path}: {problem} `shardmill reshard` copies any records.")
                    row += error.record
                    break
                row, size = row + len(records), size + len(records.data)
                if row >= _MAX_PROBED_RECORDS or size >= _MAX_PROBED_BYTES:
                    break
        except (RecordError, files.NotTFRecordError) as error:
            errors.append(str(error))
        count += row
    if not any(summary.kinds for summary in summaries.values()):
        raise ShardmillError("\n".join(errors) or "The first records hold no features.")
    for summary in summaries.values():
        summary.has_missing = summary.kinds.total() < count or 0 in summary.lengths
    return dict(sorted(summaries.items()))


def summarize_file(path: str) -> dict[str, Any]:
    """The compression, count and features of a file, ready for JSON."""
    summaries = defaultdict[str, FeatureSummary](FeatureSummary)
    count = examined = size = 0
    other_message: dict[str, Any] = {}
    for records in files.read_records(path):
        if examined < _MAX_EXAMINED_RECORDS and not other_message:
            selected = records.take(slice(_MAX_EXAMINED_RECORDS - examined))
            try:
                _add_records(summaries, selected)
            except RecordError as error:
                other_message = _describe_other_message(selected, error, count)
            examined += len(selected)
        count += len(records)
        size += len(records.data) - OVERHEAD * len(records)
    summary = {"compression": files.read_compression(path), "records": count, "record_bytes": size}
    if other_message:
        return summary | other_message
    features, parsed_features = {}, {}
    for name, stats in sorted(summaries.items()):
        features[name] = {
            "kinds": [wire.KIND_NAMES[kind] for kind in sorted(stats.kinds)],
            "missing": examined - stats.kinds.total(),
            "min_length": min(stats.lengths, default=0),
            "max_length": (length := max(stats.lengths, default=0)),
            "first_values": stats.first,
        }
        if len(stats.kinds) == 1:
            parsed_features[name] = feature = _LIST_FEATURES[min(stats.kinds)]
            if len(stats.lengths) == 1 and stats.kinds.total() == examined:
                parsed_features[name] = replace(feature, shape=() if length == 1 else (length,))
    description = {"message": "Example", "examined": examined, "features": features}
    return summary | description | {"parse_spec": parse_spec(parsed_features, with_shapes=False)}


def _describe_other_message(records: Records, error: RecordError, first: int) -> dict[str, Any]:
    """`error` counts from the start of `records`, which is record `first` of the file."""
    (payload,) = records.take(slice(error.record, error.record + 1)).get_payloads()
    error = error.with_origin("", first)
    try:
        context, names = wire.list_sequence_example_names(memoryview(payload))
    except wire.MalformedMessageError:
        return {"message": "unknown", "problem": str(error), "first_bytes": _format_bytes(payload)}
    problem = f"record {error.record} is not a tf.train.Example, but a SequenceExample."
    return {"message": "SequenceExample", "problem": problem, "context": context, "lists": names}


def format_first_values(values: Array) -> list[Any]:
    """The first few values, as strict JSON allows them."""
    return [_to_json_value(value) for value in values.flat[:SHOWN]]


def _to_json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return _format_bytes(value)
    if isinstance(value, np.floating) and math.isfinite(value):
        return float(str(value))  # The shortest decimal that round-trips.
    return str(value) if isinstance(value, np.inexact) else value.item()


def _format_bytes(value: bytes) -> str:
    start = value[: 4 * _SHOWN_CHARACTERS].decode(errors="replace")[:_SHOWN_CHARACTERS]
    if "\N{REPLACEMENT CHARACTER}" in start or not "".join(start.split()).isprintable():
        return f"<{len(value):,} bytes: {value[:8].hex(' ')}{' ...' if len(value) > 8 else ''}>"
    return start if len(start.encode()) == len(value) else f"{start}... ({len(value):,} bytes)"
