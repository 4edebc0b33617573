"""Makes a standard `transform_fn` with tf.Transform's own analysis. Imports TensorFlow and Beam."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam
import tensorflow_transform.beam as tft_beam
from tensorflow_transform.tf_metadata import dataset_metadata, schema_utils
from tfx_bsl.public import tfxio

from shardmill import storage
from shardmill.console.progress import ProgressDisplay
from shardmill.core.features import Feature
from shardmill.core.pickling import ByValue
from shardmill.dataset.shard_reader import ShardReader
from shardmill.export.composition import ComposedTransform
from shardmill.export.raw_features import PreprocessingFn, RawFeatures
from shardmill.export.tft import ServingTransform
from shardmill.export.transformed import DATASET_TRANSFORM, read_transform_files, write_local_copy
from shardmill.output_formats.tfrecord.parse import parse_examples
from shardmill.runners.runner import Runner
from shardmill.transforms.parallel_map import get_context, get_executor


def analyze_dataset(
    function: PreprocessingFn,
    raw: RawFeatures,
    runner: Runner,
    shards: Sequence[ShardReader] = (),
    features: Mapping[str, Feature] = {},
    shared_directory: str | None = None,
) -> dict[str, bytes]:
    """Returns the files of the `transform_fn` that `function` gives over `shards`, and of both schemas.

    Workers that are not on this machine need a `shared_directory`, which the caller removes.
    """
    schema = schema_utils.schema_from_feature_spec(raw.spec)
    adapter = tfxio.TFExampleBeamRecord("inmem", ["shardmill"], schema).TensorAdapterConfig()
    column_names = adapter.arrow_schema.names  # tf.Transform rejects any other order.

    def list_block_ranges(reader: ShardReader, executor: Any) -> list[tuple[ShardReader, int, int]]:
        get_context(executor).report_progress("analyze", total=reader.shard.records)
        return [(reader, start, stop) for start, stop in reader.list_block_ranges()]

    def read_record_batch(reader: ShardReader, start: int, stop: int, executor: Any = None) -> Any:
        records = reader.read_blocks(start, stop)
        get_context(executor).report_progress("analyze", len(records))
        return raw.to_record_batch(parse_examples(records, features)).select(column_names)

    with tempfile.TemporaryDirectory(prefix="shardmill-") as local_directory:
        directory = shared_directory or local_directory

        def build_graph(pipeline: beam.Pipeline) -> None:
            executor = get_executor(pipeline)
            with tft_beam.Context(temp_dir=storage.join_path(directory, "temporary")):
                tasks = pipeline | beam.Create(shards) | beam.FlatMap(list_block_ranges, executor)
                read = "Read" >> beam.MapTuple(read_record_batch, executor)
                analyze = tft_beam.AnalyzeDataset(ByValue(raw.with_doubles(function)))
                transform_fn = (tasks | beam.Reshuffle() | read, adapter) | analyze
                transform_fn | tft_beam.WriteTransformFn(directory)
                write = tft_beam.WriteMetadata(storage.join_path(directory, "metadata"), pipeline)
                dataset_metadata.DatasetMetadata(schema) | write

        runner.run_pipeline(build_graph, ProgressDisplay(), function, threaded=True)
        return read_transform_files(directory)


def prepend_transform(first: ServingTransform, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the files of a `transform_fn` that applies `first`, and then the one that `files` hold."""
    with write_local_copy(files) as directory:
        transform = ComposedTransform(first, directory)
        composed = analyze_dataset(transform, first.inputs, Runner([], workers=0))
    # Only the original schema of the outputs has annotations, such as the size of a vocabulary.
    composed = {key: data for key, data in composed.items() if not key.startswith("transformed_")}
    return {**files, **composed, **{f"{DATASET_TRANSFORM}/{key}": files[key] for key in files}}
