"""`--format parquet`."""

import glob
import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import BinaryIO, ClassVar, override

from shardmill.core.batch import Batch
from shardmill.core.columns import Columns, count_samples_in_columns, get_column_size_bytes
from shardmill.core.image_encoding import encode_images, get_stored_features
from shardmill.core.units import Size
from shardmill.output_formats.base import Block, BlockWriter, Codec, Features, Records, Sink
from shardmill.output_formats.parquet.row_groups import encode_row_group
from shardmill.output_formats.parquet.writer import ParquetWriter
from shardmill.output_formats.tfrecord.encode import encode_examples
from shardmill.output_formats.tfrecord.parse import parse_examples

_ROW_GROUP_BYTES = 1 << 20
_MIN_CHUNK_BYTES = 16 << 10
"""Wide tables get larger row groups, because each column chunk has a fixed cost."""
_CARD_TEXT = """
Parquet shards written by shardmill, with a column for each feature. `manifest.json` has their
dtypes, shapes, checksums and recipe.
"""


class ParquetSink(Sink, frozen=True):
    """Samples that the engine spills or compares are `Example` records until they are written."""

    is_columnar: ClassVar[bool] = True

    row_group_size: Size | None = None
    """The approximate maximum before compression. A row group never spans two batches."""

    @property
    @override
    def file_suffix(self) -> str:
        return ".parquet"

    @property
    @override
    def codec(self) -> Codec:
        return "none" if self.compression == "none" else "zstd"

    @override
    def encode_batch(self, batch: Batch, features: Features) -> Records:
        return encode_examples(batch.arrays, features)

    @override
    def compress_batch(self, records: Records, features: Features) -> list[Block]:
        return self.compress_columns(
            parse_examples(records, get_stored_features(features)), features
        )

    @override
    def compress_columns(self, columns: Columns, features: Features) -> list[Block]:
        columns, features = encode_images(columns, features), get_stored_features(features)
        max_size = self.row_group_size or max(_ROW_GROUP_BYTES, _MIN_CHUNK_BYTES * len(features))
        count = count_samples_in_columns(columns)
        size = sum(get_column_size_bytes(columns[name]) for name in features)
        group_count = min(math.ceil(size / max_size), count) or 1
        bounds = pairwise(index * count // group_count for index in range(group_count + 1))
        groups = ({name: columns[name][i:j] for name in features} for i, j in bounds if i < j)
        options = self.compression, self.compression_level
        return [encode_row_group(group, features, *options) for group in groups]

    @override
    def open_writer(self, file: BinaryIO, features: Features) -> BlockWriter:
        return ParquetWriter(file, get_stored_features(features), self.compression)

    @override
    def build_side_files(self, shard_names: Mapping[str, Sequence[str]]) -> dict[str, bytes]:
        """A Hugging Face dataset card. Its paths are globs, and its split names have no hyphens."""
        import yaml

        data_files = [
            {"split": re.sub(r"\W", "_", split), "path": list(map(glob.escape, names))}
            for split, names in shard_names.items()
        ]
        header = {"configs": [{"config_name": "default", "data_files": data_files}]}
        return {"README.md": f"---\n{yaml.safe_dump(header)}---\n{_CARD_TEXT}".encode()}
