"""The dataset whose index and manifest get damaged."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import shardmill
from shardmill.core.errors import ShardmillError
from shardmill.core.tuning import TUNING
from tests.reference import convert, write_h5


def write_dataset(scratch: Path) -> Path:
    """One shard of several blocks, from two files."""
    for width in (2, 3):
        rows = np.arange(4 * width).reshape(4, width)
        names = np.array([b"a", b"bc", b"", b"def"])
        arrays = {"id": rows[:, 0], "ragged": rows.astype("i2"), "x": rows[:, :2], "name": names}
        write_h5(scratch / "in" / f"{width}.h5", **arrays)
    with mock.patch.object(TUNING, "block_bytes", 300):
        convert(scratch / "out", str(scratch / "in"), sample="row", normalize=["x"])
    return scratch / "out"


def to_lists(samples: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [
        {name: np.asarray(value).tolist() for name, value in sample.items()} for sample in samples
    ]


def read_sources(directory: Path) -> list[str] | None:
    """Where each record came from, or None if the dataset is rejected."""
    with contextlib.suppress(ShardmillError):
        dataset = shardmill.open(directory)
        return [str(dataset.source(index)) for index in range(min(len(dataset), 8))]
    return None
