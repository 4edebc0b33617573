"""A joined table and the survey in both object stores."""

import numpy as np
import pytest

from shardmill import storage
from tests.reference import convert, read_column
from tests.storage.test_archives import encode_npy

pytestmark = pytest.mark.slow


def test_append_with_join_and_deduplicate(bucket):
    join = {"table": f"{bucket}/labels.csv", "left_on": "data"}
    keys = {"sample": "row", "join": join, "deduplicate": "data", "append": True}
    for name, values, rows in (("a", [1, 1], b"1,10\n"), ("b", [1, 2], b"2,20\n1,10\n")):
        storage.write_bytes(f"{bucket}/{name}.npy", encode_npy(np.array(values)))
        storage.write_bytes(join["table"], b"data,label\n" + rows)
        convert(f"{bucket}/out", f"{bucket}/*.npy", **keys)
    assert read_column(f"{bucket}/out", "label").tolist() == [10, 20]
