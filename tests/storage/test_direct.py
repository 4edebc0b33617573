import errno
import fcntl
import os
import random
import resource
import signal

import pytest

from shardmill import storage
from shardmill.storage.direct import BUFFER_BYTES, CACHED_BYTES

DATA = random.Random(0).randbytes(CACHED_BYTES + 3 * BUFFER_BYTES + 1)


def write_in_random_sizes(path, size):
    sizes = random.Random(size)
    with storage.create_file(str(path)) as file:
        offset = 0
        while offset < size:
            step = sizes.choice([1, 4095, 100_000, BUFFER_BYTES + 1])
            offset += file.write(memoryview(DATA)[offset : min(offset + step, size)])


@pytest.mark.parametrize(
    "size", [0, CACHED_BYTES, CACHED_BYTES + 1, CACHED_BYTES + 2 * BUFFER_BYTES, len(DATA)]
)
def test_create_file_preserves_writes_of_any_size(tmp_path, size):
    write_in_random_sizes(tmp_path / "file", size)
    assert (tmp_path / "file").read_bytes() == DATA[:size]


def test_create_file_falls_back_without_direct_io(tmp_path, monkeypatch):
    def reject_direct_flag(file, command, flags):
        if flags:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", reject_direct_flag)
    write_in_random_sizes(tmp_path / "file", len(DATA))
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize(
    "size_limit",
    [100, CACHED_BYTES + BUFFER_BYTES + 100, CACHED_BYTES + 2 * BUFFER_BYTES, len(DATA) - 1],
)
def test_failed_background_write_leaves_no_file(tmp_path, size_limit):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            write_in_random_sizes(tmp_path / "file", len(DATA))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == []
