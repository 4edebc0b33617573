import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardmill.core.batch import InputFile, Keys, SourceLocation
from shardmill.core.file_info import FileInfo
from shardmill.dataset.manifest import Shard
from shardmill.dataset.shard_index import Indexer, read_sources
from shardmill.output_formats.tfrecord.blocks import BlockTable

BLOCKS = BlockTable(*np.ones((5, 1), int))
LOCATIONS = tuple(
    SourceLocation(InputFile(name, FileInfo(name, 1)), path)
    for name, path in [("z é.h5", "/a"), ("z é.h5", ""), ("not utf-8 \udcff", "")]
)
row_indices = st.integers(-1, 2) | st.sampled_from([127, 128, 2**40])


def serialize_index(blocks, batches):
    indexer = Indexer()
    for keys in batches:
        indexer.add_keys(keys)
    return indexer.serialize_index(blocks)


@given(
    st.lists(st.tuples(st.integers(0, 2), row_indices, st.integers(-1, 0)), min_size=1), st.data()
)
def test_keys_round_trip_independently_of_batching(tmp_path, rows, data):
    keys = Keys(LOCATIONS, *np.array(rows).T)
    content = serialize_index(BLOCKS, [keys])
    split_index = data.draw(st.integers(0, len(rows)))
    assert content == serialize_index(
        BLOCKS, [keys.take(slice(split_index)), keys.take(slice(split_index, None))]
    )
    (tmp_path / "i.npz").write_bytes(content)
    shard = Shard(name="s", split="train", records=len(rows), size=2, crc32c="", index="i.npz")
    sources = read_sources(str(tmp_path), shard)
    assert [sources[i] for i in range(len(rows))] == [keys[i] for i in range(len(rows))]


def test_consecutive_rows_are_run_length_encoded():
    rows = np.arange(1_000_000)
    assert len(serialize_index(BLOCKS, [Keys(LOCATIONS, rows * 0, rows, rows * 0 - 1)])) < 2000
