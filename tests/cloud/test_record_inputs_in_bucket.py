"""A dataset in a bucket as the input of `convert`."""

import numpy as np
import pytest

from shardmill.beam_pipelines import convert as convert_command
from tests.cloud.cases import write_table
from tests.reference import convert, read_column

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scheme", ["gs"])
def test_dataset_keeps_its_splits(bucket):
    first, second = f"{bucket}/first", f"{bucket}/second"
    write_table(f"{bucket}/raw/a.h5", 0)
    manifest = convert(first, f"{bucket}/raw/*.h5", split={"train": 0.5, "test": 0.5})
    assert convert_command.main([f"--input={first}", "--preflight"]) == 0
    assert convert(second, first).splits == manifest.splits
    np.testing.assert_array_equal(read_column(second, "x", "test"), read_column(first, "x", "test"))
