"""Checks that two runs wrote the same values, using third-party readers."""

import filecmp
import json
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.job import BenchmarkError
from shardmill.storage import get_natural_sort_key

SHARDS = "train*"
_BATCH_BYTES = 16 << 20


def assert_same_examples(
    baseline: Path, candidate: Path, *, ordered: bool = True, ignore: tuple[str, ...] = ()
) -> None:
    """Raises unless both directories hold the same Examples. A list of numbers equals its raw bytes."""
    expected, actual = _compute_checksums(baseline), _compute_checksums(candidate)
    if expected.keys() != actual.keys():
        raise BenchmarkError(
            f"{candidate} has features {list(actual)}, but {baseline} {list(expected)}."
        )
    names = [name for name in expected if name not in ignore]
    tables = [np.stack([source[name] for name in names]) for source in (expected, actual)]
    left, right = tables if ordered else [table[:, np.lexsort(table)] for table in tables]
    if left.shape != right.shape:
        raise BenchmarkError(
            f"{candidate} has {right.shape[1]} records, but {baseline} {left.shape[1]}."
        )
    if (left != right).any():
        record, feature = np.argwhere((left != right).T)[0]
        raise BenchmarkError(
            f"'{names[feature]}' of record {record} differs: {baseline}, {candidate}."
        )


def assert_same_files(glob: str, baseline: Path, candidate: Path) -> None:
    names = {path.name for source in (baseline, candidate) for path in source.glob(glob)}
    _, different, missing = filecmp.cmpfiles(baseline, candidate, names, shallow=False)
    if different or missing or not names:
        raise BenchmarkError(f"{[*different, *missing]} differ: {baseline}, {candidate}.")


def assert_same_totals(baseline: Path, candidate: Path) -> None:
    """For the readers of `peers/readers.py`."""
    left, right = (
        json.loads((directory / "totals.json").read_text()) for directory in (baseline, candidate)
    )
    if left != right:
        raise BenchmarkError(f"The readers returned different values: {left} and {right}.")


def read_examples(directory: Path) -> Iterator[dict[str, NDArray[Any]]]:
    """Batches of parsed Examples, in order. Each list must be as long as in the first record."""
    import tensorflow as tf

    paths = sorted(map(str, directory.glob(SHARDS)), key=get_natural_sort_key)
    if not paths:
        raise BenchmarkError(f"{directory} has no file named {SHARDS}.")
    with open(paths[0], "rb") as file:
        compression = "GZIP" if file.read(3) == b"\x1f\x8b\x08" else ""
    records = tf.data.TFRecordDataset(paths, compression)

    first = next(records.as_numpy_iterator())
    dtypes = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}
    spec = {}
    for name, feature in tf.train.Example.FromString(first).features.feature.items():
        kind = feature.WhichOneof("kind")
        spec[name] = tf.io.FixedLenFeature([len(getattr(feature, kind).value)], dtypes[kind])
    batches = records.batch(max(_BATCH_BYTES // len(first), 1))
    parsed = batches.map(lambda batch: tf.io.parse_example(batch, spec))
    yield from parsed.prefetch(2).as_numpy_iterator()


@cache
def _compute_checksums(directory: Path) -> dict[str, NDArray[np.uint32]]:
    """For each feature, a CRC of each record's value."""
    parts: dict[str, list[NDArray[np.uint32]]] = {}
    for batch in read_examples(directory):
        for name, rows in batch.items():
            values = map(b"".join, rows.tolist()) if rows.dtype == object else iter(rows)
            parts.setdefault(name, []).append(np.fromiter(map(zlib.crc32, values), np.uint32))
    return {name: np.concatenate(parts[name]) for name in sorted(parts)}
