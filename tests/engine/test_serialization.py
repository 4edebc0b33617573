import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.core.batch import InputFile
from shardmill.core.file_info import FileInfo
from shardmill.engine.serialization import PagedSequence, deserialize_data, serialize_data


@given(st.lists(st.lists(st.integers(0, 1500), max_size=8), max_size=4), st.slices(32))
def test_concatenated_pages_equal_plain_list(lists, selection):
    paged = deserialize_data(
        serialize_data(
            PagedSequence.concatenate_all(
                PagedSequence.from_items(items, weight=int) for items in lists
            )
        )
    )
    plain = [item for items in lists for item in items]
    assert (len(paged), list(paged), paged[selection]) == (len(plain), plain, plain[selection])
    assert [paged[index] for index in range(-len(plain), len(plain))] == plain * 2
    with pytest.raises(IndexError):
        paged[len(plain)]


def test_paged_file_takes_under_50_bytes():
    keys = (f"day{n // 1000:04d}/run{n:07d}.h5" for n in range(5000))
    files = [InputFile(key, FileInfo(f"/data/{key}", n, n**4)) for n, key in enumerate(keys)]
    assert len(serialize_data(PagedSequence.from_items(files))) < 50 * len(files)


def test_deserialization_rejects_functions():
    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        list(PagedSequence.from_items([print]))
