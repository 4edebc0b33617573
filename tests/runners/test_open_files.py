"""A failed conversion in the calling process closes its input files."""

import gc

import h5py
import pytest

import shardmill
from tests.reference import write_numbered_rows

pytestmark = pytest.mark.slow


def raise_error(sample):
    raise ValueError("step failed")


def test_input_is_writable_after_step_fails(tmp_path):
    write_numbered_rows(tmp_path, 6)
    (path,) = tmp_path.glob("*.h5")
    recipe = shardmill.Recipe(input=path, sample="row", steps=[shardmill.Map(raise_error)])
    gc.disable()
    try:
        with pytest.raises(shardmill.ShardmillError) as raised:
            shardmill.convert(recipe, output=tmp_path / "out", workers=1, progress=False)
        with h5py.File(path, "w") as file:
            assert not file.keys()
    finally:
        gc.enable()
    assert "step failed" in str(raised.value)
