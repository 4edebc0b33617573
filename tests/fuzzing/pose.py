"""Files of raw frames, against slices of the same bytes."""

import struct
from pathlib import Path

from shardmill import storage
from shardmill.beam_pipelines import pose
from shardmill.core.batch import Batch, InputFile, Rejected
from shardmill.core.errors import Invalid
from shardmill.engine.reading import read_partition
from shardmill.sources.base import BufferedLog, list_file_partitions

_HEADER = struct.Struct("<iii")


class Target:
    """Input: which frames to read, and a file. If asked, the file gets the size that it claims."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "frames"
        self._recipe = pose.build_recipe()
        frame = bytes(range(15, 21)) + struct.pack("<6f", 0, 1.5, -2, 1e-9, 6e4, 3)
        self.seeds = [bytes([mode]) + _HEADER.pack(3, 3, 2) + frame * 3 for mode in range(4)]

    def __call__(self, data: bytes) -> None:
        mode, content = sum(data[:1]), data[1:].ljust(12 * (sum(data[:1]) & 1), b"\0")
        count, width, height = _HEADER.unpack(content[:12].ljust(12, b"\0"))
        pixels = width * height
        size = 12 + count * 5 * pixels
        if mode & 1 and 12 <= size < 1 << 16:
            content = (content * (size // max(len(content), 1) + 1))[:size]
        self._path.write_bytes(content)
        is_valid = len(content) == size and count >= 0 and min(width, height) > 0
        source = self._recipe.source
        file = InputFile("frames", storage.stat_file(str(self._path)))
        try:
            partitions = list(list_file_partitions(source, file, BufferedLog()))
        except Invalid:
            assert not (is_valid and count), "a valid file was rejected"
            return
        assert is_valid and sum(map(len, partitions)) == count
        for partition in partitions:
            sample_indices = partition.get_sample_indices()[:: 1 + mode // 2 % 3][:50]
            for batch in source.read(partition, sample_indices, partition.fields):
                for index, row in enumerate(batch.keys.row.tolist()):
                    label, depth = batch.arrays["label"][index], batch.arrays["depth"][index]
                    assert label.shape == depth.shape == (height, width)
                    expected = content[12 + row * 5 * pixels :][: 5 * pixels]
                    assert label.tobytes() + depth.tobytes() == expected
            outcomes = read_partition(source, partition, sample_indices, self._recipe.steps)
            rows = [n for o in outcomes if isinstance(o, Batch | Rejected) for n in o.keys.row]
            assert sorted(rows) == sample_indices.tolist(), "frames are unaccounted for"
