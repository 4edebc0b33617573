"""The bytes of a shard: `Example` protos, TFRecord framing and seekable GZIP."""
