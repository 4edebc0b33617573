"""A cast that is pushed down into the source must equal the `Cast` step."""

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.steps import Cast, ExpectDtype, ExpectShape, InRange, Map, Rename
from shardmill.steps.lineage import list_float32_casts
from tests.reference import convert, read_column, read_rejections

CAST = Cast("x", "float32")


@pytest.mark.parametrize(
    ("steps", "is_pushed_down"),
    [
        ([CAST], True),
        ([ExpectDtype("x", ("float32", "float64")), ExpectShape("x", (None,)), CAST], True),
        ([InRange("y", (0, 1)), CAST, InRange("x", (0, 1))], True),
        ([ExpectDtype("x", ("float64",)), CAST], False),
        ([InRange("x", (0, 1)), CAST], False),
        ([Rename("y", "x"), CAST], False),
        ([Map(dict), CAST], False),
        ([Cast("x", "float16")], False),
    ],
)
def test_only_unobservable_cast_is_pushed_down(steps, is_pushed_down):
    assert list_float32_casts(sm.Recipe(steps=steps).steps) == ({"x"} if is_pushed_down else set())


@pytest.mark.parametrize("shape", [(70, 50, 3), (300, 170, 3)])
@pytest.mark.parametrize("chunks", [(16, 16, 1), (10, 25, 3), None])
def test_values_and_rejections_equal_numpy(tmp_path, shape, chunks):
    values = np.random.default_rng(0).normal(size=(4, *shape))
    values[0, 1, 2] = np.nan, np.inf, 1e-60
    values[2, 69, 49, 2] = 1e39
    for index, sample in enumerate(values):
        with h5py.File(tmp_path / f"{index}.h5", "w") as file:
            file.create_dataset("x", data=sample, chunks=chunks, compression=chunks and "gzip")
    convert(tmp_path / "out", tmp_path / "*.h5", sample="file", steps=[CAST], max_invalid=1)
    assert read_column(tmp_path / "out", "x").tobytes() == values[[0, 1, 3]].astype("f4").tobytes()
    (line,) = read_rejections(tmp_path / "out")
    assert (line["file"], line["reason"], line["value"]) == ("2.h5", "does not fit", 1e39)


def test_packed_values_are_unpacked_before_the_cast(tmp_path):
    values = np.random.default_rng(0).normal(size=(100, 100))
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.attrs["_NCProperties"] = "version=2"
        file.create_dataset("x", data=values, chunks=(10, 10)).attrs["scale_factor"] = 0.1
    convert(tmp_path / "out", tmp_path / "a.nc", sample="file", steps=[CAST])
    assert np.array_equal(read_column(tmp_path / "out", "x")[0], (values * 0.1).astype("f4"))
