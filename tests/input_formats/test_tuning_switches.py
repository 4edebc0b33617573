"""Each read optimisation in `TuningOptions` can be turned off, with no change to the values."""

import dataclasses

import h5py
import numpy as np
import pytest

from shardmill.core.tuning import TUNING
from tests.sources.harness import load_samples, write_hdf5

SWITCHES = [field.name for field in dataclasses.fields(TUNING) if field.type is bool]
TABLE = np.repeat(np.arange(1200) // 100, 64).reshape(1200, 64)
SAMPLES = np.arange(24).reshape(6, 4)


@pytest.mark.parametrize("switch", SWITCHES)
def test_disabled_optimisation_reads_same_values(tmp_path, monkeypatch, switch):
    monkeypatch.setattr(TUNING, switch, False)
    monkeypatch.setattr(TUNING, "partition_bytes", 100_000)
    storage_options = {
        "contiguous": {},
        "small_chunks": {"chunks": (4, 64), "compression": "gzip", "shuffle": True},
        "repeated_chunks": {"chunks": (25, 64), "compression": "gzip"},
    }
    with h5py.File(tmp_path / "table.h5", "w") as file:
        for name, options in storage_options.items():
            file.create_dataset(name, data=TABLE, **options)
    rows = load_samples(tmp_path / "table.h5", sample="row")
    for name in storage_options:
        np.testing.assert_array_equal(rows.column(name), TABLE)

    groups = write_hdf5(
        tmp_path / "groups.h5", {f"{index}/x": x for index, x in enumerate(SAMPLES)}
    )
    np.testing.assert_array_equal(load_samples(groups, sample="group").column("x"), SAMPLES)
    files = [write_hdf5(tmp_path / f"{index}.h5", {"x": x}) for index, x in enumerate(SAMPLES)]
    np.testing.assert_array_equal(load_samples(files, sample="file").column("x"), SAMPLES)
