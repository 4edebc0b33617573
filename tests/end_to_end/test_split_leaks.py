"""Related samples share a split."""

import h5py
import numpy as np
import pytest

import shardmill
from tests.reference import convert, read_column, write_numbered_rows

pytestmark = pytest.mark.slow

HALVES = {"train": 0.5, "test": 0.5}


def test_inferred_rows_of_several_files_need_group_by(tmp_path):
    episodes = write_numbered_rows(tmp_path, 50, 50, 50)
    with pytest.raises(shardmill.UsageError, match=r"--group_by file.*--group_by sample"):
        convert(tmp_path / "out", episodes, split=HALVES)
    manifest = convert(tmp_path / "out", episodes, split=HALVES, group_by="sample")
    assert (manifest.written, manifest.notes) == (150, {})


def test_summary_counts_files_with_rows_in_several_splits(tmp_path):
    episodes = write_numbered_rows(tmp_path, 50, 1, 50)
    manifest = convert(tmp_path / "out", episodes, split=HALVES, sample="row")
    assert [count for note, count in manifest.notes.items() if "several splits" in note] == [2]


@pytest.mark.parametrize("shape", [(40,), (40, 1), (40, 2)])
def test_equal_group_values_share_a_split_in_any_dtype(tmp_path, shape):
    groups = np.arange(-20, 20)
    dtypes = ["i1", "i8", ">i4", "f4", "f8", *(["S3"] if shape != (40, 2) else [])]
    for index, dtype in enumerate(dtypes):
        with h5py.File(tmp_path / f"{index}.h5", "w") as file:
            file["x"], file["patient"] = groups, np.resize(groups, shape[::-1]).T.astype(dtype)
    keys = {"sample": "row", "group_by": "patient", "steps": [{"drop": "patient"}]}
    convert(tmp_path / "out", tmp_path / "*.h5", split=HALVES, **keys)

    train, test = (set(read_column(tmp_path / "out", "x", split).tolist()) for split in HALVES)
    assert len(train) + len(test) == len(train | test) == 40


def test_masters_with_their_own_labels_over_one_array_are_duplicates(tmp_path):
    with h5py.File(tmp_path / "frames.hdf5", "w") as file:
        file["x"] = np.zeros((20, 50))
    for index in range(2):
        with h5py.File(tmp_path / f"master{index}.h5", "w") as file:
            file["x"], file["y"] = h5py.ExternalLink("frames.hdf5", "x"), np.arange(20) + index
    with pytest.raises(shardmill.ShardmillError, match=r"master0.h5 and master1.h5 read the same"):
        convert(tmp_path / "out", tmp_path / "*.h5", sample="row", split=HALVES)
