import io
import random

from hypothesis import given
from hypothesis import strategies as st

from shardmill.core.file_info import FileInfo
from shardmill.storage.disk_cache import DiskPages
from shardmill.storage.ranges import PageCache, RemoteRanges, Stream

DATA = random.Random(0).randbytes(200_000)
OFFSETS = st.one_of(st.integers(0, 40_000), st.integers(0, 220_000))


def create_counting_reader(data, fetched_sizes):
    def read_at(offset, size):
        fetched_sizes.append(len(data[offset : offset + size]))
        return data[offset : offset + size]

    return read_at


@given(OFFSETS, st.lists(st.tuples(st.none() | OFFSETS, OFFSETS), max_size=20))
def test_stream_matches_bytes_io(length, reads):
    data = DATA[:length]
    ranges = RemoteRanges("a", lambda start, stop: (data[start:stop], 1))
    stream, reference = Stream(ranges.read_at, len(data)), io.BytesIO(data)
    for position, size in reads:
        if position is not None:
            assert stream.seek(position) == reference.seek(position)
        assert stream.read(size) == reference.read(size)
        assert stream.tell() == reference.tell()
    assert stream.read() == reference.read()


def test_sequential_reads_use_bounded_read_ahead():
    fetched_sizes, data = [], bytes(40 << 20)
    stream = Stream(create_counting_reader(data, fetched_sizes), len(data))
    for index in range(2000):
        stream.seek(index * 10_000)
        stream.read(10_000)
        stream.seek(30 << 20)  # As for an index.
        stream.read(100)
    assert len(fetched_sizes) < 50
    assert sum(fetched_sizes) < 1.25 * 20_000_000 + 10_000


@given(st.lists(st.tuples(OFFSETS, OFFSETS), max_size=20))
def test_shared_page_cache_fetches_each_byte_once(reads):
    fetched_sizes, pages = [], PageCache()
    for offset, size in reads:
        stream = Stream(create_counting_reader(DATA, fetched_sizes), len(DATA), pages)
        stream.seek(offset)
        assert stream.read(size) == DATA[offset : offset + size]
        if size and offset + size <= len(DATA):
            assert pages.read_through(None, offset, size) == DATA[offset : offset + size]
    assert sum(fetched_sizes) <= len(DATA)


def test_page_cache_evicts_oldest_pages():
    pages, data = PageCache(), bytes(40 << 20)
    assert Stream(create_counting_reader(data, []), len(data), pages).read() == data
    fetched_sizes = []
    assert pages.read_through(create_counting_reader(data, fetched_sizes), 0, len(data)) == data
    assert fetched_sizes == [24 << 20]


def test_small_reads_are_shared_through_the_disk(tmp_path):
    data, fetched_sizes = random.Random(0).randbytes(1_000_000), []
    reader, file = (
        create_counting_reader(data, fetched_sizes),
        FileInfo(str(tmp_path), len(data), 1),
    )
    stream = Stream(reader, len(data), PageCache(DiskPages(file)))
    for offset in (*range(0, 400_000, 3000), *range(700_000, len(data), 3000)):
        stream.seek(offset)
        assert stream.read(100) == data[offset : offset + 100]
    assert PageCache(DiskPages(file)).read_through(reader, 5, len(data)) == data[5:]
    assert sum(fetched_sizes) == len(data)
    assert DiskPages(file._replace(modified=2)).load_page(0) is None
