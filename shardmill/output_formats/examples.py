"""The default output format: TFRecord files of `tf.train.Example`s."""

from collections.abc import Iterator
from typing import override

from shardmill.core.batch import Batch
from shardmill.core.columns import Columns
from shardmill.core.image_encoding import get_stored_features
from shardmill.output_formats.base import Features, Records, Sink
from shardmill.output_formats.tfrecord.encode import encode_examples
from shardmill.output_formats.tfrecord.files import read_records
from shardmill.output_formats.tfrecord.parse import parse_examples


class ExampleSink(Sink, frozen=True):
    @override
    def encode_batch(self, batch: Batch, features: Features) -> Records:
        return encode_examples(batch.arrays, features, pad_varints=True)

    @override
    def canonicalize_records(self, records: Records, features: Features) -> Records:
        """Removes the padding of varints. Images stay encoded, since JPEG is lossy."""
        features = get_stored_features(features)
        if any(f.encoding == "int64_list" or f.varies for f in features.values()):
            return encode_examples(parse_examples(records, features), features)
        return records

    @override
    def open_reader(self, path: str, features: Features) -> Iterator[Columns]:
        return (parse_examples(records, features) for records in read_records(path))
