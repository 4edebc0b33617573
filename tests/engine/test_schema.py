import h5py
import numpy as np
import pytest

import shardmill as sm
from tests.reference import convert, read_column, write_h5


def get_conversion_error(tmp_path, glob, **options):
    with pytest.raises(sm.ShardmillError) as caught:
        convert(tmp_path / "out", tmp_path / glob, **options)
    return str(caught.value).splitlines()[1]


def test_mixed_type_attribute_error_suggests_read_as(tmp_path):
    with h5py.File(write_h5(tmp_path / "a.h5", a=[1], b=[2]), "r+") as file:
        file["a"].attrs["depth"], file["b"].attrs["depth"] = 1.5, "None"
    message = get_conversion_error(tmp_path, "a.h5", sample="dataset", attrs="depth")
    assert "`read_as: number`" in message
    assert "cast" not in message
    features = {"depth": {"attr": "depth", "read_as": "number"}}
    convert(tmp_path / "other", tmp_path / "a.h5", sample="dataset", features=features)
    np.testing.assert_equal(read_column(tmp_path / "other", "depth"), [1.5, np.nan])


def test_mismatch_within_file_suggests_within(tmp_path):
    write_h5(tmp_path / "a.h5", a=[1], b=[2.5])
    message = get_conversion_error(tmp_path, "a.h5", sample="dataset")
    assert message.endswith("a.h5:a. Add a cast step. To take only some arrays, use --within.")


def test_companion_hint_is_omitted_on_append(tmp_path):
    np.save(tmp_path / "x.npy", np.eye(3))
    np.save(tmp_path / "y.npy", np.ones(3))
    assert "as a companion" in get_conversion_error(tmp_path, "*.npy", sample="row")
    convert(tmp_path / "out", tmp_path / "x.npy", sample="row")
    assert get_conversion_error(tmp_path, "*.npy", sample="row", append=True).endswith(
        "in the dataset."
    )
