"""The work of reading is linear in the number of features. It is measured in function calls."""

import itertools
import threading

import numpy as np
import pytest

import shardmill

pytestmark = pytest.mark.slow

ROW_COUNT = 300


def count_function_calls(function, *arguments):
    counter = itertools.count()
    threading.setprofile_all_threads(lambda *_: next(counter))
    try:
        function(*arguments)
    finally:
        threading.setprofile_all_threads(None)
    return next(counter)


def read_all_rows(dataset, shuffle):
    batches = dataset.batches(64, shuffle=shuffle)
    values = np.concatenate([batch["column7"] for batch in batches])
    np.testing.assert_array_equal(np.sort(values), np.arange(ROW_COUNT) + 7)


def test_reading_is_linear_in_the_feature_count(tmp_path):
    call_counts = []
    for feature_count in 300, 1500:
        path, output = tmp_path / f"{feature_count}.npz", tmp_path / str(feature_count)
        rows = np.arange(ROW_COUNT, dtype=np.float32)
        np.savez(path, **{f"column{index}": rows + index for index in range(feature_count)})
        recipe = {"input": str(path), "sample": "row"}
        shardmill.convert(recipe, output=output, workers=1, progress=False)
        dataset = shardmill.open(output)
        call_counts.append([count_function_calls(read_all_rows, dataset, s) for s in (None, 0)])
    assert (np.divide(call_counts[1], call_counts[0]) < 7).all()
