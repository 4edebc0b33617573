"""shardmill's transforms in a plain Beam pipeline. Pass --stock to write with Beam's own sink."""

# ruff: noqa: E402
import logging
import sys

logging.basicConfig(level=logging.ERROR)  # As it loads, Beam warns of connectors that are missing.

import apache_beam as beam

import shardmill
from shardmill import transforms

write = beam.io.WriteToTFRecord if "--stock" in sys.argv else transforms.WriteToTFRecord

with beam.Pipeline("FnApiRunner") as pipeline:
    kept, rejected = (
        pipeline
        | transforms.ReadSamples("data/events/*.h5", sample="row")
        | transforms.FilterSamples(shardmill.Finite("energy")).with_rejections()
    )
    statistics = kept | transforms.ComputeStatistics("energy:0")
    (
        kept
        | transforms.Normalize("energy:0", statistics)
        | transforms.EncodeExamples()
        | write("out/beam/events", file_name_suffix=".tfrecord.gz")
    )
    (
        rejected
        | beam.FlatMap(
            lambda group: [f"{group.keys[i]}: {group.reason}" for i in range(len(group.keys))]
        )
        | beam.io.WriteToText("out/beam/rejected", shard_name_template="")
    )
